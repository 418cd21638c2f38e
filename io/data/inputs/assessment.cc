#include "io/data/inputs/assessment.h"

#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "base/refusal.h"
#include "io/data/task/classes.h"
#include "runtime/train/data/batch_reader.h"
#include "runtime/train/data/inference.h"
#include "runtime/transform/batches/pooled_loss.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/heads/predictions.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// A batch's inputs and results take about this much, as in RunAll.
constexpr int64_t kBatchBytes = int64_t{2} << 20;
constexpr int64_t kMaxBatch = 1024;
// Wider labels, such as pictures, get one line of errors for all their elements.
constexpr int64_t kMostTargets = 100;

// Sums over one column's labels. They are taken about the first, so that an offset costs no digits.
struct ErrorSums {
  double origin = NAN;
  double count = 0;
  double labels = 0;
  double squared_labels = 0;
  double errors = 0;
  double squared_errors = 0;
  double largest = 0;

  void Add(double prediction, double label, double times) {
    if (std::isnan(origin)) origin = label;
    const double error = std::abs(prediction - label);
    count += times;
    labels += times * (label - origin);
    squared_labels += times * (label - origin) * (label - origin);
    errors += times * error;
    squared_errors += times * error * error;
    if (!(error <= largest) && !std::isnan(largest)) largest = error;
  }

  RegressionErrors In(std::string target, double unit) const {
    const double spread = squared_labels - labels * labels / count;
    return {std::move(target), unit * errors / count,
            unit * std::sqrt(std::max(squared_errors, 0.0) / count), unit * largest,
            spread > 0 ? 1 - squared_errors / spread : NAN};
  }
};

// Whether a node takes both as they are, so that their elements pair up.
bool AreCompared(const Graph& graph, ValueId prediction, ValueId labels) {
  const Walk walk(graph);
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return std::ranges::count(node.inputs, prediction) > 0 &&
           std::ranges::any_of(node.inputs, [&](ValueId operand) {
             return operand != kNoValue && walk.Skip(operand, {OpKind::kSameOrder}) == labels;
           });
  });
}

class Assessor {
 public:
  Assessor(const Graph& model, absl::Span<const ValueId> losses, const Dataset& data,
           const Evaluator& evaluator)
      : model_(model), data_(data) {
    Graph graph = ForSamplesOf(model, data);
    FindPrediction(graph, losses, evaluator);
    const std::vector<ValueId> sampled = SampledInputs(graph, data.first_sample());
    DescribeLoss(graph, losses, sampled);
    const PooledLoss loss(graph, {losses.begin(), losses.end()}, Descendants(graph, sampled), {});
    fixed_ = FixedBatchOf(graph, NeededInputs(graph, losses), data.first_sample());
    NamedTensors example = data.Spread(fixed_ != kAnySize ? fixed_ : 2);
    is_sum_ = loss.IsSum(evaluator, [&] { return example; });
    std::vector<ValueId> values = {loss.AppendSum()};
    if (prediction_ != kNoValue) values.insert(values.end(), {prediction_, labels_});
    if (weights_ != kNoValue) values.push_back(weights_);
    if (const ValueId count = loss.AppendCount(); count != kNoValue) {
      values.push_back(count);
      has_count_ = true;
    }
    batch_ = fixed_ != kAnySize ? fixed_ : BatchFor(evaluator.TypesOf(graph, values, example));
    trial_ = PrepareRecognised(graph, values, evaluator);
  }

  Assessment Finish() && {
    BatchReader reader(data_);
    const std::vector<Ints> by_length =
        fixed_ == kAnySize ? data_.BatchesByLength() : std::vector<Ints>();
    for (const Ints& batch : by_length) Add(reader.Read(batch), std::ssize(batch), 1);
    const Ints order = Iota(by_length.empty() ? data_.size() : 0);
    for (int64_t first = 0; first < std::ssize(order); first += batch_) {
      const IntSpan rest = IntSpan(order).subspan(first);
      if (fixed_ != kAnySize && std::ssize(rest) < fixed_) {
        AddPadded(rest);
      } else {
        const IntSpan batch = rest.subspan(0, batch_);
        Add(reader.Read(batch, rest.subspan(batch.size(), batch_)), std::ssize(batch), 1);
      }
    }
    Assessment result{.samples = data_.size(), .loss = is_sum_ ? loss_ : loss_ / weight_};
    if (gives_perplexity_) result.perplexity = std::exp(result.loss);
    for (const auto& [classes, count] : confusion_) {
      if (std::llround(count) > 0) result.confusion[classes] = std::llround(count);
    }
    if (!result.confusion.empty()) result.classes = ClassNames();
    for (size_t column = 0; column < sums_.size(); ++column) {
      const bool is_known = targets().size() == sums_.size();
      const std::string& name = labels_name_;
      result.errors.push_back(
          sums_[column].In(is_known            ? targets()[column].column
                           : sums_.size() == 1 ? name
                                               : absl::StrCat(name, "[", column, "]"),
                           is_known ? std::abs(targets()[column].deviation) : 1));
    }
    return result;
  }

 private:
  absl::Span<const Feature> targets() const { return model_.signature().preparation.targets(); }

