#include "runtime/transform/batches/part_inputs.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {

PartInputs PartInputs::AppendTo(Graph& graph) {
  return {AppendInput(graph, "loss/samples"),
          AppendInput(graph, "loss/share"),
          {AppendInput(graph, "random/step"), AppendInput(graph, "random/placed"),
           AppendInput(graph, "random/part")}};
}

std::vector<std::pair<ValueId, Tensor>> PartInputs::Zeros() const {
  return {{samples, Tensor::Zeros({kFloat64, {}})},
          {share, Tensor::Zeros({kFloat64, {}})},
          {keys.step, Tensor::Zeros({kInt64, {}})},
          {keys.placed, Tensor::Zeros({kInt64, {3}})},
          {keys.part, Tensor::Zeros({kInt64, {}})}};
}

NamedTensors PartInputs::Feed(const Graph& graph, NamedTensors batch, int64_t first,
                              int64_t count) const {
  for (auto& [name, array] : batch) {
    if (array.rank() > 0) array = array.Rows(first, count);
  }
  for (const auto& [input, zeros] : Zeros()) batch[graph.NameOf(input)] = zeros;
  batch[graph.NameOf(samples)].Set(0, static_cast<double>(count));
  batch[graph.NameOf(share)].Set(0, 1);
  batch[graph.NameOf(keys.placed)] = Tensor::FromInts({kInt64, {3}}, {0, first, count});
  return batch;
}

}  // namespace flatgrad::runtime
