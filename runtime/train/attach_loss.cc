#include "flatgrad/runtime/train/attach_loss.h"

#include <cmath>

#include "flatgrad/runtime/request.h"
#include "flatgrad/runtime/train/dataset.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/walk.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kIgnoredToken = -100;  // As in PyTorch.

// Of a sum of probabilities, which 16-bit floats round by this much.
constexpr double kSumTolerance = 4e-3;
constexpr double kLeastProbability = 1e-30;  // Its logarithm and the slope of that fit float32.

// The value that a model's last activation starts from, or else the output itself.
struct Scores {
  enum Activation : uint8_t { kNone, kSoftmax, kLogSoftmax, kSigmoid, kOtherProbabilities };
  ValueId logits;
  Activation activation = kNone;
  std::optional<int64_t> class_axis;
  bool through_last = false;  // The axes after that one hold classes too.
};

Scores FindScores(const Graph& graph, ValueId output) {
  const Walk walk(graph);
  // These keep the elements in their order.
  const ValueId last =
      walk.Skip(output, {"identity", "cast", "reshape", "flatten", "squeeze", "expand_dims"});
  if (const Node* node = walk.MadeBy(last, {"sigmoid"})) return {node->inputs[0], Scores::kSigmoid};
  const Node* logarithm = walk.MadeBy(last, {"log"});
  const Node* node = logarithm == nullptr ? walk.MadeBy(last, {"softmax", "log_softmax"})
                                          : walk.MadeBy(logarithm->inputs[0], {"softmax"});
  if (node == nullptr) return {output};
  return {node->inputs[0],
          walk.MadeBy(last, {"softmax"}) != nullptr ? Scores::kSoftmax : Scores::kLogSoftmax,
          AttrOr(*node, "axis", -1).AsInt(), AttrOr(*node, "through_last", false).AsBool()};
}

Shape WithoutOnes(IntSpan shape) {
  Shape rest;
  for (const int64_t size : shape) {
    if (size != 1) rest.push_back(size);
  }
  return rest;
}

// Whether both hold the same elements for one sample, axes of size 1 aside.
bool SameSamples(IntSpan a, IntSpan b) {
  return WithoutOnes(a.subspan(1)) == WithoutOnes(b.subspan(1));
}

