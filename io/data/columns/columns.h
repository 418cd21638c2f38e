// CSV tables as a model's inputs. Internal; bad data is refused (refusal.h), under its file's name.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/data/samples/sources.h"
#include "io/data/task/task.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// A table whose columns all have names of their own. One that has none goes by its number, as "#3".
class NamedTable {
 public:
  // A table with no header takes the names that `preparation` has for so many columns of `inputs`.
  NamedTable(const Source& source, const CsvOptions& options, const Preparation& preparation,
             absl::Span<const std::string> inputs, Warnings& warnings);

  const std::string& path() const { return path_; }
  const Table& table() const { return table_; }
  const std::vector<std::string>& names() const { return names_; }

  // The column of that name, in any letter case and spacing.
  std::optional<size_t> Seek(const std::string& name) const;
  size_t Find(const std::string& name) const;  // Refuses if there is none.
  // The same for a user's word, which may also be the column's number from 1.
  std::optional<size_t> SeekChosen(const std::string& name) const;
  size_t Chosen(const std::string& name) const;

  // Whether the header leaves it without a name.
  bool IsUnnamed(size_t place) const;

  // Leaves out the rows that have a gap in one of the labels' `columns`, and warns of them. One of
  // `classes` is no gap, though it may look like one. Returns whether there were any.
  bool SkipUnlabelled(absl::Span<const std::string> columns, absl::Span<const std::string> classes,
                      Warnings& warnings);

 private:
  std::string path_;
  Table table_;
  std::vector<std::string> names_;
  absl::flat_hash_map<std::string, size_t> places_;  // By name and by its key.
};

// Adds the task's features and labels to `preparation`. All the columns go to the task's inputs,
// but for empty ones, ignored ones, the rows' numbers and, if the rest then fit, others that only
// tell rows apart. What it holds already stays, unless `options` ask for something else. Numbers
// are scaled only if it `trains`. Refuses columns that do not fit. If the task has both features
// and labels, rows without a label are skipped from then on.
void LearnColumns(absl::Span<NamedTable> tables, const Task& task, const DataOptions& options,
                  bool trains, Preparation& preparation, Warnings& warnings);

// How many rows of empty cells or of subtotals lie just above a sample, by the sample's number
// among all the tables'.
std::map<int64_t, int64_t> EmptyRowsIn(absl::Span<const NamedTable> tables);

}  // namespace flatgrad::runtime
