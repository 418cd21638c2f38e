#include "runtime/train/data/batches.h"

#include <algorithm>

#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {

BatchChecker::BatchChecker(const Graph& graph, absl::Span<const ValueId> losses)
    : graph_(graph), leaves_(NeededInputs(graph, losses)) {
  const Ports& ports = graph.signature().ports;
  for (const Leaf* leaf : leaves_) {
    const std::string& name = graph.NameOf(leaf->value);
    Input& input = inputs_.emplace_back(Input{*leaf, name, ports.BatchAxisOf(name)});
    input.holds_labels = ports.inputs.contains(name) && ports.inputs.at(name).labels_of;
    if (leaf->data) input.axis = std::min<int64_t>(input.axis, 0);  // As SamplesFirst has it.
    if (leaf->shape && input.axis != kNoBatchAxis && input.axis < std::ssize(*leaf->shape)) {
      input.fixed = std::exchange((*input.leaf.shape)[input.axis], kAnySize);
    }
  }
  std::ranges::stable_sort(inputs_, {}, [](const Input& input) {
    return std::pair(!input.holds_labels, input.fixed != kAnySize);
  });
}

Batch BatchChecker::Check(const NamedTensors& arrays, Warnings* warnings) const {
  Batch batch;
  const Input* first = nullptr;
  for (const Input& input : inputs_) {
    const auto found = arrays.find(input.name);
    if (found == arrays.end()) {
      if (!input.leaf.data) RequireFed(graph_, leaves_, arrays);
      continue;
    }
    Tensor& array = batch.arrays.insert(*found).first->second;
    CheckDeclaredShape(graph_, input.leaf, array.type(), warnings);
    if (input.leaf.dtype && !AlwaysFits(array.dtype(), *input.leaf.dtype)) {
      array = Convert(array, *input.leaf.dtype, "input " + Quoted(input.name));
    }
    if (input.axis > 0) array = SamplesFirst(graph_, {{input.name, array}}).begin()->second;
    if (input.axis == kNoBatchAxis || array.rank() == 0) continue;
    const int64_t count = array.shape()[0];
    batch.needs_cutting |= input.fixed != kAnySize && count != input.fixed;
    if (first == nullptr) std::tie(first, batch.samples) = std::pair(&input, count);
    if (count == batch.samples || !batch.disagreement.empty()) continue;
    batch.disagreement = absl::StrCat(Quoted(first->name), " has ", batch.samples, " samples, but ",
                                      Quoted(input.name), " has ", count, ".");
    batch.broadcasts = count == 1 || batch.samples == 1;
  }
  if (batch.samples == 0) Refuse("the batch holds no samples of ", Quoted(first->name), ".");
  for (const Input& input : inputs_) {
    if (!FollowsFromTokens(graph_, input.leaf, arrays)) continue;
    batch.arrays.merge(SamplesFirst(graph_, {{input.name, FilledIn(graph_, input.leaf, arrays)}}));
  }
  return batch;
}

}  // namespace flatgrad::runtime
