#include "io/data/inputs/text_inputs.h"

#include <set>

#include "base/joined.h"
#include "base/wording.h"
#include "graph/trimming.h"
#include "io/data/passages/text_labels.h"
#include "io/data/passages/token_samples.h"

namespace flatgrad::runtime {
namespace {

class TextOpener {
 public:
  TextOpener(const Graph& graph, const Need& need, const DataContext& context, Opened& opened)
      : graph_(graph),
        model_(*graph.signature().preparation.text),
        need_(need),
        context_(context),
        opened_(opened),
        tokenizer_(text::TokenizerOf(graph, context.options.text.tokenizer)),
        longest_(Longest()),
        maker_(*tokenizer_, model_, context.options.text, longest_) {
    const std::optional<Slot>& labels = opened.task.labels;
    if (labels && !opened.paths.contains(labels->name)) labels_ = labels->name;
    Require(!is_language_model() || need.use == Use::kRunning || context.options.targets.empty(),
            "--target names labels, but a language model learns the text itself. For a classifier, "
            "take an encoder, or export the model with a head for sequence classification.");
  }

  void Open(absl::Span<const Source> sources) {
    files_.reserve(sources.size());
    for (const Source& source : sources) About(source.path, [&] { Read(source); });
    const bool reads_labels = !labels_.empty() && !is_language_model();
    if (reads_labels) {
      opened_.samples[labels_] =
          ReadLabels(absl::MakeSpan(files_), opened_.task, need_.use == Use::kTraining,
                     opened_.preparation, context_);
      const Feature& target = opened_.preparation.targets()[0];
      opened_.has_class_places = !target.words.empty() && !target.one_hot;
    }
    for (TextFile& file : files_) About(file.records.path, [&] { Tokenize(file); });
    if (need_.use == Use::kTraining) Remember();
    const Ints lengths = Lengths();
    const auto padding = static_cast<text::Token>(
        model_.pad_token >= 0 ? model_.pad_token : tokenizer_->padding().value_or(0));
    opened_.samples.merge(
        TokenSamples(std::move(passages_), lengths, padding, model_, reads_labels ? "" : labels_));
    for (const auto& [name, samples] : opened_.samples)
      opened_.paths.emplace(name, sources[0].path);
  }

 private:
  bool is_language_model() const { return !model_.next_token.empty(); }

  int64_t Longest() const {
    const int64_t asked = context_.options.text.max_length;
    Require(model_.longest == 0 || asked <= model_.longest, "--max-length is ", asked,
            ", but the model takes at most ", model_.longest, " tokens.");
    if (asked > 0) return asked;
    // A language model was only cut short to make its training cheaper.
    const int64_t usual =
        model_.cut_at > 0 && !is_language_model() ? model_.cut_at : tokenizer_->longest();
    return usual == 0 || model_.longest == 0 ? usual + model_.longest
                                             : std::min(usual, model_.longest);
  }

  void Read(const Source& source) {
    const DataOptions& options = context_.options;
    std::vector<std::string> expected = Joined(LikelyTextNames(model_, options), options.targets);
    std::erase_if(expected, [](const std::string& name) { return IsNumber(name); });
    expected.insert(expected.end(), std::begin(kLabelNames), std::end(kLabelNames));
    TextFile& file = files_.emplace_back(TextFile{
        ReadRecords(source, options.csv, !labels_.empty() && !is_language_model(), expected)});
    file.texts = FindTextColumns(file.records, model_, options, context_.warnings);
    file.is_kept.assign(file.records.size(), true);
    const std::vector<std::string> names = file.records.Names();
    const auto unused = std::ranges::find_if(names, NamesLabels);
    if (is_language_model() && need_.use == Use::kTraining && unused != names.end()) {
      context_.warnings.push_back(
          absl::StrCat(source.path, ": a language model learns the text itself, so ",
                       Quoted(*unused), " is left out. For a classifier, take an encoder."));
    }
  }

  void Tokenize(TextFile& file) {
    const TextRecords& records = file.records;
    std::vector<Passage> passages = maker_.Make(records, file.texts, context_.warnings);
    WarnOfCuts(records, passages);
    if (is_language_model() && need_.use != Use::kRunning) {
      SkipUnlearnable(file, passages);
    } else {
      WarnOfEmptyTexts(file);
    }
    if (need_.keeps_ids) AddIds(file);
    passages_.reserve(passages_.size() + passages.size());
    for (int64_t row = 0; row < records.size(); ++row) {
      const int64_t blank = records.rows[row] - (row == 0 ? 0 : records.rows[row - 1]) - 1;
      if (records.is_lines && blank > 0) opened_.empty_rows[std::ssize(passages_)] = blank;
      if (file.is_kept[row]) passages_.push_back(std::move(passages[row]));
    }
  }

  void WarnOfCuts(const TextRecords& records, absl::Span<const Passage> passages) const {
    const auto is_cut = [](const Passage& passage) { return passage.cut > 0; };
    const auto* first = std::ranges::find_if(passages, is_cut);
    if (first == passages.end()) return;
    int64_t dropped = 0;
    for (const Passage& passage : passages) dropped += passage.cut;
    context_.warnings.push_back(absl::StrCat(
        records.path, ": cut ", std::ranges::count_if(passages, is_cut), " of ",
        Counted(records.size(), "text"), " to ", longest_, " tokens, the first in row ",
        records.rows[first - passages.begin()], ", which dropped ", Counted(dropped, "token"), ".",
        longest_ == model_.longest ? " The model takes no more."
                                   : " --max-length sets that length."));
  }

