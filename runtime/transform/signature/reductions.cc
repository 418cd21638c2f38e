// Finds where a loss stops having a value for each sample.
#include <cmath>

#include "graph/batch_axis.h"
#include "graph/metadata.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/signature/notes.h"

namespace flatgrad {
namespace {

// What a value has to do with the samples. A node takes the greatest of its operands'.
enum class Scope : uint8_t { kNone, kWholeBatch, kEachSample };

class ReductionReader {
 public:
  ReductionReader(const Graph& graph, absl::Span<const ValueId> sampled_inputs)
      : walk_(graph), scopes_(graph.value_count()), is_selected_(graph.value_count()) {
    for (const ValueId input : sampled_inputs) {
      const int64_t axis = graph.signature().ports.BatchAxisOf(graph.NameOf(input));
      if (axis == kNoBatchAxis) continue;
      scopes_[input] = Scope::kEachSample;
      const Shape shape = walk_.LeafOf(input)->shape.value_or(Shape());
      if (axis < std::ssize(shape) && !graph.metadata.contains(metadata::kLooseShapes)) {
        batch_ = std::max(batch_, shape[axis]);
      }
    }
    for (const Node& node : graph.nodes) {
      Scope scope = Scope::kNone;
      bool is_selected = walk_.Is(node, {OpKind::kSelection});
      for (const ValueId input : node.inputs) {
        if (input == kNoValue) continue;
        scope = std::max(scope, scopes_[input]);
        is_selected |= is_selected_[input] && scopes_[input] == Scope::kEachSample;
      }
      for (const ValueId output : node.outputs) {
        if (output == kNoValue) continue;
        scopes_[output] = scope;
        is_selected_[output] = is_selected;
      }
      if (scope == Scope::kEachSample && ReductionOf(node)) {
        scopes_[node.outputs[0]] = Scope::kWholeBatch;
      }
    }
  }

  void Describe(absl::Span<const ValueId> losses, Ports& ports) const {
    const Graph& graph = walk_.graph();
    std::vector<bool> seen(graph.value_count());
    for (std::vector<ValueId> waiting(losses.begin(), losses.end()); !waiting.empty();) {
      const ValueId value = waiting.back();
      waiting.pop_back();
      if (value == kNoValue || scopes_[value] != Scope::kWholeBatch || seen[value]) continue;
      seen[value] = true;
      const Node& node = graph.nodes[walk_.IndexOf(value)];
      if (std::ranges::none_of(node.inputs, [&](ValueId x) { return IsOfEachSample(x); })) {
        waiting.insert(waiting.end(), node.inputs.begin(), node.inputs.end());
        if (DividesByTheBatch(node)) NoteBakedMeans(node.inputs[0], ports);
      } else if (const std::optional<Reduction> reduction = ReductionOf(node)) {
        ports.reductions.try_emplace(
            graph.NameOf(value), Stated<Reduction>{*reduction, {Authority::kFile, node.op}, true});
      }
    }
  }

 private:
  bool IsOfEachSample(ValueId value) const {
    return value != kNoValue && scopes_[value] == Scope::kEachSample;
  }

  // An export for one batch size has that size as a constant.
  bool DividesByTheBatch(const Node& node) const {
    if (batch_ <= 0 || !walk_.Is(node, {"divide"})) return false;
    const Leaf* divisor = walk_.StoredBehind(OperandOf(node, 1));
    return divisor != nullptr && divisor->kind == LeafKind::kConstant &&
           divisor->data.size() == 1 &&
           std::fmod(divisor->data.DoubleAt(0), static_cast<double>(batch_)) == 0;
  }

  // The sums that `total` is a weighted sum of are means, since it is divided by the batch's size.
  void NoteBakedMeans(ValueId total, Ports& ports) const {
    const Graph& graph = walk_.graph();
    const Basis basis = {Authority::kGuess, "a sum that is divided by the model's batch size"};
    const auto is_pooled = [&](ValueId x) { return x != kNoValue && scopes_[x] != Scope::kNone; };
    std::vector<ValueId> waiting = {total};
    for (int step = 0; step < Walk::kMostSteps && !waiting.empty(); ++step) {
      const ValueId value = waiting.back();
      waiting.pop_back();
      if (!is_pooled(value)) continue;
      const Node& node = graph.nodes[walk_.IndexOf(value)];
      if (std::ranges::any_of(node.inputs, [&](ValueId x) { return IsOfEachSample(x); })) {
        if (ReductionOf(node) != Reduction::kSum || node.op == "size") continue;
        ports.reductions.try_emplace(graph.NameOf(value),
                                     Stated<Reduction>{Reduction::kMean, basis, true});
      } else if (walk_.Is(node, {OpKind::kCopyOrCast, "add", "subtract", "neg", "reduce_sum"}) ||
                 (walk_.Is(node, {"multiply"}) &&
                  std::ranges::count_if(node.inputs, is_pooled) == 1) ||
                 (walk_.Is(node, {"divide"}) && !is_pooled(OperandOf(node, 1)))) {
        waiting.insert(waiting.end(), node.inputs.begin(), node.inputs.end());
      }
    }
  }

  // What the node's first output is, if it reduces over the first axis.
  std::optional<Reduction> ReductionOf(const Node& node) const {
    if (node.outputs.empty() || node.outputs[0] == kNoValue) return std::nullopt;
    if (walk_.Is(node, {"size"})) return Reduction::kSum;
    if (walk_.Is(node, {"shape_of"}) && TypedAttr(node, "start", 0).AsInt() == 0) {
      return Reduction::kShape;
    }
    const Reduction mean =
        !node.inputs.empty() && node.inputs[0] != kNoValue && is_selected_[node.inputs[0]]
            ? Reduction::kWeightedMean
            : Reduction::kMean;
    if (walk_.Is(node, {"reduce_mean", "reduce_sum", "reduce_norm1", "reduce_sqnorm"})) {
      const std::optional<Ints> axes = walk_.ListOf(node, "axes");
      if (!axes || (axes->empty() ? TypedAttr(node, "noop_if_no_axes", false).AsBool()
                                  : std::ranges::count(*axes, 0) == 0)) {
        return std::nullopt;
      }
      return node.op == "reduce_mean" ? mean : Reduction::kSum;
    }
    const bool has_classes = walk_.Is(node, {OpKind::kClassLoss});
    const bool weighs_elements = walk_.Is(node, {OpKind::kWeightedLoss}) && node.inputs.size() == 3;
    if (!has_classes && !weighs_elements && !walk_.Is(node, {OpKind::kElementLoss})) {
      return std::nullopt;
    }
    const std::string reduction = TypedAttr(node, "reduction", "mean").AsString();
    if (reduction == "none") return std::nullopt;
    if (reduction == "sum") return Reduction::kSum;
    const bool data_decides = has_classes ? OperandOf(node, 2) != kNoValue ||
                                                OperandOf(node, 3) != kNoValue ||
                                                node.attrs.Find("ignore_index") != nullptr
                                          : weighs_elements && IsOfEachSample(node.inputs[1]);
    return data_decides ? Reduction::kWeightedMean : mean;
  }

  const Walk walk_;
  int64_t batch_ = kAnySize;  // As the inputs declare it.
  std::vector<Scope> scopes_;
  std::vector<bool> is_selected_;  // The data decides how many elements the value has.
};

}  // namespace

void DescribeLoss(Graph& graph, absl::Span<const ValueId> losses,
                  absl::Span<const ValueId> sampled_inputs) {
  ReductionReader(graph, sampled_inputs).Describe(losses, graph.EditSignature().ports);
}

}  // namespace flatgrad
