#include "runtime/transform/heads/attach_loss.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/heads/example.h"
#include "runtime/transform/heads/scores.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kIgnoredToken = -100;  // As in PyTorch.

// Of a sum of probabilities, which 16-bit floats round by this much.
constexpr double kSumTolerance = 4e-3;
constexpr double kLeastProbability = 1e-30;  // Its logarithm and the slope of that fit float32.

// Whether both hold the same elements for one sample, axes of size 1 aside.
bool SameSamples(IntSpan a, IntSpan b) {
  return WithoutOnes(a.subspan(1)) == WithoutOnes(b.subspan(1));
}

Shape Without(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

bool IsDistributionAlong(const Tensor& values, int axis) {
  const int64_t classes = values.shape()[axis];
  const int64_t inner = ElementCount(IntSpan(values.shape()).subspan(axis + 1));
  std::vector<double> sums(values.size() / classes);
  for (int64_t i = 0; i < values.size(); ++i) {
    if (values.DoubleAt(i) < 0) return false;
    sums[i / (classes * inner) * inner + i % inner] += values.DoubleAt(i);
  }
  return classes > 1 &&
         std::ranges::all_of(sums, [](double sum) { return std::abs(sum - 1) < kSumTolerance; });
}

// For an output whose nodes do not tell, such as a quotient or a mean of several softmaxes: an axis
// along which it sums to 1 on the example.
std::optional<int> ProbabilityAxis(Graph graph, ValueId output, const Example& example,
                                   const Evaluator& evaluator) {
  Recognise(graph, {output});
  const Tensor values = evaluator.Prepare(std::move(graph), {output})(example.arrays())[0];
  for (int axis = values.rank() - 1; axis > 0; --axis) {
    if (IsDistributionAlong(values, axis)) return axis;
  }
  return std::nullopt;
}

// Whether a loss could take the output, judging by the inputs' declared types.
bool MayBeFloat(const Graph& graph, ValueId output, const Evaluator& evaluator) {
  const absl::StatusOr<DType> dtype =
      Guarded([&] { return Example(graph, output, evaluator).type().dtype; });
  return dtype.ok() ? IsFloat(*dtype) : !absl::IsUnimplemented(dtype.status());
}

Shape AnyBatch(Shape shape) {
  if (!shape.empty()) shape[0] = kAnySize;
  return shape;
}

// Once it is made, the output, the scores and the labels all have their samples first.
class Attachment {
 public:
  Attachment(Graph& graph, const LossChoice& choice, const NamedTensors& arrays,
             const Evaluator& evaluator)
      : graph_(graph),
        choice_(choice),
        meaning_(MeaningOf(graph, choice.output)),
        example_(graph, choice.output, evaluator, arrays),
        output_(choice.output),
        type_(example_.type()) {
    Require(graph.Find(choice.labels) == kNoValue, "the model already has a value named ",
            Quoted(choice.labels), ". Use its own loss, or name the labels otherwise (--labels).");
    Require(IsFloat(type_.dtype) && !type_.shape.empty() && type_.size() > 0, Output(),
            ", but a loss needs floats, with the samples on the first axis.");
    graph.Intern(choice.labels);  // Before any new node can take the name.
    scores_ = choice.kind == kSquaredError ? Scores{output_, type_.shape}
                                           : AppendScores(graph, output_, example_);
    if (choice.kind != kSquaredError) SettleKind(evaluator);
    if (const auto found = arrays.find(choice.labels); found != arrays.end()) {
      labels_ = found->second.type();
      Require(!labels_->shape.empty(), "the labels are a scalar, but need an axis of samples.");
    }
    PutSamplesFirst();
  }

  ValueId CrossEntropy() {
    const Shape& shape = scores_.shape;
    Require(shape.size() > 1 && ElementCount(shape) > shape[0], Output(),
            ", which is one score for each sample. For two classes, use ", kBinaryCrossEntropy,
            ".");
    const int axis = ClassAxis();
    ValueId rows = Rows(scores_.logits, axis);
    if (scores_.activation == Scores::kNone && GivesProbabilities()) {
      rows = graph_.Append("clip", {rows}, "loss/positive", {{"min", kLeastProbability}});
      rows = graph_.Append("log", {rows}, "loss/logits");
    }
    Shape free = shape.size() == 2 ? shape : example_.WithFreeLengths(scores_.logits, shape);
    free[axis] = shape[axis];
    if (labels_ && SameSamples(labels_->shape, shape)) {
      return SoftCrossEntropy(rows, AddLabels(LossDType(), shape, free), axis);
    }
    const Shape numbers = Without(shape, axis);
    if (labels_ && !SameSamples(labels_->shape, numbers)) {
      RefuseLabels(absl::StrCat("class numbers in the shape ", ToString(AnyBatch(numbers)),
                                ", or a probability for each class"));
    }
    Attrs attrs;
    if (ElementCount(numbers) > numbers[0] || free != shape)
      attrs.Set("ignore_index", kIgnoredToken);
    const ValueId labels = Reshape(AddLabels(kInt64, numbers, Without(free, axis)), {-1});
    return graph_.Append("softmax_cross_entropy", {rows, Places(labels, shape[axis])}, "loss",
                         attrs);
  }

  ValueId BinaryCrossEntropy() {
    if (scores_.activation == Scores::kSigmoid ||
        (scores_.activation == Scores::kNone && !GivesProbabilities())) {
      return ElementLoss("sigmoid_cross_entropy", scores_.logits);
    }
    return ElementLoss(
        "binary_cross_entropy",
        scores_.gives_logarithms ? graph_.Append("exp", {output_}, "loss/probabilities") : output_);
  }

  ValueId SquaredError() { return ElementLoss("mean_squared_error", output_); }

 private:
  std::string Output() const {
    return absl::StrCat("output ", Quoted(graph_.NameOf(choice_.output)), " is ",
                        NameOf(type_.dtype), ToString(AnyBatch(type_.shape)));
  }

  [[noreturn]] void RefuseLabels(absl::string_view wanted) const {
    Refuse(Output(), " and the labels are ", ToString(*labels_), ", but ", choice_.kind,
           " needs labels with ", wanted, ".");
  }

  DType LossDType() const { return Promote(type_.dtype, kFloat32); }

  bool GivesProbabilities() const {
    return meaning_.kind && meaning_.kind->value == OutputKind::kProbabilities;
  }

  // For a cross-entropy, an output is either probabilities or logits. The signature learns which.
  void SettleKind(const Evaluator& evaluator) {
    const Basis asked = {Authority::kUser, "it was given a " + choice_.kind};
    std::optional<Stated<OutputKind>>& kind = meaning_.kind;
    const bool was_told = kind && kind->value != OutputKind::kValue;
    if (scores_.activation != Scores::kNone) {
      if (was_told) return;
      kind = {scores_.gives_logarithms ? OutputKind::kLogits : OutputKind::kProbabilities,
              {Authority::kFile, "its last activation"}};
    } else if (!kind || (GivesProbabilities() && !meaning_.class_axis)) {
      scores_.class_axis = ProbabilityAxis(graph_, output_, example_, evaluator);
      if (was_told) return;
      kind = scores_.class_axis ? Stated<OutputKind>{OutputKind::kProbabilities,
                                                     {Authority::kGuess, "it sums to 1"}}
                                : Stated<OutputKind>{OutputKind::kLogits, asked};
    } else if (!was_told) {
      kind = {OutputKind::kLogits, asked};
    } else {
      return;
    }
    OutputMeaning& stored = graph_.EditSignature().ports.outputs[graph_.NameOf(output_)];
    stored.kind = kind;
    if (scores_.activation == Scores::kNone && scores_.class_axis) {
      stored.class_axis = {*scores_.class_axis, kind->basis};
    }
  }

  // The labels have their samples where the output has, unless only axes of size 1 come first.
  void PutSamplesFirst() {
    const int axis = example_.BatchAxisOf(output_, type_.shape);
    const int rank = static_cast<int>(type_.shape.size());
    if (meaning_.class_axis) stated_axis_ = (meaning_.class_axis->value % rank + rank) % rank;
    if (axis == 0) return;
    const bool has_lead = ElementCount(IntSpan(type_.shape).first(axis)) > 1;
    if (!labels_ || (std::ssize(labels_->shape) > axis && (has_lead || labels_->shape[0] == 1))) {
      labels_axis_ = axis;
      if (labels_) labels_->shape = WithAxisMoved(labels_->shape, axis, 0);
    }
    const int scores_axis =
        scores_.shape == type_.shape ? axis : example_.BatchAxisOf(scores_.logits, scores_.shape);
    output_ = MoveFirst(output_, axis);
    type_.shape = WithAxisMoved(type_.shape, axis, 0);
    scores_.logits = MoveFirst(scores_.logits, scores_axis);
    scores_.shape = WithAxisMoved(scores_.shape, scores_axis, 0);
    for (std::optional<int>* moved : {&scores_.class_axis, &stated_axis_}) {
      if (*moved && **moved <= scores_axis) *moved = **moved == scores_axis ? 0 : **moved + 1;
    }
  }

  ValueId MoveFirst(ValueId value, int axis) {
    if (axis == 0) return value;
    return graph_.Append("move_axis", {value}, "loss/samples_first", {{"from", axis}, {"to", 0}});
  }

  // Where the model does not tell, sequences have their classes last and pictures on axis 1. Labels
  // that fit only the other way beat any guess.
  int ClassAxis() const {
    const Shape& shape = scores_.shape;
    const int rank = static_cast<int>(shape.size());
    if (scores_.class_axis) {
      Require(*scores_.class_axis > 0, "the model's softmax runs across the samples, on axis 0.");
      return *scores_.class_axis;
    }
    const bool is_stated = stated_axis_ > 0 && stated_axis_ < rank;
    const int usual = is_stated ? *stated_axis_ : rank > 3 ? 1 : rank - 1;
    const int other = usual == 1 ? rank - 1 : 1;
    const auto fits = [&](int axis) {
      return labels_ && SameSamples(labels_->shape, Without(shape, axis));
    };
    return shape[usual] == 1 || (!fits(usual) && fits(other) && shape[other] > 1) ? other : usual;
  }

  ValueId Reshape(ValueId value, Ints shape) {
    return graph_.Append("reshape", {value}, "loss/flat", {{"shape", std::move(shape)}});
  }

  // One row for each prediction, in float32 at least so that the loss cannot overflow.
  ValueId Rows(ValueId value, int axis) {
    const int64_t last = std::ssize(scores_.shape) - 1;
    if (axis < last) {
      value =
          graph_.Append("move_axis", {value}, "loss/classes_last", {{"from", axis}, {"to", last}});
    }
    if (last != 1) value = graph_.Append("flatten", {value}, "loss/flat", {{"axis", last}});
    if (!IsHalf(type_.dtype)) return value;
    return graph_.Append("cast", {value}, "loss/wide", {{"dtype", kFloat32}});
  }

  // The labels' places among the scores, where the model has numbers of its own for its classes.
  ValueId Places(ValueId labels, int64_t classes) {
    const auto& numbers = meaning_.class_numbers;
    auto& stated = graph_.EditSignature().ports.inputs[choice_.labels].class_numbers;
    stated.reset();
    if (!numbers || std::ssize(numbers->value) != classes) return labels;
    stated = numbers;
    const auto constant = [&](Shape shape, IntSpan values) {
      return graph_.AppendLeaf(LeafKind::kConstant, "loss/classes",
                               Tensor::FromInts({kInt64, std::move(shape)}, values));
    };
    const ValueId none = constant({}, {-1});
    const ValueId places = graph_.Append(
        "lookup",
        {labels, constant({classes}, numbers->value), constant({classes}, Iota(classes)), none},
        "loss/places");
    constexpr size_t kMostShown = 20;
    const std::string message =
        absl::StrCat("a label is none of the model's classes, which are ",
                     absl::StrJoin(IntSpan(numbers->value).subspan(0, kMostShown), ", "),
                     numbers->value.size() > kMostShown ? ", ..." : ".");
    return graph_.Append("assert", {graph_.Append("greater", {places, none}, "loss/known"), places},
                         "loss/labels", {{"message", message}});
  }

  ValueId SoftCrossEntropy(ValueId rows, ValueId labels, int axis) {
    if (labels_->shape.size() != scores_.shape.size()) {
      labels = graph_.Append("reshape",
                             {labels, graph_.Append("shape_of", {scores_.logits}, "loss/shape")},
                             "loss/flat");
    }
    const ValueId logarithms = graph_.Append("log_softmax", {rows}, "loss/log", {{"axis", 1}});
    // As a product, but a class of probability 0 adds nothing even if its score is -inf.
    const ValueId terms = graph_.Append("chain", {Rows(labels, axis), logarithms}, "loss/weighted");
    const ValueId sums = graph_.Append("reduce_sum", {terms}, "loss/sums", {{"axes", Ints{1}}});
    return graph_.Append("reduce_mean", {graph_.Append("neg", {sums}, "loss/each")}, "loss");
  }

  ValueId ElementLoss(absl::string_view op, ValueId predictions) {
    const Shape& shape = type_.shape;
    if (labels_ && !SameSamples(labels_->shape, shape)) {
      RefuseLabels(absl::StrCat("the shape ", ToString(AnyBatch(shape))));
    }
    const ValueId labels = AddLabels(LossDType(), shape, example_.WithFreeLengths(output_, shape));
    return graph_.Append(op, {Reshape(predictions, {-1}), Reshape(labels, {-1})}, "loss");
  }

  // Labels that hold `shape` on the example, and are free where `free` is. Gives them samples
  // first.
  ValueId AddLabels(DType dtype, const Shape& shape, const Shape& free) {
    Shape declared = labels_ ? labels_->shape : shape;
    const bool has_same_rank = declared.size() == shape.size();
    for (size_t own = 1, at = 1; own < declared.size() && at < shape.size();) {
      if (declared[own] == shape[at] && (has_same_rank || shape[at] != 1)) {
        declared[own++] = free[at++];
      } else {
        ++(shape[at] == 1 ? at : own);
      }
    }
    declared[0] = kAnySize;
    if (labels_axis_ >= std::ssize(declared)) labels_axis_ = 0;
    const ValueId input = graph_.Intern(choice_.labels);
    graph_.leaves.push_back(
        {LeafKind::kInput, input, dtype, WithAxisMoved(declared, 0, labels_axis_)});
    InputMeaning& meaning = graph_.EditSignature().ports.inputs[choice_.labels];
    meaning.labels_of = {graph_.NameOf(choice_.output), {Authority::kUser, choice_.kind}};
    meaning.batch_axis = {labels_axis_, {Authority::kFile, "as in the output"}};
    return MoveFirst(input, labels_axis_);
  }

  Graph& graph_;
  const LossChoice& choice_;
  OutputMeaning meaning_;
  const Example example_;
  ValueId output_;
  TensorType type_;  // Of the output.
  Scores scores_;
  std::optional<int> stated_axis_;  // The signature's class axis.
  std::optional<TensorType> labels_;
  int labels_axis_ = 0;  // Of the samples, in the labels as they are given.
};

// Whether the loss was attached, or is for other outputs than this one.
bool StaysBeside(const Graph& graph, ValueId loss, ValueId output) {
  const std::vector<bool> needed = graph.Ancestors({loss});
  for (const auto& [name, input] : graph.signature().ports.inputs) {
    if (input.labels_of && graph.Find(name) != kNoValue && needed[graph.Find(name)]) return true;
  }
  return !needed[Walk(graph).Skip(output, {"identity", "softmax", "log_softmax", "sigmoid"})];
}

}  // namespace

