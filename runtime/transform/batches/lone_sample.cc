#include "runtime/transform/batches/lone_sample.h"

#include <algorithm>

#include "base/joined.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/batches/sample_layout.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

int64_t AxisOf(const Graph& graph, ValueId input) {
  return graph.signature().ports.BatchAxisOf(graph.NameOf(input));
}

// Whether the array is `batch` equal runs along the axis.
bool RepeatsAlong(const Tensor& array, int axis, int64_t batch) {
  if (array.shape()[axis] % batch != 0 || array.size() == 0) return false;
  const Tensor rows = WithAxisMoved(array, axis, 0);
  return std::equal(rows.data() + rows.bytes() / batch, rows.data() + rows.bytes(), rows.data());
}

// The nodes of a model for `batch` samples that have that number baked into them.
class BakedBatch {
 public:
  BakedBatch(const Graph& graph, absl::Span<const ValueId> ends, absl::Span<const ValueId> inputs,
             int64_t batch)
      : batch_(batch) {
    const Walk walk(graph);
    const std::vector<bool> needed = graph.Ancestors(ends);
    const std::vector<bool> sampled = Descendants(graph, inputs);
    const std::vector<bool> learnt = Descendants(graph, graph.LeavesOf(LeafKind::kParameter));
    const auto is_sampled = [&](ValueId x) { return x != kNoValue && sampled[x]; };
    std::vector<ValueId> last = Joined(graph.outputs, ends);
    for (const Node& node : graph.nodes) {
      if (!ProducesAny(node, needed) || !ReadsAny(node, sampled)) continue;
      const ValueId result = node.outputs[0];
      if (walk.Is(node, {"reshape", "broadcast_to"}) && !is_sampled(OperandOf(node, 1))) {
        shaped_.push_back(result);
        continue;
      }
      if (result != kNoValue && graph.signature().ports.reductions.contains(graph.NameOf(result)))
        last.push_back(node.inputs[0]);
      const ops::Op* op = BuiltinOf(graph, node);
      for (size_t index = 0; op != nullptr && index < node.inputs.size(); ++index) {
        const ValueId x = node.inputs[index];
        const ops::Port& port = op->inputs[std::min(index, op->inputs.size() - 1)];
        if (x == kNoValue || sampled[x] || port.role == ops::Port::kIndex ||
            port.use >= ops::Port::Use::kWeight) {
          continue;
        }
        // Learnt values may be equal by chance, as zeros are.
        if (!learnt[x] || walk.MadeBy(x, {OpKind::kRepeat, "broadcast_to"})) joined_.push_back(x);
      }
    }
    SortDistinct(joined_);
    std::ranges::copy_if(Distinct(last), std::back_inserter(checked_),
                         [&](ValueId x) { return needed[x] && sampled[x]; });
  }

  // `before` is a batch, and `after` is that with its samples shifted by one. Returns whether the
  // graph then gives `lone`, which is the first sample, what it had in the batch.
  bool Free(Graph& graph, const NamedTensors& before, const NamedTensors& after,
            const NamedTensors& lone, const Evaluator& evaluator) const {
    const auto prepare = [&](std::vector<ValueId> values) {
      Graph calm = graph;
      SwitchOffTrainingModes(calm);
      return evaluator.Prepare(std::move(calm), std::move(values));
    };
    const Evaluator::Trial trial = prepare(Joined(Joined(checked_, shaped_), joined_));
    const std::vector<Tensor> old = trial(before);
    const std::vector<Tensor> shifted = trial(after);
    const std::vector<int> producers = graph.Producers();
    size_t at = checked_.size();
    for (const ValueId value : shaped_) {
      const Ints outers = OutersThatShift(old[at], shifted[at], batch_);
      if (!outers.empty()) Shrink(graph.nodes[producers[value]], old[at].shape(), outers[0]);
      ++at;
    }
    Narrow(graph, absl::MakeSpan(old).last(joined_.size()));

    const absl::StatusOr<std::vector<Tensor>> got =
        Guarded([&] { return prepare(checked_)(lone); });
    bool has_proof = false;
    for (at = 0; got.ok() && at < checked_.size(); ++at) {
      const Ints outers = OutersThatShift(old[at], shifted[at], batch_);
      const auto agrees = [&](int64_t outer) {
        return IsFirstSample((*got)[at], old[at], outer, batch_);
      };
      if (outers.empty()) continue;
      if (std::ranges::none_of(outers, agrees)) return false;
      has_proof = true;
    }
    return has_proof;
  }

 private:
  void Shrink(Node& node, Shape shape, int64_t outer) const {
    int64_t* size = shape.begin();
    for (int64_t leading = *size; leading < outer * batch_;) leading *= *++size;
    *size /= batch_;
    node.inputs.resize(1);
    node.attrs = {{"shape", shape}};
  }

