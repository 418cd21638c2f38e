// Reads a value's kind, and where its classes lie, from the last activation and the last layer.
#include "runtime/transform/signature/notes.h"

namespace flatgrad {
namespace {

class OutputReader {
 public:
  OutputReader(const Walk& walk, OutputMeaning& meaning) : walk_(walk), meaning_(meaning) {}

  void Read(ValueId value) {
    for (int step = 0; step < Walk::kMostSteps && value != kNoValue; ++step) {
      const int index = walk_.IndexOf(value);
      if (index < 0) return;
      value = Pass(walk_.graph().nodes[index], value);
    }
  }

 private:
  void NoteKind(OutputKind kind, const char* evidence, Authority by = Authority::kFile) {
    if (shows_kind_) Note(meaning_.kind, kind, {by, evidence});
  }

  // `axis` is one of the value that the walk has reached.
  void NoteAxis(int64_t axis, const Basis& basis) {
    if (!shows_axes_) return;
    for (auto each = permutations_.rbegin(); each != permutations_.rend(); ++each) {
      const int64_t rank = std::ssize(*each);
      axis = std::ranges::find(*each, axis < 0 ? axis + rank : axis) - each->begin();
      if (axis == rank) return;
    }
    if (axis >= -kMaxRank && axis < kMaxRank) Note(meaning_.class_axis, axis, basis);
  }

  // Notes what the node shows of its output `value`. Returns the operand to go on with, if any.
  ValueId Pass(const Node& node, ValueId value) {
    if (walk_.Is(node, {"linear_classifier"})) {
      ReadClassifier(node, value);
      return kNoValue;
    }
    if (node.outputs[0] != value) return kNoValue;
    if (walk_.Is(node, {OpKind::kCopyOrCast, OpKind::kDropout, OpKind::kResize, OpKind::kPool,
                        "fake_quantize"})) {
      return node.inputs[0];
    }
    if (walk_.Is(node, {OpKind::kReshape})) {
      shows_axes_ = false;
      return node.inputs[0];
    }
    if (walk_.Is(node, {OpKind::kTranspose})) {
      permutations_.push_back(walk_.ListOf(node, "permutation").value_or(Ints()));
      return node.inputs[0];
    }
    const bool picks = walk_.Is(node, {"gather", "select_features"});
    if (picks && walk_.MadeBy(OperandOf(node, 1), {"argmax"}) != nullptr) {
      return walk_.StoredBehind(node.inputs[0]) != nullptr ? node.inputs[1] : kNoValue;
    }
    if (picks || walk_.Is(node, {"slice", "reduce_mean", "reduce_max"})) {
      shows_axes_ = shows_count_ = false;
      return node.inputs[0];
    }
    if (walk_.Is(node, {"argmax"})) NoteKind(OutputKind::kLabel, "it ends in an argmax");
    if (walk_.Is(node, {OpKind::kLayer, "linear_regressor"})) {
      ReadLayer(node);
    }
    if (walk_.Is(node, {"add"})) {  // A bias.
      if (walk_.StoredBehind(OperandOf(node, 1)) != nullptr) return node.inputs[0];
      if (walk_.StoredBehind(node.inputs[0]) != nullptr) return OperandOf(node, 1);
    }
    if (!ReadActivation(node)) return kNoValue;
    shows_kind_ = false;
    return node.inputs[0];
  }

  // False if the node is none.
  bool ReadActivation(const Node& node) {
    if (walk_.Is(node, {"softmax", "log_softmax"})) {
      NoteKind(node.op == "softmax" ? OutputKind::kProbabilities : OutputKind::kLogits,
               "it ends in a softmax");
      NoteAxis(TypedAttr(node, "axis", -1).AsInt(), {Authority::kFile, "its softmax"});
    } else if (walk_.Is(node, {"sigmoid"})) {
      NoteKind(OutputKind::kProbabilities, "it ends in a sigmoid");
    } else if (walk_.Is(node, {"normalize_rows"}) &&
               TypedAttr(node, "norm", "").AsString() == "L1") {
      NoteKind(OutputKind::kProbabilities, "its rows are scaled to sum to 1");
    } else if (walk_.Is(node, {"log"}) && walk_.MadeBy(node.inputs[0], {"softmax"}) != nullptr) {
      NoteKind(OutputKind::kLogits, "it ends in the logarithm of a softmax");
    } else {
      return walk_.Is(node, {"relu", "tanh"});
    }
    return true;
  }

  void ReadClassifier(const Node& node, ValueId value) {
    constexpr char kEvidence[] = "a linear classifier";
    if (node.outputs[0] == value) return NoteKind(OutputKind::kLabel, kEvidence);
    const bool is_raw = TypedAttr(node, "post_transform", "NONE").AsString() == "NONE";
    NoteKind(is_raw ? OutputKind::kLogits : OutputKind::kProbabilities, kEvidence);
    NoteAxis(1, {Authority::kFile, kEvidence});
  }

  void ReadLayer(const Node& layer) {
    const bool is_regressor = layer.op == "linear_regressor";
    if (meaning_.classes && !is_regressor) {
      NoteKind(OutputKind::kLogits, "a layer gives a score for each class");
    }
    NoteKind(OutputKind::kValue, "it comes straight from a layer",
             is_regressor ? Authority::kFile : Authority::kGuess);
    // A language model's last layer is often its table of words, transposed.
    const Node* turn = walk_.MadeBy(OperandOf(layer, 1), {OpKind::kTranspose});
    const Leaf* weights = walk_.LeafOf(turn != nullptr ? turn->inputs[0] : OperandOf(layer, 1));
    if (is_regressor || weights == nullptr || weights->kind == LeafKind::kInput) return;
    const Basis basis = {Authority::kGuess, "the outputs of its last layer"};
    const bool is_conv = walk_.Is(layer, {"conv", "conv_transpose"});
    NoteAxis(is_conv ? 1 : -1, basis);
    const Shape shape = weights->shape.value_or(Shape());
    if (!shows_count_ || shape.size() < 2 || (!is_conv && shape.size() > 2)) return;
    const bool on_rows = layer.op == "conv" || TypedAttr(layer, "transpose_b", false).AsBool();
    const bool is_turned = turn != nullptr && walk_.ListOf(*turn, "permutation") != Ints{0, 1};
    if (turn != nullptr && is_conv) return;
    Note(meaning_.class_count, shape[on_rows != is_turned ? 0 : 1], basis);
  }

  const Walk& walk_;
  OutputMeaning& meaning_;
  bool shows_kind_ = true;          // No activation has been passed.
  bool shows_axes_ = true;          // Nor a reshape, which only a run's shapes can see through.
  bool shows_count_ = true;         // Nor a node that may drop classes.
  std::vector<Ints> permutations_;  // Of the transposes that have been passed.
};

}  // namespace

void NoteOutput(const Walk& walk, ValueId value, OutputMeaning& meaning) {
  OutputReader(walk, meaning).Read(value);
}

}  // namespace flatgrad
