#include "io/data/passages/text_columns.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "base/joined.h"
#include "base/wording.h"

namespace flatgrad::runtime {
namespace {

using Columns = std::vector<const RecordColumn*>;
using NamePair = std::array<const char*, 2>;

// As the usual data sets name them, the likeliest first.
constexpr const char* kTexts[] = {"text", "sentence", "content", "review", "message",
                                  "body", "comment",  "tweet",   "prompt"};
constexpr NamePair kPairs[] = {{"sentence1", "sentence2"}, {"premise", "hypothesis"},
                               {"question1", "question2"}, {"text1", "text2"},
                               {"text_a", "text_b"},       {"sentence_a", "sentence_b"},
                               {"text", "text_pair"},      {"question", "sentence"},
                               {"question", "passage"},    {"query", "passage"}};
constexpr const char* kChats[] = {"messages", "conversations"};
constexpr NamePair kCompletions[] = {{"prompt", "completion"}, {"prompt", "response"}};
constexpr const char* kLabels[] = {"label",    "labels",    "target", "class",
                                   "category", "sentiment", "topic",  "intent"};

const RecordColumn* FirstAmong(const TextRecords& records, absl::Span<const char* const> names,
                               const Columns& open) {
  for (const char* name : names) {
    const RecordColumn* column = records.Seek(name);
    if (std::ranges::count(open, column) > 0) return column;
  }
  return nullptr;
}

// A column that had no name in training is not the one that lacks it now, such as an index.
bool Has(const TextRecords& records, const std::string& name) {
  return records.Seek(name) != nullptr && !(records.has_names && absl::StartsWith(name, "#"));
}

// Without those that the options give to something else.
Columns OpenColumns(const TextRecords& records, const DataOptions& options) {
  Columns open;
  for (const RecordColumn& column : records.columns) open.push_back(&column);
  for (const std::string& name : Joined(Joined(options.targets, options.ignored), options.ids)) {
    std::erase(open, &records.Chosen(name));
  }
  return open;
}

// Of the first cells, in bytes. Ids and numbers count for nothing.
double MeanLength(const RecordColumn* column) {
  constexpr size_t kCellsRead = 1000;
  if (column->holds_json || NamesAnId(column->name)) return 0;
  const auto cells = absl::MakeConstSpan(column->cells).subspan(0, kCellsRead);
  double bytes = 0;
  for (const std::string& cell : cells)
    bytes += IsNumber(cell) ? 0 : static_cast<double>(cell.size());
  return bytes / static_cast<double>(cells.size());
}

// Longer than the names of classes, and seldom the same.
bool HoldsSentences(const RecordColumn* column) {
  const auto cells = absl::MakeConstSpan(column->cells).subspan(0, 100);
  const auto has_space = [](const std::string& cell) { return absl::StrContains(cell, ' '); };
  const absl::flat_hash_set<absl::string_view> distinct(cells.begin(), cells.end());
  return MeanLength(column) > 20 && 2 * distinct.size() > cells.size() &&
         2 * std::ranges::count_if(cells, has_space) > std::ssize(cells);
}

TextColumns Of(const Columns& columns) {
  if (columns.size() == 2) return {.first = columns[0], .second = columns[1]};
  return {.text = columns[0]};
}

TextColumns Named(const TextRecords& records, const TextInput& model,
                  absl::Span<const std::string> names) {
  Require(names.size() <= 2, "--text names ", names.size(), " columns, but a pair has two.");
  Columns columns;
  for (const std::string& name : names) columns.push_back(&records.Chosen(name));
  const bool is_chat = !model.next_token.empty() && columns.size() == 1 && columns[0]->holds_json;
  return is_chat ? TextColumns{.messages = columns[0]} : Of(columns);
}

TextColumns ByUsualNames(const TextRecords& records, bool is_language_model, const Columns& open) {
  TextColumns found;
  for (const auto& [first, second] :
       is_language_model ? absl::Span<const NamePair>(kCompletions) : kPairs) {
    found = {.first = FirstAmong(records, {first}, open),
             .second = FirstAmong(records, {second}, open)};
    if (found.first != nullptr && found.second != nullptr) break;
    found = {};
  }
  if (is_language_model) found.messages = FirstAmong(records, kChats, open);
  if (is_language_model || found.first == nullptr) found.text = FirstAmong(records, kTexts, open);
  if (found.text == found.first) found.text = nullptr;
  return found;
}

TextColumns Likeliest(const TextRecords& records, const TextInput& model, Columns open,
                      Warnings& warnings) {
  const bool is_language_model = !model.next_token.empty();
  TextColumns found = ByUsualNames(records, is_language_model, open);
  Columns sentences = open;
  std::erase_if(sentences, std::not_fn(HoldsSentences));
  if (found.All().empty()) {
    Require(!is_language_model || sentences.size() <= 1, "its text could be in any of ",
            QuotedList(records.Names()),
            ". Name one with --text, or the prompt's and the completion's with --text twice.");
    const auto longest = std::ranges::max_element(open, {}, MeanLength);
    Require(!open.empty() && (open.size() == 1 || MeanLength(*longest) > 0),
            "none of its columns holds text: ", QuotedList(records.Names()),
            ". Name one with --text.");
    found = !records.has_names && sentences.size() == 2 ? Of(sentences) : Of({*longest});
  }
  for (const RecordColumn* taken : found.All()) std::erase(sentences, taken);
  if (!sentences.empty()) {
    warnings.push_back(absl::StrCat(
        records.path, ": took the text from ", Quoted(found.All()[0]->name), ", and left out ",
        Quoted(sentences[0]->name), ". --text chooses, and twice names a pair."));
  }
  return found;
}

}  // namespace

Columns TextColumns::All() const {
  Columns all = {messages, first, second, text};
  std::erase(all, nullptr);
  return all;
}

std::vector<std::string> LikelyTextNames(const TextInput& model, const DataOptions& options) {
  std::vector<std::string> names = Joined(model.columns, options.text.columns);
  std::erase_if(names, [](const std::string& name) { return IsNumber(name); });
  names.insert(names.end(), std::begin(kTexts), std::end(kTexts));
  names.insert(names.end(), std::begin(kChats), std::end(kChats));
  for (const NamePair& pair : kPairs) names.emplace_back(pair[0]);
  return names;
}

TextColumns FindTextColumns(const TextRecords& records, const TextInput& model,
                            const DataOptions& options, Warnings& warnings) {
  if (!options.text.columns.empty()) return Named(records, model, options.text.columns);
  const auto is_there = [&](const std::string& name) { return Has(records, name); };
  if (!model.columns.empty() && std::ranges::all_of(model.columns, is_there)) {
    return Named(records, model, model.columns);
  }
  const Columns open = OpenColumns(records, options);
  const bool needs_pairs = model.columns.size() == 2 && model.next_token.empty();
  if (needs_pairs && open.size() == 2 && !records.has_names) return Of(open);
  const TextColumns found = Likeliest(records, model, open, warnings);
  Require(!needs_pairs || found.second != nullptr, "the model was trained on pairs of ",
          QuotedList(model.columns), ", but the columns are ", QuotedList(records.Names()),
          ". Name the two with --text twice.");
  return found;
}

std::pair<std::vector<std::string>, Basis> FindLabelColumns(const TextRecords& records,
                                                            const TextColumns& texts,
                                                            absl::Span<const Feature> known,
                                                            const DataOptions& options) {
  std::vector<std::string> names;
  for (const std::string& name : options.targets) names.push_back(records.Chosen(name).name);
  if (!names.empty()) return {names, {Authority::kUser}};
  Columns open = OpenColumns(records, options);
  for (const RecordColumn* column : texts.All()) std::erase(open, column);
  for (const Feature& target : known) {
    const RecordColumn* column = FirstAmong(records, {target.column.c_str()}, open);
    if (column != nullptr && Has(records, target.column)) names.push_back(column->name);
  }
  if (!known.empty() && names.size() == known.size())
    return {names, {Authority::kFile, "as in training"}};
  if (const RecordColumn* column = FirstAmong(records, kLabels, open)) {
    return {{column->name}, {Authority::kGuess, "its name"}};
  }
  std::erase_if(open, [&](const RecordColumn* column) {
    const bool is_index =
        records.has_names && (column->name == "#1" || absl::StartsWith(column->name, "Unnamed: "));
    return is_index || column->holds_json || NamesAnId(column->name) || HoldsSentences(column);
  });
  Require(open.size() == 1,
          open.empty() ? "it has no column of labels beside its text"
                       : "several columns could hold the labels",
          ". Its columns are ", QuotedList(records.Names()),
          ", and --target names that of the labels.");
  return {{open[0]->name}, {Authority::kGuess, "the only other column"}};
}

}  // namespace flatgrad::runtime
