#include "flatgrad/runtime/train/new_head.h"

#include <cmath>

#include "flatgrad/graph/random.h"
#include "flatgrad/runtime/walk.h"

namespace flatgrad::runtime {
namespace {

// A stored tensor, and its axis that has one entry for each class.
struct Stored {
  Leaf* leaf = nullptr;
  int axis = 0;
};

class HeadReplacer {
 public:
  HeadReplacer(Graph& graph, ValueId output)
      : graph_(graph), walk_(graph), output_(output), readers_(graph.value_count()) {
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue) ++readers_[input];
      }
    }
  }

  std::vector<ValueId> Replace(int64_t classes, uint64_t seed) {
    const Node& layer = FindLayer();
    const Stored weights = FindWeights(layer);
    const int64_t old_classes = weights.leaf->shape->at(weights.axis);
    if (OperandOf(layer, 2) != kNoValue) biases_.push_back(layer.inputs[2]);
    std::vector<Stored> biases;
    for (const ValueId bias : biases_) {
      const Stored stored = FindBias(bias, old_classes);
      if (stored.leaf != nullptr) biases.push_back(stored);
    }
    for (const int index : reshapes_) {
      Node& node = graph_.nodes[index];
      if (walk_.MadeBy(node.outputs[0], {"resize"}) != nullptr) {
        CorrectResize(node, classes);
      } else {
        CorrectReshape(node, old_classes, classes);
      }
    }
    std::vector<ValueId> replaced = {Restart(weights, classes)};
    Draw(*weights.leaf, classes, seed);
    for (const Stored& bias : biases) replaced.push_back(Restart(bias, classes));
    return replaced;
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseHead(const Pieces&... pieces) const {
    Refuse("cannot give ", Quoted(graph_.NameOf(output_)), " a new head: ", pieces...);
  }

  // The parameter or constant that `value` shows, or null.
  Leaf* StoredBehind(ValueId value) const {
    if (value == kNoValue) return nullptr;
    Leaf* leaf = graph_.FindLeaf(
        walk_.Skip(value, {"identity", "cast", "transpose", "reshape", "expand_dims", "squeeze"}));
    return leaf != nullptr && leaf->kind != LeafKind::kInput ? leaf : nullptr;
  }

  const Node& FindLayer() {
    for (ValueId value = output_;;) {
      value = walk_.Skip(value, {"identity", "cast", "softmax", "log_softmax", "sigmoid", "log",
                                 "relu", "tanh", "dropout", "flatten", "squeeze", "expand_dims",
                                 "transpose", "global_average_pool", "global_max_pool",
                                 "average_pool", "reduce_mean", "upsample"});
      if (const Node* layer = walk_.MadeBy(value, {"matmul", "gemm", "conv", "conv_transpose"})) {
        return *layer;
      }
      if (const Node* reshape = walk_.MadeBy(value, {"reshape", "resize"})) {
        reshapes_.push_back(walk_.IndexOf(value));
        value = reshape->inputs[0];
        continue;
      }
      if (const Node* scaling = walk_.MadeBy(value, {"multiply", "divide"})) {
        const Leaf* temperature = StoredBehind(OperandOf(*scaling, 1));
        if (temperature != nullptr && ElementCount(*temperature->shape) == 1) {
          value = scaling->inputs[0];
          continue;
        }
      }
      const Node* add = walk_.MadeBy(value, {"add"});
      const int side = add != nullptr && StoredBehind(add->inputs[0]) != nullptr ? 0 : 1;
      if (add == nullptr || StoredBehind(OperandOf(*add, side)) == nullptr ||
          OperandOf(*add, 1 - side) == kNoValue) {
        const int index = walk_.IndexOf(value);
        RefuseHead("it comes from ", index < 0 ? "no node" : Describe(graph_.nodes[index]),
                   ", and not from a matrix product or convolution with its bias. To use an "
                   "earlier value, name it with --to.");
      }
      biases_.push_back(add->inputs[side]);
      value = add->inputs[1 - side];
    }
  }

  void RequireOneReader(ValueId value) const {
    if (readers_[value] <= 1) return;
    RefuseHead("its last layer shares ", Quoted(graph_.NameOf(value)), " with another node.");
  }

  Stored FindWeights(const Node& layer) const {
    const bool is_conv = walk_.MadeBy(layer.outputs[0], {"conv", "conv_transpose"}) != nullptr;
    const bool on_left = !is_conv && StoredBehind(OperandOf(layer, 1)) == nullptr;
    ValueId value = OperandOf(layer, on_left ? 0 : 1);
    Leaf* leaf = StoredBehind(value);
    if (leaf == nullptr || !IsFloat(*leaf->dtype) || leaf->shape->size() < 2 ||
        (!is_conv && leaf->shape->size() != 2) || AttrOr(layer, "group", 1).AsInt() != 1) {
      RefuseHead("its last layer, ", Describe(layer), ", has no plain float weights of its own.");
    }
    const int rank = static_cast<int>(leaf->shape->size());
    const bool swapped = AttrOr(layer, on_left ? "transpose_a" : "transpose_b", false).AsBool();
    int64_t axis =
        walk_.MadeBy(layer.outputs[0], {"conv"}) != nullptr || on_left != swapped ? 0 : 1;
    for (; value != leaf->value; value = graph_.nodes[walk_.IndexOf(value)].inputs[0]) {
      RequireOneReader(value);
      if (walk_.MadeBy(value, {"identity", "cast"}) != nullptr) continue;
      const Node* transpose = walk_.MadeBy(value, {"transpose"});
      if (transpose == nullptr) RefuseHead("its weights are reshaped on their way.");
      const Ints permutation = ListOf(*transpose, "permutation");
      if (!permutation.empty() && std::ssize(permutation) != rank) {
        RefuseHead(Describe(*transpose), " does not list each axis of the weights.");
      }
      axis = permutation.empty() ? rank - 1 - axis : (permutation[axis] % rank + rank) % rank;
    }
    RequireOneReader(value);
    return {leaf, static_cast<int>(axis)};
  }

  // Nothing for one number that all classes share.
  Stored FindBias(ValueId value, int64_t old_classes) {
    Leaf* leaf = StoredBehind(value);
    if (leaf == nullptr) RefuseHead("the bias ", Quoted(graph_.NameOf(value)), " is computed.");
    const Shape& shape = *leaf->shape;
    if (ElementCount(shape) == 1 && (old_classes != 1 || shape.empty())) return {};
    if (ElementCount(shape) != old_classes || !IsFloat(*leaf->dtype)) {
      RefuseHead("the bias ", Quoted(graph_.NameOf(leaf->value)), " is ", ToString(shape),
                 ", and not one float for each of ", old_classes, " classes.");
    }
    for (; value != leaf->value; value = graph_.nodes[walk_.IndexOf(value)].inputs[0]) {
      RequireOneReader(value);
      if (walk_.MadeBy(value, {"reshape"}) != nullptr) reshapes_.push_back(walk_.IndexOf(value));
    }
    RequireOneReader(value);
    int axis = static_cast<int>(shape.size()) - 1;
    while (shape[axis] != old_classes) --axis;
    return {leaf, axis};
  }

  // A node's stored list, from its operand or its attribute. Empty if it is computed.
  Ints ListOf(const Node& node, absl::string_view name, size_t operand = 1) const {
    if (OperandOf(node, operand) == kNoValue) return AttrOr(node, name, Ints{}).AsInts();
    const Leaf* leaf = graph_.FindLeaf(node.inputs[operand]);
    Ints list;
    for (int64_t i = 0; leaf != nullptr && leaf->data && i < leaf->data.size(); ++i) {
      list.push_back(leaf->data.IntAt(i));
    }
    return list;
  }

  void SetList(Node& node, absl::string_view name, const Ints& list, size_t operand = 1) {
    const ValueId value = OperandOf(node, operand);
    if (value == kNoValue) return node.attrs.Set(name, list);
    RequireOneReader(value);
    Tensor& stored = graph_.FindLeaf(value)->data;
    stored = Tensor::FromInts(stored.type(), list);
  }

  // Puts the new number of classes into a stored shape that spells out the old.
  void CorrectReshape(Node& reshape, int64_t old_classes, int64_t classes) {
    Ints shape = ListOf(reshape, "shape");
    const auto found = std::find(shape.rbegin(), shape.rend(), old_classes);
    if (found == shape.rend() || (shape.size() > 1 && found + 1 == shape.rend())) return;
    *found = classes;
    SetList(reshape, "shape", shape);
  }

  // The same for the sizes that a picture of scores is brought to, which has its classes on axis 1.
  void CorrectResize(Node& resize, int64_t classes) {
    constexpr size_t kSizes = 3;
    if (resize.attrs.Find("axes") != nullptr) return;
    Ints sizes = ListOf(resize, "sizes", kSizes);
    const ValueId operand = OperandOf(resize, kSizes);
    if (sizes.size() > 1) {
      sizes[1] = classes;
      SetList(resize, "sizes", sizes, kSizes);
    } else if (operand != kNoValue && !graph_.Ancestors({operand})[resize.inputs[0]]) {
      RefuseHead(Describe(resize), " would bring the scores back to the old number of classes.");
    }
  }

  static ValueId Restart(const Stored& stored, int64_t classes) {
    Leaf& leaf = *stored.leaf;
    leaf.kind = LeafKind::kParameter;
    leaf.shape->at(stored.axis) = classes;
    leaf.initializer.clear();
    leaf.data = Tensor::Zeros({*leaf.dtype, *leaf.shape});
    return leaf.value;
  }

  void Draw(Leaf& weights, int64_t classes, uint64_t seed) const {
    const uint64_t key = RandomKey(seed, graph_.NameOf(weights.value));
    const int64_t size = weights.data.size();
    const double bound = std::sqrt(static_cast<double>(classes) / static_cast<double>(size));
    for (int64_t i = 0; i < size; ++i) weights.data.Set(i, (2 * RandomUnit(key, i) - 1) * bound);
  }

  Graph& graph_;
  const Walk walk_;
  const ValueId output_;
  std::vector<int> readers_;  // For each value, how many operands it is.
  std::vector<ValueId> biases_;
  std::vector<int> reshapes_;  // The nodes that may spell out the number of classes.
};

}  // namespace

std::vector<ValueId> ReplaceHead(Graph& graph, ValueId output, int64_t classes, uint64_t seed) {
  Require(classes > 0, "a head needs at least one class.");
  return HeadReplacer(graph, output).Replace(classes, seed);
}

}  // namespace flatgrad::runtime