Shape Without(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

Tensor FirstSamples(const Tensor& array, int64_t count) {
  if (array.rank() == 0 || array.shape()[0] == 0) return array;
  std::vector<int64_t> samples(count);
  for (int64_t row = 0; row < count; ++row) samples[row] = row % array.shape()[0];
  return SamplesOf(array)->Take(samples);
}

// One batch for the inputs that `value` needs, of the size that they declare or else of two
// samples. An input with no array and no default gets zeros.
NamedTensors ExampleBatch(const Graph& graph, ValueId value, const NamedTensors& arrays) {
  const std::vector<const Leaf*> inputs = NeededInputs(graph, {value});
  const int64_t fixed = FixedBatchOf(graph, inputs, arrays);
  NamedTensors example;
  for (const Leaf* leaf : inputs) {
    const std::string& name = graph.NameOf(leaf->value);
    if (const auto found = arrays.find(name); found != arrays.end()) {
      example[name] = FirstSamples(found->second, fixed == kAnySize ? 2 : fixed);
    } else if (!leaf->data) {
      Require(leaf->shape.has_value(), "input ", Quoted(name),
              " declares no shape, so the output's is unknown. Give an array for it.");
      Shape shape = *leaf->shape;
      std::ranges::replace(shape, kAnySize, 2);
      example[name] = Tensor::Zeros({leaf->dtype.value_or(kFloat32), shape});
    }
  }
  return example;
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

// Exporters spell probabilities in many ways: scikit-learn's as a quotient or as (1 - p, p), others
// as a softmax that is then transposed or averaged. So an output that does not come straight from a
// layer is tried on the example, for an axis along which it sums to 1.
std::optional<int> ProbabilityAxis(const Graph& graph, ValueId output,
                                   const NamedTensors& example) {
  const Walk walk(graph);
  const ValueId last = walk.Skip(output, {"identity", "cast", "reshape", "flatten", "squeeze"});
  if (walk.IndexOf(last) < 0 || walk.MadeBy(last, {"matmul", "gemm", "conv", "add"}) != nullptr) {
    return std::nullopt;
  }
  BoundRequest trial(RequestValues(graph, {output}), example);
  trial.Run();
  const Tensor values = trial.Results().begin()->second;
  for (int axis = values.rank() - 1; axis > 0; --axis) {
    if (IsDistributionAlong(values, axis)) return axis;
  }
  return std::nullopt;
}

// Whether a loss could take the output, judging by the inputs' declared types.
bool MayBeFloat(const Graph& graph, ValueId output) {
  const absl::StatusOr<DType> dtype =
      Guarded([&] { return TypesOf(graph, {output}, ExampleBatch(graph, output, {}))[0].dtype; });
  return dtype.ok() ? IsFloat(*dtype) : !absl::IsUnimplemented(dtype.status());
}

class Attachment {
 public:
  Attachment(Graph& graph, const LossChoice& choice, const NamedTensors& arrays)
      : graph_(graph), choice_(choice), scores_(FindScores(graph, choice.output)) {
    Require(graph.Find(choice.labels) == kNoValue, "the model already has a value named ",
            Quoted(choice.labels), ". Use its own loss, or name the labels otherwise (--labels).");
    const NamedTensors example = ExampleBatch(graph, choice.output, arrays);
    const std::vector<TensorType> types = TypesOf(graph, {choice.output, scores_.logits}, example);
    output_ = types[0];
    logits_ = types[1];
    Require(IsFloat(output_.dtype) && !output_.shape.empty() && output_.size() > 0, Output(),
            ", but a loss needs floats, with the samples on the first axis.");
    if (choice.kind != kSquaredError && !scores_.class_axis) {
      if (const std::optional<int> axis = ProbabilityAxis(graph, choice.output, example)) {
        scores_ = {choice.output, Scores::kOtherProbabilities, axis};
        logits_ = output_;
      }
    }
    const auto found = arrays.find(choice.labels);
    if (found == arrays.end()) return;
    labels_ = found->second.type();
    Require(!labels_->shape.empty(), "the labels are a scalar, but need an axis of samples.");
  }

  ValueId CrossEntropy() {
    Require(logits_.shape.size() > 1 && logits_.size() > logits_.shape[0], Output(),
            ", which is one score for each sample. For two classes, use ", kBinaryCrossEntropy,
            ".");
    const int axis = ClassAxis();
    if (scores_.through_last) JoinAxesFrom(axis);
    ValueId rows = Rows(scores_.logits, logits_.shape, axis);
    if (scores_.activation == Scores::kOtherProbabilities) {
      rows = graph_.Append("clip", {rows}, "loss/positive", {{"min", kLeastProbability}});
      rows = graph_.Append("log", {rows}, "loss/logits");
    }
    if (labels_ && SameSamples(labels_->shape, logits_.shape)) return SoftCrossEntropy(rows, axis);
    const Shape numbers = Without(logits_.shape, axis);
    if (labels_ && !SameSamples(labels_->shape, numbers)) {
      RefuseLabels(absl::StrCat("class numbers in the shape ", ToString(AnyBatch(numbers)),
                                ", or a probability for each class"));
    }
    Attrs attrs;
    if (ElementCount(numbers) > numbers[0]) attrs.Set("ignore_index", kIgnoredToken);
    const ValueId labels = Reshape(AddLabels(kInt64, numbers), {-1});
    return graph_.Append("softmax_cross_entropy", {rows, labels}, "loss", attrs);
  }

  ValueId BinaryCrossEntropy() {
    if (scores_.activation == Scores::kNone || scores_.activation == Scores::kSigmoid) {
      return ElementLoss("sigmoid_cross_entropy", scores_.logits);
    }
    const bool logarithms = scores_.activation == Scores::kLogSoftmax;
    return ElementLoss(
        "binary_cross_entropy",
        logarithms ? graph_.Append("exp", {choice_.output}, "loss/probabilities") : choice_.output);
  }

  ValueId ElementLoss(absl::string_view op, ValueId predictions) {
    if (labels_ && !SameSamples(labels_->shape, output_.shape)) {
      RefuseLabels(absl::StrCat("the shape ", ToString(AnyBatch(output_.shape))));
    }
    const ValueId labels = AddLabels(LossDType(), output_.shape);
    return graph_.Append(op, {Reshape(predictions, {-1}), Reshape(labels, {-1})}, "loss");
  }

 private:
  std::string Output() const {
    return absl::StrCat("output ", Quoted(graph_.NameOf(choice_.output)), " is ",
                        NameOf(output_.dtype), ToString(AnyBatch(output_.shape)));
  }

  [[noreturn]] void RefuseLabels(absl::string_view wanted) const {
    Refuse(Output(), " and the labels are ", ToString(*labels_), ", but ", choice_.kind,
           " needs labels with ", wanted, ".");
  }

  static Shape AnyBatch(Shape shape) {
    if (!shape.empty()) shape[0] = kAnySize;
    return shape;
  }

  DType LossDType() const { return Promote(output_.dtype, kFloat32); }

  // Sequences have their classes last, and pictures on axis 1, unless the labels fit only the
  // other.
  int ClassAxis() const {
    const int rank = static_cast<int>(logits_.shape.size());
    if (scores_.class_axis) {
      const int axis = static_cast<int>((*scores_.class_axis + rank) % rank);
      Require(axis > 0, "the model's softmax runs across the samples, on axis 0.");
      return axis;
    }
    const int usual = rank > 3 ? 1 : rank - 1;
    const int other = rank > 3 ? rank - 1 : 1;
    const auto fits = [&](int axis) {
      return labels_ && SameSamples(labels_->shape, Without(logits_.shape, axis));
    };
    return logits_.shape[usual] == 1 || (!fits(usual) && fits(other) && logits_.shape[other] > 1)
               ? other
               : usual;
  }

  void JoinAxesFrom(int axis) {
    logits_.shape[axis] = ElementCount(IntSpan(logits_.shape).subspan(axis));
    logits_.shape.resize(axis + 1);
    scores_.logits = Reshape(scores_.logits, AnyBatch(logits_.shape));
  }

  ValueId Reshape(ValueId value, Ints shape) {
    return graph_.Append("reshape", {value}, "loss/flat", {{"shape", std::move(shape)}});
  }

  // One row for each prediction, in float32 at least so that the loss cannot overflow.
  ValueId Rows(ValueId value, const Shape& shape, int axis) {
    if (axis + 1 < std::ssize(shape)) {
      Ints permutation = Without(Iota(std::ssize(shape)), axis);
      permutation.push_back(axis);
      value =
          graph_.Append("transpose", {value}, "loss/classes_last", {{"permutation", permutation}});
    }
    if (shape.size() != 2) value = Reshape(value, {-1, shape[axis]});
    if (!IsHalf(logits_.dtype)) return value;
    return graph_.Append("cast", {value}, "loss/wide", {{"dtype", kFloat32}});
  }

  ValueId SoftCrossEntropy(ValueId rows, int axis) {
    ValueId labels = AddLabels(LossDType(), logits_.shape);
    if (labels_->shape.size() != logits_.shape.size()) {
      labels = Reshape(labels, AnyBatch(logits_.shape));
    }
    const ValueId logarithms = graph_.Append("log_softmax", {rows}, "loss/log", {{"axis", 1}});
    // As a product, but a class of probability 0 adds nothing even if its score is -inf.
    const ValueId terms =
        graph_.Append("chain", {Rows(labels, logits_.shape, axis), logarithms}, "loss/weighted");
    const ValueId sums = graph_.Append("reduce_sum", {terms}, "loss/sums", {{"axes", Ints{1}}});
    return graph_.Append("reduce_mean", {graph_.Append("neg", {sums}, "loss/each")}, "loss");
  }

  ValueId AddLabels(DType dtype, const Shape& assumed) {
    const ValueId input = graph_.Intern(choice_.labels);
    graph_.leaves.push_back(
        {LeafKind::kInput, input, dtype, AnyBatch(labels_ ? labels_->shape : assumed)});
    return input;
  }

  Graph& graph_;
  const LossChoice& choice_;
  Scores scores_;
  TensorType output_;
  TensorType logits_;
  std::optional<TensorType> labels_;
};

}  // namespace

ValueId AttachLoss(Graph& graph, const LossChoice& choice, const NamedTensors& arrays) {
  Require(choice.kind == kCrossEntropy || choice.kind == kBinaryCrossEntropy ||
              choice.kind == kSquaredError,
          "no loss is named ", Quoted(choice.kind), ".");
  Attachment attachment(graph, choice, arrays);
  graph.Intern(choice.labels);  // Before any new node can take the name.
  const ValueId loss = choice.kind == kCrossEntropy ? attachment.CrossEntropy()
                       : choice.kind == kBinaryCrossEntropy
                           ? attachment.BinaryCrossEntropy()
                           : attachment.ElementLoss("mean_squared_error", choice.output);
  graph.losses = {loss};
  return loss;
}

ValueId ChooseOneOutput(const Graph& graph, const std::string& name) {
  const std::vector<ValueId> outputs =
      name.empty() ? ChooseOutputs(graph, {}) : FindValues(graph, {name});
  if (name.empty() && outputs.size() > 1) {  // A classifier may give its label beside its scores.
    const auto may_be_float = [&](ValueId output) { return MayBeFloat(graph, output); };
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
