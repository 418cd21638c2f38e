#include "runtime/transform/heads/attach_loss.h"

#include "absl/strings/str_join.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/heads/example.h"
#include "runtime/transform/heads/loss_nodes.h"
#include "runtime/transform/heads/score_kind.h"
#include "runtime/transform/heads/scores.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kIgnoredToken = -100;  // As in PyTorch.

constexpr double kLeastProbability = 1e-30;  // Its logarithm and the slope of that fit float32.

// Whether both hold the same elements for one sample, axes of size 1 aside.
bool SameSamples(IntSpan a, IntSpan b) {
  return WithoutOnes(a.subspan(1)) == WithoutOnes(b.subspan(1));
}

Shape Without(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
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
        arrays_(arrays),
        meaning_(MeaningOf(graph, choice.output)),
        example_(graph, choice.output, evaluator, arrays),
        output_(choice.output),
        type_(example_.type()) {
    RequireFreeNames();
    Require(IsFloat(type_.dtype) && !type_.shape.empty() && type_.size() > 0, Output(),
            ", but a loss needs floats, with the samples on the first axis.");
    graph.Intern(choice.labels);  // Before any new node can take the name.
    const bool takes_scores = HasClasses(choice.kind) || choice.kind == kDivergence;
    scores_ = takes_scores ? AppendScores(graph, output_, example_) : Scores{output_, type_.shape};
    if (takes_scores)
      SettleKind(graph, output_, choice.kind, example_, evaluator, scores_, meaning_);
    if (const auto found = arrays.find(choice.labels); found != arrays.end()) {
      labels_ = found->second.type();
      Require(!labels_->shape.empty(), "the labels are a scalar, but need an axis of samples.");
    }
    PutSamplesFirst();
  }

  ValueId Attach() {
    const std::string& kind = choice_.kind;
    if (kind == kCrossEntropy || kind == kDivergence) return CrossEntropy();
    if (kind == kNextToken) return NextToken();
    if (kind == kCosineDistance) return Cosine();
    if (kind != kBinaryCrossEntropy) return nodes_.OfElements(Elements(output_));
    if (scores_.activation == Scores::kSigmoid ||
        (scores_.activation == Scores::kNone && !GivesProbabilities())) {
      return nodes_.OfElements(Elements(scores_.logits));
    }
    return nodes_.OfElements(
        Elements(scores_.gives_logarithms ? graph_.Append("exp", {output_}, "loss/probabilities")
                                          : output_),
        /*are_probabilities=*/true);
  }

 private:
  // Whether the model is to predict the very tokens that it reads.
  bool LabelsAreAnInput() const {
    const ValueId labels = graph_.Find(choice_.labels);
    return choice_.kind == kNextToken && labels != kNoValue && graph_.FindLeaf(labels) != nullptr &&
           graph_.Ancestors({choice_.output})[labels];
  }

  void RequireFreeNames() const {
    const auto& inputs = graph_.signature().ports.inputs;
    const auto found = inputs.find(choice_.labels);
    Require(graph_.Find(choice_.labels) == kNoValue || LabelsAreAnInput() ||
                (choice_.may_share_labels && found != inputs.end() && found->second.labels_of),
            "the model already has a value named ", Quoted(choice_.labels),
            ". Use its own loss, or name the labels otherwise (--labels).");
    const std::string& name = choice_.options.name;
    Require(name.empty() || (graph_.Find(name) == kNoValue && name != choice_.labels),
            "another value is named ", Quoted(name), ", so the loss cannot be.");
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
    if (choice_.kind == kDivergence || (labels_ && SameSamples(labels_->shape, shape))) {
      return nodes_.OfDistributions(AgainstRows(rows, axis), shape[axis]);
    }
    const Shape numbers = Without(shape, axis);
    if (labels_ && !SameSamples(labels_->shape, numbers)) {
      RefuseLabels(absl::StrCat("class numbers in the shape ", ToString(AnyBatch(numbers)),
                                ", or a probability for each class"));
    }
    const Shape free = FreeScores(axis);
    std::optional<int64_t> ignored = choice_.options.ignore_index;
    if (!ignored && (ElementCount(numbers) > numbers[0] || free != shape)) ignored = kIgnoredToken;
    const ValueId labels = AddLabels(kInt64, numbers, Without(free, axis));
    const ValueId places = Places(Reshape(labels, {-1}), shape[axis], ignored);
    return nodes_.OfClassNumbers({rows, places, WeightsLike(labels, LabelsRank(numbers))},
                                 shape[axis], ignored);
  }

  ValueId NextToken() {
    const Shape& shape = scores_.shape;
    Require(shape.size() == 3, Output(), ", but ", kNextToken,
            " needs logits in the shape [samples, tokens, vocabulary].");
    const Shape numbers = Without(shape, 2);
    if (labels_ && (labels_->shape.size() != 2 || labels_->shape[1] != numbers[1]))
      RefuseLabels(
          absl::StrCat("a token for each position, in the shape ", ToString(AnyBatch(numbers))));
    ValueIds operands;
    if (LabelsAreAnInput()) {  // Nothing has marked its padding, so the mask must.
      const auto& text = graph_.signature().preparation.text;
      operands = {MoveFirst(graph_.Find(choice_.labels), labels_axis_)};
      if (text && !text->mask.empty()) operands.push_back(graph_.Find(text->mask));
    } else {
      operands = {AddLabels(kInt64, numbers, {kAnySize, kAnySize})};
    }
    const int64_t ignored = choice_.options.ignore_index.value_or(kIgnoredToken);
    const ValueId next =
        graph_.Append("next_tokens", operands, "loss/next_tokens", {{"ignore_index", ignored}});
    ValueId weights = WeightsLike(next, 2);
    if (weights != kNoValue)  // A token's weight moves with its label.
      weights = graph_.Append("pad", {weights}, "loss/weights", {{"pads", Ints{-1, 1}}});
    return nodes_.OfClassNumbers({Rows(scores_.logits, 2), Reshape(next, {-1}), weights}, shape[2],
                                 ignored);
  }

  ValueId Cosine() {
    Require(type_.shape.size() > 1 && ElementCount(type_.shape) > type_.shape[0], Output(),
            ", which is one number for each sample, but ", kCosineDistance, " compares vectors.");
    const int axis = ClassAxis();
    return nodes_.OfDirections(AgainstRows(Rows(output_, axis), axis));
  }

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
  // A label that the user has `ignored` then gets a place that no class has.
  ValueId Places(ValueId labels, int64_t classes, std::optional<int64_t>& ignored) {
    const auto& numbers = meaning_.class_numbers;
    auto& stated = graph_.EditSignature().ports.inputs[choice_.labels].class_numbers;
    stated.reset();
    if (!numbers || std::ssize(numbers->value) != classes) return labels;
    stated = numbers;
    const auto constant = [&](Shape shape, IntSpan values) {
      return graph_.AppendLeaf(LeafKind::kConstant, "loss/classes",
                               Tensor::FromInts({kInt64, std::move(shape)}, values));
    };
    Ints keys = numbers->value;
    if (choice_.options.ignore_index) keys.push_back(*std::exchange(ignored, classes));
    const Shape count = {std::ssize(keys)};
    const ValueId none = constant({}, {-1});
    const ValueId places = graph_.Append(
        "lookup", {labels, constant(count, keys), constant(count, Iota(count[0])), none},
        "loss/places");
    constexpr size_t kMostShown = 20;
    const std::string message =
        absl::StrCat("a label is none of the model's classes, which are ",
                     absl::StrJoin(IntSpan(numbers->value).subspan(0, kMostShown), ", "),
                     numbers->value.size() > kMostShown ? ", ..." : ".");
    return graph_.Append("assert", {graph_.Append("greater", {places, none}, "loss/known"), places},
                         "loss/labels", {{"message", message}});
  }

  // The scores' shape, with kAnySize for each free length.
  Shape FreeScores(int axis) const {
    const Shape& shape = scores_.shape;
    Shape free = shape.size() == 2 ? shape : example_.WithFreeLengths(scores_.logits, shape);
    free[axis] = shape[axis];
    return free;
  }

  // With labels in the shape of the scores.
  LossOperands AgainstRows(ValueId rows, int axis) {
    const Shape& shape = scores_.shape;
    RequireLabelsLike(shape);
    ValueId labels = AddLabels(LossDType(), shape, FreeScores(axis));
    if (LabelsRank(shape) != std::ssize(shape)) {
      labels = graph_.Append("reshape",
                             {labels, graph_.Append("shape_of", {scores_.logits}, "loss/shape")},
                             "loss/flat");
    }
    LossOperands operands = {rows, Rows(labels, axis)};
    if (choice_.options.sample_weights.empty()) return operands;
    const ValueId each = graph_.Append("reduce_max", {labels}, "loss/rows", {{"axes", Ints{axis}}});
    operands.weights = WeightsLike(each, std::ssize(shape) - 1);
    return operands;
  }

  LossOperands Elements(ValueId predictions) {
    const Shape& shape = type_.shape;
    RequireLabelsLike(shape);
    const ValueId labels = AddLabels(LossDType(), shape, example_.WithFreeLengths(output_, shape));
    return {Reshape(predictions, {-1}), Reshape(labels, {-1}),
            WeightsLike(labels, LabelsRank(shape))};
  }

  void RequireLabelsLike(const Shape& shape) const {
    if (labels_ && !SameSamples(labels_->shape, shape))
      RefuseLabels(absl::StrCat("the shape ", ToString(AnyBatch(shape))));
  }

  int64_t LabelsRank(const Shape& usual) const {
    return std::ssize(labels_ ? labels_->shape : usual);
  }

  // A list of the weight of each element of `like`. The samples' weights run along its first axes.
  ValueId WeightsLike(ValueId like, int64_t rank) {
    ValueId weights = DeclareSampleWeights(graph_, choice_.options);
    if (weights == kNoValue) return weights;
    const std::string& name = choice_.options.sample_weights;
    Leaf* input = graph_.FindLeaf(weights);
    if (input != nullptr && !input->shape) {
      const auto given = arrays_.find(name);
      input->shape = Shape(given == arrays_.end() ? 1 : given->second.rank(), kAnySize);
    }
    const int64_t own =
        std::ssize(input != nullptr ? *input->shape : example_.TypesOf({weights})[0].shape);
    Require(own > 0, "the samples' weights, ", Quoted(name), ", are a scalar.");
    weights = MoveFirst(weights, std::max<int>(graph_.signature().ports.BatchAxisOf(name), 0));
    weights = graph_.Append("cast", {weights}, "loss/weights", {{"dtype", LossDType()}});
    if (own != rank) {
      Ints axes = Iota(std::max(own, rank));
      axes.erase(axes.begin(), axes.begin() + std::min(own, rank));
      weights = graph_.Append(own < rank ? "expand_dims" : "squeeze", {weights}, "loss/weights",
                              {{"axes", axes}});
    }
    const ValueId ones = graph_.Append("ones_like", {like}, "loss/ones");
    return Reshape(graph_.Append("multiply", {ones, weights}, "loss/sample_weights"), {-1});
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
    const Leaf leaf = {LeafKind::kInput, input, dtype, WithAxisMoved(declared, 0, labels_axis_)};
    if (const Leaf* shared = graph_.FindLeaf(input)) {
      Require(shared->dtype == leaf.dtype && shared->shape == leaf.shape, "the labels ",
              Quoted(choice_.labels), " are ", DeclaredType(*shared), ", but ", choice_.kind,
              " needs ", DeclaredType(leaf), ". Give it labels of another name.");
      return MoveFirst(input, labels_axis_);
    }
    graph_.leaves.push_back(leaf);
    InputMeaning& meaning = graph_.EditSignature().ports.inputs[choice_.labels];
    meaning.labels_of = {graph_.NameOf(choice_.output), {Authority::kUser, choice_.kind}};
    meaning.batch_axis = {labels_axis_, {Authority::kFile, "as in the output"}};
    return MoveFirst(input, labels_axis_);
  }

  Graph& graph_;
  const LossChoice& choice_;
  const NamedTensors& arrays_;
  OutputMeaning meaning_;
  const Example example_;
  ValueId output_;
  TensorType type_;  // Of the output.
  LossNodes nodes_{graph_, choice_.kind, choice_.options, LossDType()};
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

ValueId DeclareSampleWeights(Graph& graph, const LossOptions& options) {
  const std::string& name = options.sample_weights;
  if (name.empty() || graph.Find(name) != kNoValue)
    return name.empty() ? kNoValue : graph.Find(name);
  return graph.leaves.emplace_back(Leaf{LeafKind::kInput, graph.Intern(name)}).value;
}

ValueId AttachLoss(Graph& graph, const LossChoice& choice, const NamedTensors& arrays,
                   const Evaluator& evaluator) {
  choice.options.Check(choice.kind);
  Require(choice.options.sample_weights != choice.labels, Quoted(choice.labels),
          " cannot name both the labels and the samples' weights.");
  const ValueId loss = Attachment(graph, choice, arrays, evaluator).Attach();
  std::erase_if(graph.losses, [&](ValueId earlier) {
    return !choice.adds || !StaysBeside(graph, earlier, choice.output);
  });
  graph.losses.push_back(loss);
  DescribeFromNodes(graph);
  return loss;
}

std::string UsualLoss(const Graph& graph, const std::string& labels) {
  const TextInput* text = graph.signature().preparation.text.get();
  const bool learns_text = text != nullptr && !text->next_token.empty() &&
                           (labels == text->tokens || graph.Find(labels) == kNoValue);
  return learns_text ? kNextToken : "";
}

ValueId ChooseOneOutput(const Graph& graph, const std::string& name, const Evaluator& evaluator) {
  const TextInput* text = graph.signature().preparation.text.get();
  if (name.empty() && text != nullptr && !text->next_token.empty())
    return graph.Find(text->next_token);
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
