// The rows of a file of text, with every cell just as it is written. Internal; a bad file is
// refused (refusal.h).
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/data/samples/sources.h"

namespace flatgrad::runtime {

struct RecordColumn {
  std::string name;                // "#3" if the file gives none.
  std::vector<std::string> cells;  // "" where a row has none.
  bool holds_json = false;         // Its cells are lists or objects, as JSON.
};

struct TextRecords {
  // The column of that name, in any letter case and spacing. Null if there is none.
  const RecordColumn* Seek(absl::string_view name) const;
  // The same for a user's word, which may also be its number from 1. Refuses if there is none.
  const RecordColumn& Chosen(const std::string& name) const;
  std::vector<std::string> Names() const;
  int64_t size() const { return std::ssize(rows); }

  std::string path;
  std::vector<RecordColumn> columns;
  std::vector<int64_t>
      rows;  // Each one's number in the file, from 1, which counts blank lines too.
  bool has_names = true;
  bool is_lines = false;  // Each line is one text, so a blank one has a place among the answers.
};

// Reads JSON Lines or a JSON list, a CSV table, one text on each line, or a table in memory. A .txt
// file is a table if it `needs_columns`, or if its lines have equally many tabs. `expected` are
// names that a header is likely to hold.
TextRecords ReadRecords(const Source& source, const CsvOptions& options, bool needs_columns,
                        absl::Span<const std::string> expected);

// Whether the source holds words or one of the `expected` names, and not mostly numbers.
bool HoldsWords(const Source& source, absl::Span<const std::string> expected);

}  // namespace flatgrad::runtime
