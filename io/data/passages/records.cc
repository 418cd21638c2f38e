#include "io/data/passages/records.h"

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/about.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/tables/csv.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/raw_tensor.h"
#include "io/files/text.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMaxFields = 4096;
// Every row has a cell for each field, so rows that all have other fields would fill the memory.
constexpr size_t kFreeCells = size_t{1} << 20;

std::string Decoded(const Source& source, const CsvOptions& options) {
  return ReadText(source.bytes, options.encoding,
                  "Save it as UTF-8, or name its encoding, such as --encoding windows-1252.");
}

// Those that are not blank.
void ForEachLine(absl::string_view text, absl::FunctionRef<void(int64_t, absl::string_view)> take) {
  int64_t number = 0;
  for (absl::string_view line : absl::StrSplit(text, absl::StrContains(text, '\n') ? '\n' : '\r')) {
    ++number;
    absl::ConsumeSuffix(&line, "\r");
    if (!absl::StripAsciiWhitespace(line).empty()) take(number, line);
  }
}

class JsonReader {
 public:
  JsonReader(absl::string_view text, TextRecords& records)
      : bytes_(text.size()), records_(records) {
    if (absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), "[")) {
      const auto items = ItemsOfJsonList(text);
      if (!items) Refuse("it is neither one JSON list, nor a JSON object on each line.");
      for (const absl::string_view item : *items) Add(records.size() + 1, item);
    } else {
      ForEachLine(text, [&](int64_t line, absl::string_view written) { Add(line, written); });
    }
    for (RecordColumn& column : records.columns) column.cells.resize(records.size());
  }

 private:
  void Add(int64_t row, absl::string_view written) {
    Json item = Locating([&] { return absl::StrCat("row ", row); },
                         [&] { return ParseBoundedJson(written); });
    if (item.is_string()) item = Json{{"text", std::move(item)}};
    if (!item.is_object()) {
      Refuse("row ", row, item.is_discarded() ? " is not sound JSON" : " is no JSON object",
             ". Each line must hold one, such as {\"text\": \"...\"}.");
    }
    for (auto& [name, value] : item.get_ref<Json::object_t&>()) {
      if (value.is_null()) continue;
      RecordColumn& column = ColumnNamed(name);
      column.holds_json |= value.is_structured();
      column.cells.resize(records_.size());
      column.cells.push_back(value.is_string() ? std::move(value.get_ref<std::string&>())
                                               : value.dump());
    }
    records_.rows.push_back(row);
    if (records_.columns.size() * records_.rows.size() > kFreeCells + bytes_) {
      Refuse("its rows have too few of their ", records_.columns.size(), " fields in common.");
    }
  }

  RecordColumn& ColumnNamed(const std::string& name) {
    const auto [place, is_new] = places_.try_emplace(name, places_.size());
    if (!is_new) return records_.columns[place->second];
    Require(places_.size() <= kMaxFields, "it has more than the limit of ", kMaxFields, " fields.");
    return records_.columns.emplace_back(RecordColumn{name});
  }

  const size_t bytes_;
  TextRecords& records_;
  absl::flat_hash_map<std::string, size_t> places_;
};

bool IsAmong(absl::string_view cell, absl::Span<const std::string> names) {
  constexpr size_t kLongestName = 200;
  return cell.size() <= kLongestName && std::ranges::count(names, NameKey(cell), NameKey) > 0;
}

// Names are short, no numbers, and unlike the cells below them.
bool HasHeader(const TextRecords& records, absl::Span<const std::string> expected) {
  const auto is_expected = [&](const RecordColumn& column) {
    return IsAmong(column.cells[0], expected);
  };
  const auto could_be_named = [&](const RecordColumn& column) {
    const absl::string_view name = Trimmed(column.cells[0]);
    return name.size() <= 40 &&
           std::ranges::count(name, ' ') <= (records.columns.size() > 1 ? 2 : 0) &&
           !IsNumber(name) &&
           (name.empty() || std::ranges::count(column.cells, column.cells[0]) == 1);
  };
  return std::ranges::any_of(records.columns, is_expected) ||
         std::ranges::all_of(records.columns, could_be_named);
}

