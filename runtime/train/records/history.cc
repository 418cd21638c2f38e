// What a run has measured: the curve of its losses and its best epoch, of records.h.
#include "runtime/train/records/records.h"

#include <cmath>

namespace flatgrad::runtime {
namespace {

constexpr size_t kMostPoints = 512;  // About one for each pixel of the plot.

}  // namespace

void LossCurve::Add(int64_t step, double loss) {
  if ((step - 1) % stride == 0 && sums.size() == kMostPoints) {
    for (size_t index = 0; index < kMostPoints / 2; ++index) {
      sums[index] = sums[2 * index] + sums[2 * index + 1];
    }
    sums.resize(kMostPoints / 2);
    stride *= 2;
  }
  if ((step - 1) % stride == 0 || sums.empty()) sums.push_back(0);
  sums.back() += loss;
}

int64_t BestEpoch(absl::Span<const TrainProgress> epochs, bool by_accuracy) {
  int64_t best = 0;
  double least = 0;
  for (const TrainProgress& epoch : epochs) {
    if (!epoch.validation_loss) continue;
    const double cost = by_accuracy ? -epoch.accuracy.value_or(0) : *epoch.validation_loss;
    if (!std::isfinite(cost) || (best > 0 && cost >= least)) continue;
    best = epoch.epoch;
    least = cost;
  }
  return best;
}

int64_t EndOfPatience(absl::Span<const TrainProgress> epochs, bool by_accuracy, int64_t patience) {
  const TrainProgress* best = nullptr;
  for (const TrainProgress& epoch : epochs) {
    if (BestEpoch({best != nullptr ? *best : epoch, epoch}, by_accuracy) == epoch.epoch) {
      best = &epoch;
    }
    if (patience > 0 && best != nullptr && epoch.epoch - best->epoch >= patience)
      return epoch.epoch;
  }
  return 0;
}

}  // namespace flatgrad::runtime
