#include "io/data/passages/text_labels.h"

#include "absl/container/flat_hash_set.h"
#include "base/wording.h"
#include "io/data/columns/encode.h"

namespace flatgrad::runtime {
namespace {

using Names = std::vector<std::string>;

// It has the file's columns and the numbers of its rows, for messages, but only the labels' cells.
// Those columns go by `names`, which all the files share.
NamedTable TableOfLabels(const TextRecords& records, const Names& own, const Names& names,
                         const CsvOptions& options) {
  const Ints nowhere(records.rows.back(), -1);
  Ints places = nowhere;
  for (int64_t row = 0; row < records.size(); ++row) places[records.rows[row] - 1] = row;
  const TensorType type{kInt64, {std::ssize(places)}};
  const Tensor filled = Tensor::FromInts(type, places);
  const Tensor empty = Tensor::FromInts(type, nowhere);
  Source source{records.path};
  for (const RecordColumn& column : records.columns) {
    const size_t label = std::ranges::find(own, column.name) - own.begin();
    const bool holds_labels = label < own.size();
    Require(!holds_labels || !column.holds_json, Quoted(column.name),
            " holds lists or objects, but a label is one word or number.");
    source.columns.push_back(
        {holds_labels ? names[label] : "", holds_labels ? filled : empty, column.cells});
  }
  Warnings none;
  return {source, options, {}, {}, none};
}

void SkipUnlabelled(TextFile& file, NamedTable& table, const Names& names,
                    absl::Span<const std::string> classes, Warnings& warnings) {
  Warnings of_all_lines;  // The header and blank lines have no label either.
  table.SkipUnlabelled(names, classes, of_all_lines);
  const std::vector<int64_t>& rows = file.records.rows;
  file.is_kept.assign(rows.size(), false);
  table.table().ForEachRow([&](int64_t row, Cells /*cells*/) {
    file.is_kept[std::ranges::lower_bound(rows, row) - rows.begin()] = true;
  });
  const int64_t lacking = std::ranges::count(file.is_kept, false);
  if (lacking == 0) return;
  const int64_t first = rows[std::ranges::find(file.is_kept, false) - file.is_kept.begin()];
  warnings.push_back(absl::StrCat(file.records.path, ": skipped ", Counted(lacking, "row"),
                                  " with no label, from row ", first, " on."));
}

// For a head that is yet to be made: words and grades are classes, and so are any whole numbers
// under the name of labels.
bool AreClasses(const NamedTable& table, const Names& names) {
  constexpr size_t kMostGrades = 12;
  const size_t place = table.Find(names[0]);
  const ColumnFacts& facts = table.table().columns()[place];
  if (names.size() > 1 || (!facts.holds_words() && !facts.is_whole)) return false;
  absl::flat_hash_set<std::string> kinds;
  table.table().ForEachRow([&](int64_t /*row*/, Cells cells) { kinds.emplace(cells[place]); });
  return facts.holds_words() || kinds.size() <= kMostGrades ||
         (NameKey(names[0]) != "target" && NamesLabels(names[0]));
}

}  // namespace

std::shared_ptr<const Samples> ReadLabels(absl::Span<TextFile> files, Task task, bool learns,
                                          Preparation& preparation, const DataContext& context) {
  const std::string input = task.labels.value_or(Slot()).name;
  const absl::Span<const Feature> known = preparation.targets();
  learns |= known.empty() || preparation.labels != input;
  Names names;
  for (const Feature& target : learns ? absl::Span<const Feature>() : known)
    names.push_back(target.column);
  Basis basis;
  std::vector<NamedTable> tables;
  for (TextFile& file : files) {
    Names own;
    tables.push_back(About(file.records.path, [&] {
      std::tie(own, basis) = FindLabelColumns(file.records, file.texts, known, context.options);
      if (names.empty()) names = own;
      Require(own.size() == names.size(), "the model predicts ", QuotedList(names),
              ", but the labels are ", QuotedList(own), ".");
      return TableOfLabels(file.records, own, names, context.options.csv);
    }));
    SkipUnlabelled(file, tables.back(), names, known.empty() ? Names() : known[0].words,
                   context.warnings);
  }
  if (learns) {
    if (task.prediction_width == 0 && task.attaches && !task.has_classes) {
      task.has_classes = AreClasses(tables[0], names);
    }
    task.features.clear();
    const DataOptions options{
        .targets = names, .scaling = context.options.scaling, .split = context.options.split};
    LearnColumns(absl::MakeSpan(tables), task, options, !task.keeps_head, preparation,
                 context.warnings);
    preparation.columns[input].basis = basis;
    preparation.header = files[0].records.Names();
    preparation.ids.clear();
  }
  RowIds none;
  return EncodeTables(tables, preparation, {input}, none, context.warnings).at(input);
}

}  // namespace flatgrad::runtime