// The row of a header with an expected name and other columns, if only titles lie above it. A title
// is one cell.
std::optional<int64_t> HeaderBelowTitles(CsvText text, absl::Span<const std::string> expected) {
  constexpr int64_t kMostTitles = 20;
  if (text.separator == 0) text.separator = FindSeparator(text);
  std::optional<int64_t> header;
  ForEachCsvRow(text, [&](int64_t row, Cells cells) {
    const bool is_title = Written(cells).size() <= 1;
    const bool names =
        std::ranges::any_of(cells, [&](absl::string_view cell) { return IsAmong(cell, expected); });
    if (names && !is_title && text.separator != ' ') header = row;
    return is_title && !names && row <= kMostTitles;
  });
  return header;
}

// The words of a text have commas and semicolons too, so the first row decides if it has none.
char SeparatorOf(CsvText text, int64_t first_row) {
  text.separator = FindSeparator(text);
  size_t width = 0;
  ForEachCsvRow(text, [&](int64_t row, Cells cells) {
    width = cells.size();
    return row < first_row;
  });
  return width > 1 && text.separator != ' ' ? text.separator : ',';
}

void ReadCsv(const Source& source, const CsvOptions& options,
             absl::Span<const std::string> expected, TextRecords& records) {
  CsvText text{source.bytes, options.encoding, options.separator};
  const std::optional<int64_t> header =
      options.header_row ? options.header_row : HeaderBelowTitles(text, expected);
  if (text.separator == 0) text.separator = SeparatorOf(text, header.value_or(0));
  text.keeps_spaces = true;
  std::vector<RecordColumn>& columns = records.columns;
  ForEachCsvRow(text, [&](int64_t row, Cells cells) {
    const bool names_separator = row == 1 && absl::StartsWithIgnoreCase(cells[0], "sep=");
    if (names_separator || row < header.value_or(0)) return true;
    if (columns.empty()) columns.resize(std::min(cells.size(), kMaxFields));
    if (cells.size() < columns.size() || Written(cells).size() > columns.size()) {
      Refuse("row ", row, " has ", Counted(std::ssize(cells), "cell"), ", but the table has ",
             Counted(std::ssize(columns), "column"), ". A text that holds the separator, ",
             Quoted({&text.separator, 1}),
             ", or a line break needs quotes. --separator names another, and --header-row the "
             "header.");
    }
    for (size_t at = 0; at < columns.size(); ++at) {
      // Files with tabs are often written with no regard for quotes.
      if (text.separator == '\t' && absl::StrContains(cells[at], '\t') &&
          absl::StrContains(cells[at], '\n')) {
        Refuse("row ", row, ", column ", at + 1,
               " opens a quote that takes in the next rows. Close it, or delete it.");
      }
      columns[at].cells.emplace_back(cells[at]);
    }
    records.rows.push_back(row);
    return true;
  });
  if (columns.empty()) return;
  // A spreadsheet also writes the rows below its last, if they were ever used.
  const auto ends_empty = [](const RecordColumn& column) { return column.cells.back().empty(); };
  while (records.size() > 1 && columns.size() > 1 && std::ranges::all_of(columns, ends_empty)) {
    records.rows.pop_back();
    for (RecordColumn& column : columns) column.cells.pop_back();
  }
  records.has_names = header ? *header > 0 : HasHeader(records, expected);
  if (!records.has_names) return;
  records.rows.erase(records.rows.begin());
  for (RecordColumn& column : columns) {
    column.name = Composed(Trimmed(column.cells[0]));
    column.cells.erase(column.cells.begin());
  }
}

void ReadMemory(const Source& source, const CsvOptions& options, TextRecords& records) {
  const Table table(source.columns, options);
  for (const ColumnFacts& facts : table.columns()) records.columns.push_back({facts.name});
  records.has_names = !std::ranges::all_of(records.Names(), &std::string::empty);
  table.ForEachRow([&](int64_t row, Cells cells) {
    records.rows.push_back(row);
    for (size_t at = 0; at < cells.size(); ++at) {
      const auto& [name, codes, texts] = source.columns[at];
      const int64_t place = !texts ? -1 : codes ? codes.data<int64_t>()[row - 1] : row - 1;
      records.columns[at].cells.push_back(place < 0 ? table.Text(row, at, cells[at])
                                                    : (*texts)[place]);
    }
  });
}