  // Cuts what is repeated for each sample, such as a first state or a class token, down to one.
  void Narrow(Graph& graph, absl::Span<const Tensor> arrays) const {
    std::map<ValueId, Attrs> cuts;
    for (size_t at = 0; at < joined_.size(); ++at) {
      const Shape& shape = arrays[at].shape();
      for (int axis = 0; axis + 1 < std::ssize(shape); ++axis) {
        if (shape[axis] != batch_ || !RepeatsAlong(arrays[at], axis, batch_)) continue;
        cuts.try_emplace(joined_[at], Attrs{{"axis", axis}, {"count", 1}});
      }
    }
    for (Node& node : std::exchange(graph.nodes, {})) {
      for (ValueId& input : node.inputs) {
        if (cuts.contains(input))
          input = graph.Append("narrow", {input}, "sample/one", cuts[input]);
      }
      graph.nodes.push_back(std::move(node));
      UnbakeMean(graph);
    }
  }

  // If the last node is a sum that the model divides by its batch size, one sample stands for all.
  void UnbakeMean(Graph& graph) const {
    const ValueId sum = graph.nodes.back().outputs[0];
    const auto& reductions = graph.signature().ports.reductions;
    const auto found = sum == kNoValue ? reductions.end() : reductions.find(graph.NameOf(sum));
    if (found == reductions.end() || found->second.basis.authority != Authority::kGuess) return;
    const ValueId own = graph.nodes.back().outputs[0] = graph.AddUnique("sample/sum");
    const ValueId batch = graph.AppendLeaf(LeafKind::kConstant, "sample/batch",
                                           Tensor::FromInts({kInt64, {}}, {batch_}));
    graph.nodes.push_back({"sample/all", "multiply", {own, batch}, {sum}});
  }

  const int64_t batch_;
  std::vector<ValueId> shaped_;   // From samples, in a shape that is stored.
  std::vector<ValueId> joined_;   // Not from samples, but read beside them.
  std::vector<ValueId> checked_;  // The last that may have a part for each sample.
};

}  // namespace

std::vector<ValueId> InputsWithSamples(const Graph& graph, absl::Span<const ValueId> ends,
                                       const NamedTensors& arrays) {
  const std::vector<const Leaf*> needed = NeededInputs(graph, ends);
  RequireFed(graph, needed, arrays);
  std::vector<ValueId> inputs;
  for (const Leaf* leaf : needed) {
    const auto found = arrays.find(graph.NameOf(leaf->value));
    if (found != arrays.end() && found->second.rank() > 0 && AxisOf(graph, leaf->value) >= 0)
      inputs.push_back(leaf->value);
  }
  Require(!inputs.empty(), "--per-sample needs an input that holds samples.");
  return inputs;
}

NamedTensors WithSamples(const Graph& graph, absl::Span<const ValueId> inputs, NamedTensors arrays,
                         int64_t first, int64_t count) {
  for (const ValueId input : inputs) {
    Tensor& array = arrays.at(graph.NameOf(input));
    const int64_t axis = AxisOf(graph, input);
    if (axis >= array.rank()) continue;
    Ints places = Iota(count);
    for (int64_t& place : places) place = std::min(first + place, array.shape()[axis] - 1);
    array = TakeAlong(array, axis, places);
  }
  return arrays;
}

void FitToLoneSamples(Graph& graph, absl::Span<const ValueId> ends, const NamedTensors& arrays,
                      const Evaluator& evaluator) {
  const std::vector<ValueId> inputs = InputsWithSamples(graph, ends, arrays);
  std::vector<const Leaf*> leaves;
  for (const ValueId input : inputs) leaves.push_back(graph.FindLeaf(input));
  const int64_t batch = FixedBatchOf(graph, leaves, arrays);
  for (const ValueId input : inputs) {
    std::optional<Shape>& shape = graph.FindLeaf(input)->shape;
    if (shape && AxisOf(graph, input) < std::ssize(*shape))
      (*shape)[AxisOf(graph, input)] = kAnySize;
  }
  if (batch <= 1) return;
  const auto samples = [&](int64_t first, int64_t count) {
    return WithSamples(graph, inputs, arrays, first, count);
  };
  Require(BakedBatch(graph, ends, inputs, batch)
              .Free(graph, samples(0, batch), samples(1, batch), samples(0, 1), evaluator),
          "the model was made for batches of exactly ", batch, " samples, and does not give the ",
          "same for one alone. Export it with a dynamic batch axis, or for a batch of 1.");
}

}  // namespace flatgrad::runtime
