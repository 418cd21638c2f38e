// Turns tables' rows into samples, as a preparation says. Internal; a bad cell is refused
// (refusal.h), under its file's name.
#pragma once

#include "io/data/columns/columns.h"
#include "io/data/columns/ids.h"

namespace flatgrad::runtime {

// The tables' rows, one after another, for each of `inputs`. It fills in the cells of `ids`, and
// warns of the gaps and unknown words that got a stand-in.
NamedSamples EncodeTables(absl::Span<const NamedTable> tables, const Preparation& preparation,
                          absl::Span<const std::string> inputs, RowIds& ids, Warnings& warnings);

}  // namespace flatgrad::runtime