  // A row whose field is misspelt or null would pass for a text with no words.
  void WarnOfEmptyTexts(const TextFile& file) const {
    const std::vector<const RecordColumn*> columns = file.texts.All();
    Ints rows;
    for (int64_t row = 0; row < file.records.size(); ++row) {
      const auto is_empty = [&](const RecordColumn* column) { return column->cells[row].empty(); };
      if (file.is_kept[row] && std::ranges::all_of(columns, is_empty))
        rows.push_back(file.records.rows[row]);
    }
    if (rows.empty()) return;
    context_.warnings.push_back(
        absl::StrCat(file.records.path, ": ", Quoted(columns[0]->name), " is empty or missing in ",
                     Counted(std::ssize(rows), "row"), ", from row ", rows[0], " on."));
  }

  // Nothing comes before a first token, so none predicts it.
  void SkipUnlearnable(TextFile& file, absl::Span<const Passage> passages) const {
    for (size_t row = 0; row < passages.size(); ++row) {
      const std::vector<uint8_t>& marks = passages[row].marks;
      file.is_kept[row] = marks.size() > 1 && std::count(marks.begin() + 1, marks.end(), 1) > 0;
    }
    constexpr char kWhy[] =
        "A row needs two tokens of text, or a completion or an assistant's message that is not cut "
        "off.";
    const int64_t skipped = std::ranges::count(file.is_kept, false);
    Require(skipped < std::ssize(passages), "none of its rows has a token to learn. ", kWhy);
    if (skipped == 0) return;
    const int64_t first = std::ranges::find(file.is_kept, false) - file.is_kept.begin();
    context_.warnings.push_back(absl::StrCat(
        file.records.path, ": skipped ", Counted(skipped, "row"),
        " with no token to learn, from row ", file.records.rows[first], " on. ", kWhy));
  }

  // The first file decides which columns are ids.
  void AddIds(const TextFile& file) const {
    const TextRecords& records = file.records;
    RowIds& ids = opened_.ids;
    if (&file == files_.data()) {
      for (const std::string& name : context_.options.ids)
        ids.columns.push_back(records.Chosen(name).name);
      for (const RecordColumn& column : records.columns) {
        if (context_.options.ids.empty() && NamesAnId(column.name))
          ids.columns.push_back(column.name);
      }
      ids.headings = ids.columns;
    }
    std::vector<const RecordColumn*> columns;
    for (const std::string& name : ids.columns) columns.push_back(records.Seek(name));
    for (int64_t row = 0; row < records.size(); ++row) {
      for (const RecordColumn* column : columns)
        ids.cells.push_back(column != nullptr ? column->cells[row] : "");
    }
  }

  void Remember() const {
    auto text = std::make_shared<TextInput>(model_);
    text->cut_at = is_language_model() ? 0 : longest_;
    if (!maker_.chat_format().empty()) text->chat_format = maker_.chat_format();
    text->columns.clear();
    text->tokenizer_is_chosen = false;  // The model holds it from now on.
    if (!is_language_model()) {
      for (const RecordColumn* column : files_[0].texts.All())
        text->columns.push_back(column->name);
    }
    opened_.preparation.text = std::move(text);
  }

  Ints Lengths() const {
    const std::optional<Shape>& declared = graph_.FindLeaf(graph_.Find(model_.tokens))->shape;
    if (declared && declared->size() == 2 && (*declared)[1] > 0) {
      const auto fits = [&](const Passage& each) {
        return std::ssize(each.tokens) <= (*declared)[1];
      };
      Require(std::ranges::all_of(passages_, fits), "input ", Quoted(model_.tokens), " takes only ",
              Counted((*declared)[1], "token"), " at a time.");
      return {(*declared)[1]};
    }
    if (!model_.mask.empty() || is_language_model()) return PaddedLengths(passages_);
    // Without a mask an encoder sees its padding. Running takes each length on its own, with none.
    std::set<int64_t> lengths;
    for (const Passage& passage : passages_)
      lengths.insert(std::max<int64_t>(std::ssize(passage.tokens), 1));
    if (need_.use == Use::kTraining && lengths.size() > 1) {
      context_.warnings.emplace_back(
          "the model takes no attention mask, so in training it sees the padding of a batch's "
          "shorter texts.");
    }
    return {lengths.begin(), lengths.end()};
  }

  const Graph& graph_;
  const TextInput& model_;
  const Need& need_;
  const DataContext& context_;
  Opened& opened_;
  const std::shared_ptr<const text::Tokenizer> tokenizer_;
  const int64_t longest_;
  PassageMaker maker_;
  std::string labels_;  // The input that takes them, or "".
  std::vector<TextFile> files_;
  std::vector<Passage> passages_;
};

}  // namespace

bool AreTexts(const Graph& graph, const Sources& sources, const DataOptions& options) {
  const Preparation& preparation = graph.signature().preparation;
  const TextInput* text = preparation.text.get();
  if (!Keeps("text") || text == nullptr || preparation.columns.contains(text->tokens) ||
      sources.tables.empty()) {
    return false;
  }
  const auto is_for_tokens = [&](const Source& source) {
    return source.name.empty() || source.name == text->tokens;
  };
  return std::ranges::all_of(sources.tables, is_for_tokens) &&
         (!options.text.columns.empty() || !options.text.tokenizer.empty() ||
          !text->columns.empty() || HoldsWords(sources.tables[0], LikelyTextNames(*text, options)));
}

void OpenTexts(const Graph& graph, const Sources& sources, const Need& need,
               const DataContext& context, Opened& opened) {
  if constexpr (Keeps("text")) TextOpener(graph, need, context, opened).Open(sources.tables);
}

}  // namespace flatgrad::runtime
