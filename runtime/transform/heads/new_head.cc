#include "runtime/transform/heads/new_head.h"

#include <cmath>
#include <set>

#include "base/random.h"
#include "graph/signature.h"
#include "runtime/transform/heads/example.h"
#include "runtime/transform/heads/stored_sizes.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/stored_records.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// The ops that may come between a last layer and the output, whatever the number of classes.
constexpr Walk::Ops kKeepClasses = {OpKind::kCopyOrCast,
                                    OpKind::kDropout,
                                    OpKind::kActivation,
                                    OpKind::kTranspose,
                                    OpKind::kPool,
                                    "fake_quantize",
                                    "normalize_rows",
                                    "softmax",
                                    "log_softmax",
                                    "log",
                                    "exp",
                                    "reduce_mean",
                                    "reduce_max",
                                    "reduce_sum"};

// A stored tensor, and its axis that has so many entries for each class.
struct Stored {
  ValueId value = kNoValue;
  int axis = 0;
  int64_t entries = 1;
};

// The first axis along which the value's shape differs between the graphs.
struct Change {
  Shape before;
  Shape after;
  int axis = 0;  // The rank, if there is none.
};

class HeadReplacer {
 public:
  HeadReplacer(Graph& graph, ValueId output, int64_t classes, const Evaluator& evaluator)
      : graph_(graph),
        evaluator_(evaluator),
        old_(graph),
        walk_(old_),
        sizes_(graph),
        output_(output),
        classes_(classes) {}

