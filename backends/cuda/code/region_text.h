// A region's terms as CUDA C.
#pragma once

#include "backends/cuda/code/region.h"

namespace flatgrad::cuda {

// Statements that compute `width` neighbours along the last axis, from the coordinates i0, i1, ...
// on. A term kGiven is `given`. A reduction goes into total<its index>, which is a Pack of `width`
// if it keeps the last axis, and else of 1.
std::string WriteTerms(const Region& region, int width, PieceWriter& writer, StepList& list);

// The function that combines two values of a reduction, and the value that changes none.
std::string Combination(ops::ReduceOp op, DType dtype);
std::string Identity(ops::ReduceOp op, DType dtype, PieceWriter& writer);

}  // namespace flatgrad::cuda