  void FindPrediction(const Graph& graph, absl::Span<const ValueId> losses,
                      const Evaluator& evaluator) {
    if (losses.size() == 1 && FindNextTokenLoss(graph, losses[0]) != nullptr) {
      gives_perplexity_ = GivesPerplexity(graph, losses[0]);
      return;
    }
    classifier_ = FindClassifier(graph, losses);
    if (classifier_) {
      std::tie(prediction_, labels_) = std::pair(classifier_->scores, classifier_->labels);
      weights_ = classifier_->weights;
      return;
    }
    const auto weighted = losses.size() == 1 ? FindRegression(graph, losses[0]) : std::nullopt;
    Warnings unused;
    const Task task = TaskOfValues(model_, losses, {{}, evaluator, unused});
    if (!task.labels || task.prediction == kNoValue) return;
    labels_ = model_.Find(task.labels->name);
    labels_name_ = task.labels->name;
    if (weighted && weighted->weights != kNoValue) {
      std::tie(prediction_, labels_, weights_) =
          std::tuple(weighted->predictions, weighted->targets, weighted->weights);
      return;
    }
    if (!AreCompared(model_, task.prediction, labels_)) return;
    prediction_ = task.prediction;
    // Classes may also be learnt by a squared error, on one-hot rows or on a lone 0 or 1.
    if (targets().empty() || targets()[0].words.empty()) return;
    classifier_ = {prediction_, labels_};
    if (!targets()[0].one_hot && targets()[0].words.size() == 2) classifier_->threshold = 0.5;
  }

  int64_t BatchFor(absl::Span<const TensorType> for_two) const {
    int64_t bytes = 1;
    for (const auto& [name, sample] : data_.first_sample()) bytes += sample.bytes();
    for (const TensorType& type : for_two) bytes += type.bytes() / 2;
    return std::clamp<int64_t>(kBatchBytes / bytes, 2, kMaxBatch);
  }

  // Fills the batch up with its last sample. A batch of only that sample tells what to take off.
  void AddPadded(IntSpan samples) {
    Ints padded(samples.begin(), samples.end());
    padded.resize(fixed_, samples.back());
    Add(data_.Take(padded), fixed_, 1);
    const double spare = static_cast<double>(fixed_ - std::ssize(samples));
    Add(data_.Take(Ints(fixed_, samples.back())), fixed_, -spare / static_cast<double>(fixed_));
  }

  void Add(const NamedTensors& batch, int64_t samples, double times) {
    const std::vector<Tensor> results = trial_(batch);
    const double weight = is_sum_      ? 1
                          : has_count_ ? results.back().DoubleAt(0)
                                       : static_cast<double>(samples);
    loss_ += times * weight * results[0].DoubleAt(0);
    weight_ += times * weight;
    const Tensor weights = weights_ != kNoValue ? results[3] : Tensor();
    if (classifier_) return AddClasses(results[1], results[2], weights, times);
    if (prediction_ != kNoValue) AddErrors(results[1], results[2], weights, samples, times);
  }

  void AddClasses(const Tensor& scores, const Tensor& labels, const Tensor& weights, double times) {
    const Tensor wide = scores.Cast(kFloat64);
    Require(std::none_of(wide.data<double>(), wide.data<double>() + wide.size(),
                         [](double score) { return std::isnan(score); }),
            "the model's scores for some samples are NaN, so those have no class.");
    class_count_ = classifier_->threshold ? 2 : scores.shape()[scores.rank() > 1 ? 1 : 0];
    ForEachPrediction(*classifier_, scores, labels, weights,
                      [&](int64_t, int64_t label, int64_t predicted) {
                        if (label >= 0 && label < class_count_)
                          confusion_[{label, predicted}] += times;
                      });
  }

  void AddErrors(const Tensor& predictions, const Tensor& labels, const Tensor& weights,
                 int64_t samples, double times) {
    if (predictions.size() != labels.size() || labels.size() == 0) return;
    const int64_t width = labels.size() / samples;
    const bool has_columns =
        std::ssize(targets()) == width || (labels.rank() == 2 && width <= kMostTargets &&
                                           model_.signature().ports.BatchAxisOf(labels_name_) == 0);
    sums_.resize(has_columns ? width : 1);
    const std::vector<double> predicted = predictions.ToDoubles();
    const std::vector<double> wanted = labels.ToDoubles();
    for (size_t at = 0; at < wanted.size(); ++at) {
      if (Counts(weights, static_cast<int64_t>(at)))
        sums_[at % sums_.size()].Add(predicted[at], wanted[at], times);
    }
  }

  std::vector<std::string> ClassNames() const {
    std::vector<std::string> names =
        targets().empty() ? StatedClasses(model_, prediction_) : targets()[0].words;
    if (std::ssize(names) == class_count_) return names;
    names.clear();
    for (int64_t place = 0; place < class_count_; ++place) names.push_back(absl::StrCat(place));
    return names;
  }

  const Graph& model_;
  const Dataset& data_;
  std::optional<Classifier> classifier_;
  ValueId prediction_ = kNoValue;
  ValueId labels_ = kNoValue;
  ValueId weights_ = kNoValue;
  std::string labels_name_;
  bool is_sum_ = false;
  bool gives_perplexity_ = false;
  bool has_count_ = false;  // The last result is what a weighted mean divides by.
  int64_t fixed_ = kAnySize;
  int64_t batch_ = 0;
  Evaluator::Trial trial_;

  double loss_ = 0;
  double weight_ = 0;
  int64_t class_count_ = 0;
  absl::flat_hash_map<std::pair<int64_t, int64_t>, double> confusion_;
  std::vector<ErrorSums> sums_;
};

}  // namespace

Assessment Assess(const Graph& graph, absl::Span<const ValueId> losses, const Dataset& data,
                  const Evaluator& evaluator) {
  return Assessor(graph, losses, data, evaluator).Finish();
}

}  // namespace flatgrad::runtime
