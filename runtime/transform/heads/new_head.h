// Replaces a model's last layer by one for another number of classes. Internal.
#pragma once

#include <vector>
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// Finds the matrix product or convolution that `output` comes from, through its bias and any final
// activation, temperature, pooling or change of shape. Its weights start anew, uniform in
// ±1/sqrt(fan_in), and its bias as zeros. Both keep their names and become parameters, which are
// returned, and the signature has the new number of classes in place of the old ones. A model that
// gives labels numbers them from 0. Refuses (refusal.h) a model that ends otherwise, or that uses
// those weights elsewhere too.
std::vector<ValueId> ReplaceHead(Graph& graph, ValueId output, int64_t classes, uint64_t seed,
                                 const Evaluator& evaluator);

}  // namespace flatgrad::runtime
