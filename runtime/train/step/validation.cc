#include "runtime/train/step/validation.h"

#include <cmath>
#include <set>

#include "base/about.h"
#include "base/wording.h"
#include "graph/elements.h"

namespace flatgrad::runtime {
namespace {

bool IsSpoilt(const std::optional<Evaluation>& score) {
  return score && !std::isfinite(score->loss);
}

}  // namespace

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
