#include "runtime/train/step/validation.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/about.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "graph/signature.h"

namespace flatgrad::runtime {
namespace {

bool IsSpoilt(const std::optional<Evaluation>& score) {
  return score && !std::isfinite(score->loss);
}

}  // namespace

std::optional<Evaluation> Validation::ScoreOnce(Learner& learner, int64_t epoch) const {
  if (data_ && training_ != nullptr) return learner.TrainerOf(*training_).Evaluate(*data_);
  ScoreSums scores;
  int64_t first = 0;
  for (int64_t index = 0;; ++index) {
    if (options_.cancelled != nullptr && *options_.cancelled) return std::nullopt;
    const std::optional<NamedTensors> batch =
        data_ ? BatchOfSamples(index) : batches_->At(epoch, index);
    Require(batch || index > 0, "it has no batch after epoch ", epoch, ".");
    if (!batch) return scores.Mean();
    first += learner.Score(*batch, first, scores);
  }
}

// As the model takes them.
std::optional<NamedTensors> Validation::BatchOfSamples(int64_t index) const {
  const int64_t first = index * options_.batch;
  if (first >= data_->size()) return std::nullopt;
  Ints samples = Iota(std::min(options_.batch, data_->size() - first));
  for (int64_t& sample : samples) sample += first;
  NamedTensors batch = data_->Take(samples);
  batch.insert(data_->whole().begin(), data_->whole().end());
  for (auto& [name, array] : batch) {
    const int64_t axis = model_.signature().ports.BatchAxisOf(name);
    if (axis > 0) array = WithAxisMoved(array, 0, axis);
  }
  return batch;
}

std::optional<Evaluation> Validation::Score(Learner& learner, int64_t epoch, Warnings& warnings) {
  return About("validation", [&] {
    std::optional<Evaluation> score = ScoreOnce(learner, epoch);
    if (!IsSpoilt(score) || std::exchange(is_searched_, true)) return score;
    if (data_ && LeaveOutBadSamples(warnings)) score = ScoreOnce(learner, epoch);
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
  for (int64_t sample = 0; sample < data_->size(); ++sample) {
    bool is_good = true;
    for (const auto& [name, array] : data_->Take({sample})) {
      if (AllFinite(array)) continue;
      bad_arrays.insert(name);
      is_good = false;
    }
    if (is_good) good.push_back(sample);
  }
  if (bad_arrays.empty()) return false;
  warnings.push_back(absl::StrCat(
      data_->size() - std::ssize(good), " of the ", data_->size(),
      " validation samples hold a NaN or an infinity, in ",
      QuotedList(std::vector(bad_arrays.begin(), bad_arrays.end())),
      good.empty() ? "." : ". They are left out of the validation loss and accuracy."));
  if (!good.empty()) data_ = data_->Subset(good);
  return !good.empty();
}

}  // namespace flatgrad::runtime
