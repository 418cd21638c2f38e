// Shares out the rows of kernels/rows.cu, and the lines of indexed.cu, among threads.
#pragma once

#include "backends/cuda/code/emission.h"
#include "ops/primitives/lines.h"

namespace flatgrad::cuda {

// How many threads share each of so many rows, which have so many packs.
int LanesFor(int64_t rows, int64_t packs);

// Adds a piece with a Row named `row`, of input 0. `call` ends with the call of a method, but for
// its last argument, `finish`. That gets `one_each` value of a row, or all.
void AddRows(Emission& emission, int64_t columns, absl::FunctionRef<std::string(PieceWriter&)> call,
             bool one_each = false);

// The same for a method of Line, of which `call` gives all.
void AddLines(Emission& emission, const primitives::Lines& lines, int lanes,
              absl::FunctionRef<std::string(PieceWriter&)> call);

}  // namespace flatgrad::cuda
