// Finds the constant affine map that a model starts with: scikit-learn's Scaler, Keras's Rescaling
// and Normalization, or `(x - mean) / deviation` in a module's code.
#include <cmath>

#include "runtime/transform/signature/notes.h"

namespace flatgrad {
namespace {

class ScalingReader {
 public:
  explicit ScalingReader(const Walk& walk) : walk_(walk), readers_(walk.graph().value_count()) {
    for (const Node& node : walk.graph().nodes) {
      if (walk.Is(node, {OpKind::kSizes})) continue;
      for (const ValueId input : node.inputs) {
        if (input == kNoValue) continue;
        readers_[input].last = &node;
        ++readers_[input].count;
      }
    }
  }

  // Follows `value` for as long as one node alone reads it.
  std::optional<OwnScaling> Of(ValueId value) const {
    OwnScaling scaling;
    for (int step = 0; step < Walk::kMostSteps && readers_[value].count == 1; ++step) {
      const Node& node = *readers_[value].last;
      if (node.outputs.empty() || node.outputs[0] == kNoValue || !Apply(node, value, scaling))
        break;
      value = node.outputs[0];
    }
    const bool does_nothing = scaling.centre == 0 && scaling.spread == 1;
    if (does_nothing || !std::isfinite(scaling.centre + scaling.spread)) return std::nullopt;
    return scaling;
  }

 private:
  struct Readers {
    const Node* last = nullptr;
    int count = 0;
  };

  // Of a constant with one number, or with one for each channel or column.
  std::optional<double> MeanOf(ValueId value) const {
    const Node* root = walk_.MadeBy(value, {"sqrt"});  // Keras stores a variance.
    const Leaf* leaf = walk_.StoredBehind(root != nullptr ? root->inputs[0] : value);
    if (leaf == nullptr || leaf->kind == LeafKind::kParameter || leaf->data.size() == 0 ||
        std::ranges::count_if(leaf->data.shape(), [](int64_t size) { return size > 1; }) > 1) {
      return std::nullopt;
    }
    constexpr int64_t kMostRead = 1024;  // Many inputs may share one large constant.
    const int64_t count = std::min(leaf->data.size(), kMostRead);
    double mean = 0;
    for (int64_t i = 0; i < count; ++i) mean += leaf->data.DoubleAt(i) / static_cast<double>(count);
    return root != nullptr ? std::sqrt(mean) : mean;
  }

  // False if the node is no constant affine map of `x`.
  bool Apply(const Node& node, ValueId x, OwnScaling& scaling) const {
    const bool is_first = node.inputs[0] == x;
    if (walk_.Is(node, {OpKind::kRearrangement, OpKind::kResize, "impute", "fake_quantize"})) {
      return is_first;
    }
    if (is_first && walk_.Is(node, {"scale_features"})) {
      scaling.centre += MeanOf(OperandOf(node, 1)).value_or(0) * scaling.spread;
      scaling.spread /= MeanOf(OperandOf(node, 2)).value_or(1);
      return true;
    }
    const std::optional<double> number = MeanOf(OperandOf(node, is_first ? 1 : 0));
    if (!number) return false;
    if (walk_.Is(node, {"add"})) {
      scaling.centre -= *number * scaling.spread;
    } else if (walk_.Is(node, {"multiply"})) {
      scaling.spread /= *number;
    } else if (is_first && walk_.Is(node, {"subtract"})) {
      scaling.centre += *number * scaling.spread;
    } else if (is_first && walk_.Is(node, {"divide"})) {
      scaling.spread *= *number;
    } else {
      return false;
    }
    return true;
  }

  const Walk& walk_;
  std::vector<Readers> readers_;  // Of each value's elements.
};

}  // namespace

void NoteOwnScaling(const Walk& walk, Ports& ports) {
  const ScalingReader scalings(walk);
  for (const Leaf& leaf : walk.graph().leaves) {
    if (!TakesSamples(leaf)) continue;
    if (const std::optional<OwnScaling> scaling = scalings.Of(leaf.value)) {
      Note(ports.inputs[walk.graph().NameOf(leaf.value)].scales_itself, *scaling,
           {Authority::kFile, "the model starts by scaling it"});
    }
  }
}

}  // namespace flatgrad
