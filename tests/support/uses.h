// Uses of ops, as graphs of one node, for the tests of back ends.
#pragma once

#include "absl/functional/function_ref.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {

struct Use {
  const char* op;
  const char* sample;
};
using CheckGraph = absl::FunctionRef<void(const Graph&, const NamedTensors& fed)>;

// Larger than the records' own samples, so that kernels tile, pack and split their work.
absl::Span<const Use> LargeUses();

// Checks a use of an op, and then its gradients.
void ForValuesAndGradients(const Use& use, DType dtype, Feed feed, CheckGraph check);

// The samples of every op that a graph may name, in `dtype` or else in one that the op takes.
void ForEachRecordedUse(DType dtype, CheckGraph check);

}  // namespace flatgrad::testing
