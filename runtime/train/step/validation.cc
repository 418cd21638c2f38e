// With Trainer::Evaluate, of trainer.h.
#include "runtime/train/step/validation.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/about.h"
#include "base/random.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "runtime/transform/heads/predictions.h"
#include "runtime/transform/recognise/recognise.h"

namespace flatgrad::runtime {
namespace {

// How often a model that is trained on a cross-entropy is right.
struct Tally {
  int64_t right = 0;
  int64_t all = 0;

  // Adds the predictions of the first `samples` of a `batch`.
  void Add(const Classifier& classifier, const Tensor& scores, const Tensor& labels,
           int64_t samples, int64_t batch) {
    const int64_t rest = std::max<int64_t>(scores.size() / (classifier.outer * batch), 1);
    ForEachPrediction(classifier, scores, labels,
                      [&](int64_t first, int64_t label, int64_t predicted) {
                        if (first / rest % batch >= samples) return;  // Padding.
                        right += label == predicted ? 1 : 0;
                        ++all;
                      });
  }
};

bool IsSpoilt(const std::optional<Evaluation>& score) {
  return score && !std::isfinite(score->loss);
}

}  // namespace

void Trainer::StartEvaluation() {
  std::vector<ValueId> results = slice_size() > 0 ? std::vector{pass_.parts->loss} : pass_.losses;
  results.push_back(pass_.count);
  if (pass_.classifier)
    results.insert(results.end(), {pass_.classifier->scores, pass_.classifier->labels});
  std::vector<ValueId> variables = variables_;
  std::erase_if(variables, [&](ValueId value) { return value >= pass_.inference.value_count(); });
  const auto graph = std::make_shared<Graph>(pass_.inference);
  Recognise(*graph, results, pass_.weights);
  evaluate_.emplace(graph, results, std::vector<Update>(), variables, leaves_, options_);
  if (slice_size() == 0 || !total_) return;
  evaluate_total_.emplace(graph, std::vector{pass_.parts->own_totals}, std::vector<Update>(),
                          variables, leaves_, options_);
}

std::optional<Evaluation> Trainer::Evaluate(const Dataset& data) {
  if (!evaluate_) StartEvaluation();
  BatchFeeder feeder(pass_.inference, data, leaves_, options_.backend->device());
  BatchFeeder totalled_feeder(
      pass_.inference, evaluate_total_ ? data.For(pass_.inference, pass_.parts->own_totals) : data,
      leaves_, options_.backend->device());
  const Ints order = Iota(data.size());
  // Peers take whole batches in turn.
  const int64_t stride = options_.batch * peers_.size();
  double weighted = 0;
  double weight = 0;
  Tally tally;
  int64_t first = options_.batch * peers_.rank();
  for (; first < data.size(); first += stride) {
    if (options_.cancelled != nullptr && *options_.cancelled) break;
    const IntSpan samples = IntSpan(order).subspan(first, options_.batch);
    parts_.clear();
    CutSlices({0, std::ssize(samples)}, parts_);
    const IntSpan next =
        IntSpan(order).subspan(std::min(first + stride, data.size()), parts_[0].count);
    *leaves_[pass_.inputs.keys.step].mutable_data<uint64_t>() =
        RandomBits(RandomKey(options_.seed, "validation"), first);
    if (evaluate_total_) FindTotals(*evaluate_total_, totalled_feeder, samples, /*trains=*/false);
    double loss = 0;
    bool counts = false;
    for (const Part& part : parts_) {
      FeedPart(feeder, samples, part, After(part, samples, next));
      const absl::Span<const Tensor> results = evaluate_->Run();
      loss += slice_size() > 0 ? results[0].DoubleAt(0) : SumOfLosses(results);
      counts |= results.end()[pass_.classifier ? -3 : -1].DoubleAt(0) != 0;
      if (!pass_.classifier) continue;
      tally.Add(*pass_.classifier, results.end()[-2], results.back(), part.count,
                std::max(slice_size(), part.count));
    }
    if (!counts) continue;
    weighted += loss * static_cast<double>(samples.size());
    weight += static_cast<double>(samples.size());
  }
  if (AnyPeer(first < data.size())) return std::nullopt;
  Tensor sums = Tensor::FromDoubles(
      {kFloat64, {4}},
      {weighted, weight, static_cast<double>(tally.right), static_cast<double>(tally.all)});
  OrRefuse(peers_.Sum(sums));
  Evaluation evaluation{sums.DoubleAt(0) / sums.DoubleAt(1)};
  if (sums.DoubleAt(3) > 0) evaluation.accuracy = sums.DoubleAt(2) / sums.DoubleAt(3);
  return evaluation;
}

std::optional<Evaluation> Validation::Score(Trainer& trainer, Warnings& warnings) {
  return About("validation", [&] {
    std::optional<Evaluation> score = trainer.Evaluate(data_);
    if (!IsSpoilt(score) || std::exchange(is_searched_, true)) return score;
    if (LeaveOutBadSamples(warnings)) score = trainer.Evaluate(data_);
    if (IsSpoilt(score)) {
      warnings.emplace_back(
          "the validation loss is not finite. An epoch with such a loss is never the best.");
    }
    return score;
  });
}

// False if that leaves all of them, or none.
bool Validation::LeaveOutBadSamples(Warnings& warnings) {
  std::vector<int64_t> good;
  std::set<std::string> bad_arrays;
  for (int64_t sample = 0; sample < data_.size(); ++sample) {
    bool is_good = true;
    for (const auto& [name, array] : data_.Take({sample})) {
      if (AllFinite(array)) continue;
      bad_arrays.insert(name);
      is_good = false;
    }
    if (is_good) good.push_back(sample);
  }
  if (bad_arrays.empty()) return false;
  warnings.push_back(absl::StrCat(
      data_.size() - std::ssize(good), " of the ", data_.size(),
      " validation samples hold a NaN or an infinity, in ",
      QuotedList(std::vector(bad_arrays.begin(), bad_arrays.end())),
      good.empty() ? "." : ". They are left out of the validation loss and accuracy."));
  if (!good.empty()) data_ = data_.Subset(good);
  return !good.empty();
}

}  // namespace flatgrad::runtime
