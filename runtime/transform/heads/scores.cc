#include "runtime/transform/heads/scores.h"

#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

class ScoreFinder {
 public:
  ScoreFinder(Graph& graph, ValueId output) : graph_(graph), walk_(graph), last_(output) {
    int logarithms = 0;
    while (const Node* node = walk_.MadeBy(
               last_, {OpKind::kRearrangement, "fake_quantize", "log", "exp", "normalize_rows"})) {
      if (walk_.Is(*node, {"normalize_rows"})) {
        if (AttrOr(*node, "norm", "").AsString() != "L1") break;
        is_normalized_ = true;
      } else if (walk_.Is(*node, {"log", "exp"})) {
        logarithms += node->op == "log" ? 1 : -1;
      } else if (!walk_.Is(*node, {OpKind::kCopyOrCast, "fake_quantize"})) {
        moves_.push_back(*node);
      }
      last_ = node->inputs[0];
    }
    std::ranges::reverse(moves_);
    logarithms_ = logarithms + (walk_.MadeBy(last_, {"log_softmax"}) != nullptr ? 1 : 0);
  }

  std::optional<Scores> Append(const Example& example) {
    if (walk_.IndexOf(last_) < 0 || (logarithms_ != 0 && logarithms_ != 1)) return std::nullopt;
    std::optional<Scores> scores = FromActivation(graph_.nodes[walk_.IndexOf(last_)]);
    if (!scores) return std::nullopt;
    scores->gives_logarithms = logarithms_ == 1;
    std::vector<ValueId> values = {scores->logits};
    for (const Node& move : moves_) values.push_back(move.outputs[0]);
    const std::vector<TensorType> types = example.TypesOf(values);
    scores->shape = types[0].shape;
    if (scores->class_axis && *scores->class_axis < 0)
      *scores->class_axis += std::ssize(scores->shape);
    if (through_last_ && !JoinClasses(*scores)) return scores;
    for (size_t index = 0; index < moves_.size(); ++index) {
      if (!Move(moves_[index], types[index + 1].shape, *scores)) break;
    }
    return scores;
  }

 private:
  ValueId Apply(const char* op, ValueIds operands, Attrs attrs = {}) {
    return graph_.Append(op, std::move(operands), "loss/logits", std::move(attrs));
  }

  // The logits of `node`, which is a copy since the graph grows.
  std::optional<Scores> FromActivation(const Node node) {
    if (walk_.Is(node, {"softmax", "log_softmax"})) {
      through_last_ = AttrOr(node, "through_last", false).AsBool();
      return Softmax(node.inputs[0], static_cast<int>(AttrOr(node, "axis", -1).AsInt()));
    }
    if (walk_.Is(node, {"sigmoid"})) {
      if (is_normalized_) return Softmax(LogSigmoid(node.inputs[0]), -1);
      return Scores{.logits = node.inputs[0], .activation = Scores::kSigmoid};
    }
    if (walk_.Is(node, {"linear_classifier"}) && node.outputs[0] != last_)
      return FromClassifier(node);
    if (!walk_.Is(node, {"concat"}) || node.inputs.size() != 2) return std::nullopt;
    // Two classes as (1 - p, p).
    const Node* sigmoid = walk_.MadeBy(walk_.Skip(node.inputs[1], {"identity"}), {"sigmoid"});
    const Node* rest = walk_.MadeBy(node.inputs[0], {"subtract"});
    const Leaf* one = rest == nullptr ? nullptr : graph_.FindLeaf(rest->inputs[0]);
    if (sigmoid == nullptr || one == nullptr || OperandOf(*rest, 1) != node.inputs[1] ||
        !one->data || one->data.ToDoubles() != std::vector<double>{1}) {
      return std::nullopt;
    }
    const ValueId logit = sigmoid->inputs[0];
    return Softmax(Apply("concat", {Apply("zeros_like", {logit}), logit}, node.attrs),
                   static_cast<int>(AttrOr(node, "axis", 0).AsInt()));
  }

  std::optional<Scores> FromClassifier(Node node) {
    const std::string transform = AttrOr(node, "post_transform", "NONE").AsString();
    if (transform != "SOFTMAX" && transform != "LOGISTIC") return std::nullopt;
    const ValueId raw = graph_.AddUnique("loss/scores");
    node.attrs.Set("post_transform", "NONE");
    node.outputs = {graph_.AddUnique("loss/label"), raw};
    graph_.nodes.push_back(node);
    if (transform == "SOFTMAX") return Softmax(raw, 1);
    if (node.attrs.at("labels").AsInts().size() > 2) return Softmax(LogSigmoid(raw), 1);
    // The scores are -s and s, and must stay opposite for their sigmoids to sum to 1.
    const ValueId half =
        graph_.AppendLeaf(LeafKind::kConstant, "loss/half", Tensor::Scalar(kFloat32, 0.5));
    return Softmax(Apply("multiply", {raw, half}), 1);
  }

  ValueId LogSigmoid(ValueId x) { return Apply("neg", {Apply("softplus", {Apply("neg", {x})})}); }

  static Scores Softmax(ValueId logits, int axis) {
    return {.logits = logits, .activation = Scores::kSoftmax, .class_axis = axis};
  }

  // For a softmax over its axis and all later ones. Returns whether the layout is still its own.
  bool JoinClasses(Scores& scores) {
    const int axis = scores.class_axis.value_or(0);
    const int64_t classes = ElementCount(IntSpan(scores.shape).subspan(axis));
    if (classes == scores.shape[axis]) return true;
    Ints sizes(axis, 0);
    sizes.push_back(-1);
    scores.logits = Apply("reshape", {scores.logits}, {{"shape", sizes}, {"zero_copies", true}});
    scores.shape.resize(axis);
    scores.shape.push_back(classes);
    return false;
  }

  // Does to the logits what `move` does to the activation's result, unless that would split their
  // classes or join them with another axis.
  bool Move(Node move, const Shape& shape, Scores& scores) {
    if (scores.class_axis) {
      const std::optional<int> axis =
          walk_.Is(move, {"transpose"})
              ? AxisAfterTranspose(move, *scores.class_axis, std::ssize(shape))
              : AxisAfterReshape(scores.shape, *scores.class_axis, shape);
      if (!axis || shape[*axis] != scores.shape[*scores.class_axis]) return false;
      scores.class_axis = axis;
    }
    move.inputs[0] = scores.logits;
    scores.logits = graph_.Append(move.op, move.inputs, "loss/logits", move.attrs);
    scores.shape = shape;
    return true;
  }

  std::optional<int> AxisAfterTranspose(const Node& node, int axis, int64_t rank) const {
    const std::optional<Ints> order = walk_.ListOf(node, "permutation");
    if (!order) return std::nullopt;
    if (order->empty()) return rank - 1 - axis;
    return std::ranges::find_if(*order,
                                [&](int64_t from) { return (from + rank) % rank == axis; }) -
           order->begin();
  }

  Graph& graph_;
  const Walk walk_;
  ValueId last_;             // The output, before any of the following.
  std::vector<Node> moves_;  // The nodes that only rearrange it, in their order.
  int logarithms_ = 0;
  bool is_normalized_ = false;  // Its rows are divided by their sums.
  bool through_last_ = false;
};

}  // namespace

Scores AppendScores(Graph& graph, ValueId output, const Example& example) {
  return ScoreFinder(graph, output).Append(example).value_or(Scores{output, example.type().shape});
}

}  // namespace flatgrad::runtime