  std::vector<ValueId> Replace(uint64_t seed) {
    FindLayers();
    std::vector<ValueId> replaced;
    for (const int layer : layers_) {
      if (walk_.Is(old_.nodes[layer], {"linear_classifier"})) {
        RestartClassifier(graph_.nodes[layer], replaced);
        continue;
      }
      replaced.push_back(Restart(FindWeights(old_.nodes[layer])));
      Draw(*graph_.FindLeaf(replaced.back()), seed);
    }
    for (const auto& [node, operand] : biases_) {
      const std::optional<Stored> bias = FindBias(node, operand);
      if (bias) replaced.push_back(Restart(*bias));
    }
    for (const int index : reshapes_) CorrectSizes(graph_.nodes[index]);
    const std::vector<bool> follows = Descendants(graph_, replaced);
    RenumberLabels(follows);
    RescaleLogits(follows);
    if (ShapeOf(old_, output_)) {
      const absl::Status status =
          Guarded([&] { return Example(graph_, output_, evaluator_).type(); }).status();
      if (!status.ok()) RefuseHead("a later node needs the old classes: ", status.message());
    }
    StateClasses(follows);
    return replaced;
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseHead(const Pieces&... pieces) const {
    Refuse("cannot give ", Quoted(graph_.NameOf(output_)), " a new head: ", pieces...);
  }

  // The parameter or constant that `value` shows, or null.
  const Leaf* StoredBehind(ValueId value) const {
    return walk_.StoredBehind(walk_.Skip(value, {OpKind::kRearrangement, "round_weights"}));
  }

  // The value's shape on an example, if the declared shapes are enough to tell it.
  std::optional<Shape> ShapeOf(const Graph& graph, ValueId value) const {
    const auto shape = Guarded([&] { return Example(graph, value, evaluator_).type().shape; });
    return shape.ok() ? std::optional(*shape) : std::nullopt;
  }

  std::optional<Change> ChangeOf(ValueId value) const {
    std::optional<Shape> before = ShapeOf(old_, value);
    std::optional<Shape> after = before ? ShapeOf(graph_, value) : std::nullopt;
    if (!after || after->size() != before->size()) return std::nullopt;
    const auto axis =
        static_cast<int>(std::ranges::mismatch(*before, *after).in1 - before->begin());
    return Change{*std::move(before), *std::move(after), axis};
  }

  // Walks back from the output. A sum of scores, as from two heads, has a layer for each.
  void FindLayers() {
    std::set<ValueId> seen;
    for (std::vector<ValueId> waiting = {output_}; !waiting.empty();) {
      const ValueId value = walk_.Skip(waiting.back(), kKeepClasses);
      waiting.pop_back();
      if (!seen.insert(value).second) continue;
      const int index = walk_.IndexOf(value);
      if (const Node* layer = walk_.MadeBy(value, {OpKind::kLayer})) {
        layers_.insert(index);
        if (OperandOf(*layer, 2) != kNoValue) biases_.emplace(index, 2);
      } else if (index >= 0 && walk_.Is(old_.nodes[index], {"linear_classifier"})) {
        layers_.insert(index);
      } else if (const Node* node =
                     walk_.MadeBy(value, {OpKind::kReshape, OpKind::kResize, "slice", "gather"});
                 node != nullptr && StoredBehind(node->inputs[0]) == nullptr) {
        reshapes_.insert(index);
        waiting.push_back(node->inputs[0]);
      } else if (!PassArithmetic(value, waiting)) {
        RefuseHead("it comes from ", index < 0 ? "no node" : Describe(old_.nodes[index]),
                   ", and not from a matrix product or convolution with its bias. To use an "
                   "earlier value, name it with --to.");
      }
    }
  }

  // Whether it is the same for all samples and classes, as a learnt exp(scale) is.
  bool IsOneNumber(ValueId value) const {
    if (const Leaf* stored = StoredBehind(value)) return ElementCount(*stored->shape) == 1;
    return NeededInputs(old_, {value}).empty() &&
           ElementCount(ShapeOf(old_, value).value_or(Shape{0})) == 1;
  }

  // A bias, a temperature or a sum of scores. False if the value is none of those.
  bool PassArithmetic(ValueId value, std::vector<ValueId>& waiting) {
    const Node* node = walk_.MadeBy(value, {"add", "multiply", "divide"});
    if (node == nullptr || OperandOf(*node, 1) == kNoValue) return false;
    const bool is_sum = walk_.Is(*node, {"add"});
    const ValueId first = node->inputs[0];
    const int side = (is_sum ? StoredBehind(first) != nullptr : IsOneNumber(first)) ? 0 : 1;
    if (!is_sum) {
      if (!IsOneNumber(node->inputs[side])) return false;
    } else if (StoredBehind(node->inputs[side]) != nullptr) {
      biases_.emplace(walk_.IndexOf(value), side);
    } else {
      waiting.push_back(node->inputs[side]);
    }
    waiting.push_back(node->inputs[1 - side]);
    return true;
  }

  Stored FindWeights(const Node& layer) {
    const bool is_conv = walk_.Is(layer, {"conv", "conv_transpose"});
    const bool on_left = !is_conv && StoredBehind(OperandOf(layer, 1)) == nullptr;
    ValueId value = OperandOf(layer, on_left ? 0 : 1);
    const Leaf* leaf = StoredBehind(value);
    const auto refuse = [&] {
      RefuseHead("its last layer, ", Describe(layer), ", has no plain float weights of its own.");
    };
    if (leaf == nullptr || !IsFloat(*leaf->dtype) || AttrOr(layer, "group", 1).AsInt() != 1)
      refuse();
    Shape shape = value == leaf->value ? *leaf->shape : ShapeOfWeights(value);
    if (shape.size() < 2 || (!is_conv && shape.size() != 2)) refuse();
    const bool swapped = AttrOr(layer, on_left ? "transpose_a" : "transpose_b", false).AsBool();
    int axis = walk_.Is(layer, {"conv"}) || on_left != swapped ? 0 : 1;
    if (old_classes_ != 0 && shape[axis] != old_classes_) refuse();
    old_classes_ = shape[axis];
    if (old_classes_ == 0) refuse();
    for (;; value = old_.nodes[walk_.IndexOf(value)].inputs[0]) {
      if (sizes_.ReadersOf(value) > 1) {
        RefuseHead("its last layer shares ", Quoted(graph_.NameOf(value)), " with another node.");
      }
      if (value == leaf->value) return {value, axis};
      axis = AxisBefore(walk_.IndexOf(value), axis, shape);
    }
  }

  // Its coefficients are a matrix [classes, features], flattened, which may have one row for two
  // classes. They start as zeros, since no scale would suit features that come as they are.
  void RestartClassifier(Node& node, std::vector<ValueId>& replaced) {
    const Shape input = ShapeOf(old_, node.inputs[0]).value_or(Shape());
    const int64_t features = input.empty() ? 0 : input.back();
    if (features == 0 || classes_ < 2) {
      RefuseHead(Describe(node), " needs a known number of features, and two classes or more.");
    }
    old_classes_ = std::ssize(node.attrs.at("labels").AsInts());
    node.attrs.Set("labels", Iota(classes_));
    if (AttrOr(node, "post_transform", "NONE").AsString() != "NONE") {
      node.attrs.Set("post_transform", "SOFTMAX");
    }
    for (const size_t operand : {1, 2}) {
      if (OperandOf(node, operand) == kNoValue) continue;
      Leaf* leaf = sizes_.Own(node, operand);
      if (leaf == nullptr) RefuseHead(Describe(node), " has no plain weights of its own.");
      leaf->shape = {0};
      replaced.push_back(Restart({leaf->value, 0, operand == 1 ? features : 1}));
    }
  }

  // A quantised model rounds its logits within the range that the old ones had, which may be too
  // narrow for a sure answer.
  void RescaleLogits(const std::vector<bool>& follows) {
    constexpr double kSpan = 32;  // From -16 to 16, past which 8 bits of a probability are 0 or 1.
    std::vector<ValueId> logits;
    for (const Node& node : old_.nodes) {
      if (walk_.Is(node, {"softmax", "log_softmax", "sigmoid"})) logits.push_back(node.inputs[0]);
    }
    const std::vector<bool> leads = old_.Ancestors(logits);
    for (const Node& node : old_.nodes) {
      if (!walk_.Is(node, {"fake_quantize"}) || !ProducesAny(node, follows) ||
          !ProducesAny(node, leads)) {
        continue;
      }
      // Only the node that gives the integers themselves may share them.
      Leaf* scale = graph_.FindLeaf(OperandOf(node, 1));
      Leaf* zero = graph_.FindLeaf(OperandOf(node, 2));
      const auto is_number = [](const Leaf* leaf) {
        return leaf != nullptr && leaf->data && leaf->data.rank() == 0;
      };
      if (!is_number(scale) || !is_number(zero) || sizes_.ReadersOf(scale->value) > 2 ||
          sizes_.ReadersOf(zero->value) > 2)
        continue;
      const double levels = std::exp2(8 * SizeOf(zero->data.dtype()));
      scale->data = Tensor::Scalar(scale->data.dtype(), kSpan / levels);
      zero->data =
          Tensor::Scalar(zero->data.dtype(), IsUnsigned(zero->data.dtype()) ? levels / 2 : 0);
    }
  }

  // A model may look its best class up in a stored list of labels.
  void RenumberLabels(const std::vector<bool>& follows) {
    for (Node& node : graph_.nodes) {
      if (!walk_.Is(node, {"gather", "select_features"}) ||
          walk_.MadeBy(OperandOf(node, 1), {"argmax"}) == nullptr || !follows[node.inputs[1]]) {
        continue;
      }
      Leaf* list = sizes_.Own(node, 0);
      if (list == nullptr || list->shape != Shape{old_classes_}) continue;
      list->shape = {classes_};
      list->data = Tensor::FromInts({kInt64, {classes_}}, Iota(classes_)).Cast(*list->dtype);
    }
  }

  // Of a value that only rearranges a stored tensor, which may still wait for its initializer.
  Shape ShapeOfWeights(ValueId value) const {
    Graph graph = old_;
    Leaf& leaf = *graph.FindLeaf(StoredBehind(value)->value);
    if (!leaf.data) leaf.data = Tensor::Zeros({*leaf.dtype, *leaf.shape});
    return Example(graph, value, evaluator_).type().shape;
  }

  // Steps back over a node that rearranges weights, whose `shape` has the classes along `axis`.
  int AxisBefore(int index, int axis, Shape& shape) {
    const Node& node = old_.nodes[index];
    const Shape after = std::exchange(shape, ShapeOfWeights(node.inputs[0]));
    const auto rank = static_cast<int>(shape.size());
    if (walk_.Is(node, {"round_weights"})) {  // The new weights find their own scales.
      graph_.nodes[index].inputs.resize(1);
      graph_.nodes[index].attrs.Set("grows", true);
    }
    if (walk_.Is(node, {OpKind::kCopyOrCast, "round_weights"})) return axis;
    if (walk_.Is(node, {"transpose"})) {
      const Ints order = walk_.ListOf(node, "permutation").value_or(Ints());
      return order.empty() ? rank - 1 - axis : static_cast<int>((order[axis] + rank) % rank);
    }
    const std::optional<int> before = AxisAfterReshape(after, axis, shape);
    if (!before || shape[*before] != old_classes_) {
      RefuseHead(Describe(node), " mixes the classes of its weights with another axis.");
    }
    if (walk_.Is(node, {"reshape"})) {
      sizes_.Replace(graph_.nodes[index], "shape", 1, axis, old_classes_, classes_);
    }
    return *before;
  }

  // Nothing for one number that all classes share.
  std::optional<Stored> FindBias(int index, int operand) {
    ValueId value = old_.nodes[index].inputs[operand];
    const Leaf* leaf = StoredBehind(value);
    const std::string name = Quoted(graph_.NameOf(leaf == nullptr ? value : leaf->value));
    if (leaf == nullptr) RefuseHead("the bias ", name, " is computed.");
    const Shape& shape = *leaf->shape;
    if (ElementCount(shape) == 1 && (old_classes_ != 1 || shape.empty())) return std::nullopt;
    const auto axis = std::find(shape.rbegin(), shape.rend(), old_classes_);
    if (ElementCount(shape) != old_classes_ || axis == shape.rend() || !IsFloat(*leaf->dtype)) {
      RefuseHead("the bias ", name, " is ", ToString(shape), ", and not one float for each of ",
                 old_classes_, " classes.");
    }
    const Leaf* own = sizes_.Own(graph_.nodes[index], operand);
    if (own == nullptr) RefuseHead("its last layer shares ", name, " with another node.");
    const Stored bias = {own->value, static_cast<int>(shape.rend() - axis - 1)};
    for (; value != leaf->value; value = old_.nodes[walk_.IndexOf(value)].inputs[0]) {
      if (walk_.MadeBy(value, {"reshape"}) == nullptr) continue;
      sizes_.Replace(graph_.nodes[walk_.IndexOf(value)], "shape", 1, {}, old_classes_, classes_);
    }
    return bias;
  }

  // Puts the new number of classes into the sizes of a reshape or a resize that spells out the old.
  void CorrectSizes(Node& node) {
    if (classes_ == old_classes_) return;
    if (walk_.Is(node, {"resize"})) {  // A picture of scores has its classes on axis 1.
      if (node.attrs.Find("axes") == nullptr)
        sizes_.Replace(node, "sizes", 3, 1, old_classes_, classes_);
    }
    if (!walk_.Is(node, {"reshape"})) return;
    const std::optional<Change> change = ChangeOf(node.inputs[0]);
    const std::optional<Shape> shape = ShapeOf(old_, node.outputs[0]);
    if (!change || !shape) {  // Then the classes come after the samples, and late.
      const Ints list = walk_.ListOf(node, "shape").value_or(Ints{kAnySize, old_classes_});
      if (std::ranges::count(IntSpan(list).subspan(list.size() > 1 ? 1 : 0), old_classes_) > 0) {
        sizes_.Replace(node, "shape", 1, {}, old_classes_, classes_);
      }
    } else if (change->axis < std::ssize(change->before)) {
      const std::optional<int> axis = AxisAfterReshape(change->before, change->axis, *shape);
      if (!axis) RefuseHead(Describe(node), " cuts the classes into several axes.");
      sizes_.Replace(node, "shape", 1, axis, (*shape)[*axis],
                     (*shape)[*axis] / old_classes_ * classes_);
    }
  }

  // Of an output that lists its classes, which the nodes after the head may have built in.
  void RequireAScoreForEachClass(ValueId value) const {
    const std::optional<Shape> before = ShapeOf(old_, value);
    const std::optional<Shape> after = ShapeOf(graph_, value);
    if (!before || (after && (after == before || std::ranges::count(*after, classes_) > 0))) return;
    RefuseHead("the nodes that make ", Quoted(graph_.NameOf(value)), " need the old classes.");
  }

  // The old classes are gone from every value that follows the head.
  void StateClasses(const std::vector<bool>& follows) {
    Signature& signature = graph_.EditSignature();
    for (auto& [name, meaning] : signature.ports.outputs) {
      if (graph_.Find(name) == kNoValue || !follows[graph_.Find(name)]) continue;
      if (meaning.classes) RequireAScoreForEachClass(graph_.Find(name));
      meaning.classes.reset();
      meaning.class_numbers.reset();
      meaning.class_count.reset();
    }
    signature.preparation.ForgetLabels();
    const Basis basis = {Authority::kUser, "a new head"};
    std::set<ValueId> outputs(graph_.outputs.begin(), graph_.outputs.end());
    outputs.insert(output_);
    for (const ValueId value : outputs) {
      if (!follows[value]) continue;
      const std::optional<Change> change = ChangeOf(value);
      const bool differs = change && change->axis < std::ssize(change->after);
      if (value == output_ && change && !differs && classes_ != old_classes_) {
        RefuseHead("a later node brings it back to ", ToString(change->after), ".");
      }
      if (!differs && value != output_) continue;
      OutputMeaning& meaning = graph_.EditSignature().ports.outputs[graph_.NameOf(value)];
      meaning.class_count = {differs ? change->after[change->axis] : classes_, basis};
      if (differs) meaning.class_axis = {change->axis, basis};
    }
    DescribeFromNodes(graph_);
  }

  ValueId Restart(const Stored& stored) {
    Leaf& leaf = *graph_.FindLeaf(stored.value);

    leaf.shape->at(stored.axis) = classes_ * stored.entries;
    leaf.initializer.clear();
    leaf.data = Tensor::Zeros({*leaf.dtype, *leaf.shape});
    SetRole(graph_, leaf, Role::kTrains, {Authority::kUser, "a new head"});
    return leaf.value;
  }

  void Draw(Leaf& weights, uint64_t seed) const {
    const uint64_t key = RandomKey(seed, graph_.NameOf(weights.value));
    const int64_t size = weights.data.size();
    const double bound = std::sqrt(static_cast<double>(classes_) / static_cast<double>(size));
    for (int64_t i = 0; i < size; ++i) weights.data.Set(i, (2 * RandomUnit(key, i) - 1) * bound);
  }

  Graph& graph_;
  const Evaluator& evaluator_;
  const Graph old_;  // It has the same nodes, in the same order.
  const Walk walk_;  // Of that.
  StoredSizes sizes_;
  const ValueId output_;
  const int64_t classes_;
  int64_t old_classes_ = 0;
  // By their nodes' places.
  std::set<int> layers_;
  std::set<std::pair<int, int>> biases_;  // With the operand's.
  std::set<int> reshapes_;                // The nodes that may spell out the number of classes.
};

}  // namespace

std::vector<ValueId> ReplaceHead(Graph& graph, ValueId output, int64_t classes, uint64_t seed,
                                 const Evaluator& evaluator) {
  Require(classes > 0, "a head needs at least one class.");
  return HeadReplacer(graph, output, classes, evaluator).Replace(seed);
}

}  // namespace flatgrad::runtime