ValueId AttachLoss(Graph& graph, const LossChoice& choice, const NamedTensors& arrays,
                   const Evaluator& evaluator) {
  Require(choice.kind == kCrossEntropy || choice.kind == kBinaryCrossEntropy ||
              choice.kind == kSquaredError,
          "no loss is named ", Quoted(choice.kind), ".");
  Attachment attachment(graph, choice, arrays, evaluator);
  const ValueId loss = choice.kind == kCrossEntropy         ? attachment.CrossEntropy()
                       : choice.kind == kBinaryCrossEntropy ? attachment.BinaryCrossEntropy()
                                                            : attachment.SquaredError();
  std::erase_if(graph.losses, [&](ValueId earlier) {
    return !choice.adds || !StaysBeside(graph, earlier, choice.output);
  });
  graph.losses.push_back(loss);
  DescribeFromNodes(graph);
  return loss;
}

ValueId ChooseOneOutput(const Graph& graph, const std::string& name, const Evaluator& evaluator) {
  const std::vector<ValueId> outputs =
      name.empty() ? ChooseOutputs(graph, {}) : FindValues(graph, {name});
  if (name.empty() && outputs.size() > 1) {  // A classifier may give its label beside its scores.
    const auto may_be_float = [&](ValueId output) {
      const auto kind = MeaningOf(graph, output).kind;
      return (!kind || kind->value != OutputKind::kLabel) && MayBeFloat(graph, output, evaluator);
    };
    const auto first = std::ranges::find_if(outputs, may_be_float);
    if (first != outputs.end() && std::none_of(first + 1, outputs.end(), may_be_float))
      return *first;
  }
  Require(outputs.size() == 1, "there are ", outputs.size(),
          " outputs to choose from: ", QuotedList(NamesOf(graph, outputs)),
          ". Name one with --to.");
  return outputs[0];
}

}  // namespace flatgrad::runtime