// Of the first lines, none of which starts with one.
bool HaveEquallyManyTabs(absl::string_view text) {
  constexpr size_t kHeadBytes = size_t{1} << 16;
  std::optional<int64_t> tabs;
  ForEachLine(text.substr(0, text.find('\n', kHeadBytes)),
              [&](int64_t /*row*/, absl::string_view line) {
                const int64_t count = line[0] == '\t' ? 0 : std::ranges::count(line, '\t');
                tabs = tabs.value_or(count) == count ? count : 0;
              });
  return tabs > 0;
}

}  // namespace

const RecordColumn* TextRecords::Seek(absl::string_view name) const {
  auto found = std::ranges::find(columns, name, &RecordColumn::name);
  if (found == columns.end()) {
    found = std::ranges::find(columns, NameKey(name),
                              [](const RecordColumn& column) { return NameKey(column.name); });
  }
  return found == columns.end() ? nullptr : &*found;
}

const RecordColumn& TextRecords::Chosen(const std::string& name) const {
  if (const RecordColumn* column = Seek(name)) return *column;
  size_t number = 0;
  if (absl::SimpleAtoi(name, &number) && number >= 1 && number <= columns.size()) {
    return columns[number - 1];
  }
  Refuse("it has no column ", Quoted(name), ".", DidYouMean(name, Names()), " Its columns are ",
         QuotedList(Names()), ".");
}

std::vector<std::string> TextRecords::Names() const {
  std::vector<std::string> names;
  for (const RecordColumn& column : columns) names.push_back(column.name);
  return names;
}

TextRecords ReadRecords(const Source& source, const CsvOptions& options, bool needs_columns,
                        absl::Span<const std::string> expected) {
  TextRecords records{source.path};
  if (!source.columns.empty()) {
    ReadMemory(source, options, records);
  } else {
    RefuseStandIns(source.bytes.Head().view);
    const bool may_be_lines = source.form == Source::kLines && !needs_columns &&
                              options.separator == 0 && !options.header_row;
    const std::string text =
        may_be_lines || source.form == Source::kJson ? Decoded(source, options) : "";
    if (source.form == Source::kJson) {
      const JsonReader reader(text, records);
    } else if (may_be_lines && !HaveEquallyManyTabs(text)) {
      records = {.path = source.path, .columns = {{"text"}}, .is_lines = true};
      ForEachLine(text, [&](int64_t row, absl::string_view line) {
        records.rows.push_back(row);
        records.columns[0].cells.emplace_back(line);
      });
    } else {
      ReadCsv(source, options, expected, records);
    }
  }
  Require(records.size() > 0 && !records.columns.empty(), "it has no rows of text.");
  absl::flat_hash_set<std::string> names;
  for (RecordColumn& column : records.columns) {
    if (column.name.empty() || !names.insert(column.name).second) {
      column.name = absl::StrCat("#", &column - records.columns.data() + 1);
    }
  }
  return records;
}

bool HoldsWords(const Source& source, absl::Span<const std::string> expected) {
  if (!source.columns.empty()) {
    const auto is_text = [](const MemoryColumn& column) { return column.texts.has_value(); };
    return std::ranges::any_of(source.columns, [&](const MemoryColumn& column) {
      return is_text(column) && (source.columns.size() <= 2 || IsAmong(column.name, expected) ||
                                 std::ranges::any_of(*column.texts, [](const std::string& text) {
                                   return absl::StrContains(text, ' ');
                                 }));
    });
  }
  const SharedBytes head = source.bytes.Head();
  if (source.form == Source::kJson || IsUtf16(head.view)) return true;
  const size_t end = std::min(head.view.find('\n'), head.view.size());
  for (const absl::string_view name :
       absl::StrSplit(head.view.substr(0, end), absl::ByAnyChar(",;\t\"\r"))) {
    if (IsAmong(name, expected)) return true;
  }
  const absl::string_view below = head.view.substr(end + 1 < head.view.size() ? end : 0);
  const auto is_letter = [](char byte) {
    return absl::ascii_isalpha(byte) || !absl::ascii_isascii(byte);
  };
  return 2 * std::ranges::count_if(below, is_letter) >
         std::ranges::count_if(below, absl::ascii_isdigit);
}

}  // namespace flatgrad::runtime
