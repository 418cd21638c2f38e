// CSV tables as a model's inputs. Internal; bad data is refused (refusal.h), under its file's name.
#pragma once

#include <string>
#include <vector>

#include "flatgrad/graph/formats/tables/table.h"
#include "flatgrad/runtime/data/sources.h"
#include "flatgrad/runtime/data/task.h"
#include "flatgrad/runtime/feed.h"

namespace flatgrad::runtime {

// A table whose columns all have names of their own. One that has none goes by its number, as "#3".
class NamedTable {
 public:
  // A table with no header takes the names that `preparation` has for so many columns of `inputs`.
  NamedTable(const Source& source, const DataOptions& options, const Preparation& preparation,
             absl::Span<const std::string> inputs, Warnings* warnings);

  const std::string& path() const { return path_; }
  const Table& table() const { return table_; }
  const std::vector<std::string>& names() const { return names_; }

  // The column of that name, in any letter case.
  size_t Find(const std::string& name) const;

 private:
  std::string path_;
  Table table_;
  std::vector<std::string> names_;
  absl::flat_hash_map<std::string, size_t> places_;  // By name and by folded name.
};

// The tables' rows, one after another, for each of `inputs`.
NamedTensors EncodeTables(absl::Span<const NamedTable> tables, const Preparation& preparation,
                          absl::Span<const std::string> inputs);

// What the spellings of one word share, where they differ in letter case or in a final full stop.
std::string SpellingKey(const std::string& word);

// Writes the words of one feature into samples.
class WordCoder {
 public:
  explicit WordCoder(const Feature& feature);
  // `array` must be zeros from `offset` on. Refuses a word that training did not meet.
  void Write(const std::string& word, Tensor& array, int64_t offset) const;

 private:
  const Feature& feature_;
  absl::flat_hash_map<std::string, int64_t> codes_;  // By word and by its key.
};

}  // namespace flatgrad::runtime
