// Finds where a value has its samples by comparing its elements on two batches. A value has the
// layout `outer` if its elements, as [outer, batch, rest], have one sample for each index in the
// middle. Internal.
#pragma once

#include "graph/tensor.h"

namespace flatgrad::runtime {

double Norm(absl::Span<const double> values);

// Whether they differ only as float32 sums in another order do, or by `slack`.
bool Agree(absl::Span<const double> got, absl::Span<const double> wanted, double slack = 0);

// The layouts for which `after` is `before` with its samples shifted by one.
Ints OutersThatShift(const Tensor& before, const Tensor& after, int64_t batch);

// Whether `lone` holds the first sample's part of `whole`.
bool IsFirstSample(const Tensor& lone, const Tensor& whole, int64_t outer, int64_t batch);

}  // namespace flatgrad::runtime
