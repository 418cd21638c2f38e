// The columns that tell a table's rows apart, and that its answers repeat. Internal.
#pragma once

#include <string>
#include <vector>

#include "io/data/columns/columns.h"

namespace flatgrad::runtime {

struct RowIds {
  std::vector<std::string> columns;   // As NamedTable names them.
  std::vector<std::string> headings;  // As the table's header does, where one may be "".
  std::vector<std::string> cells;     // As they are written, a sample at a time.
};

// As yet without cells. They are those that the user names or else, in the table's order, those
// that `preparation` has, that are named like ids, or that are an unnamed index.
RowIds FindIds(const NamedTable& table, const Preparation& preparation, const DataOptions& options);

}  // namespace flatgrad::runtime
