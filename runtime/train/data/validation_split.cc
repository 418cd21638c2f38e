#include "runtime/train/data/validation_split.h"

#include <algorithm>
#include <cmath>

#include "base/refusal.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

ValidationSplit ValidationSplit::Of(const TrainOptions& options) {
  return {options.validation_split, options.shuffle, options.seed};
}

std::vector<bool> ValidationSplit::HeldOut(int64_t count) const {
  std::vector<bool> held_out(count);
  if (part == 0) return held_out;
  const int64_t held = std::max<int64_t>(std::llround(part * static_cast<double>(count)), 1);
  Require(held < count, "a validation split of ", part, " leaves none of the ", count,
          " samples to train on.");
  Ints order = Iota(count);
  if (shuffle) Shuffle(seed, /*epoch=*/0, absl::MakeSpan(order));
  for (const int64_t sample : IntSpan(order).last(held)) held_out[sample] = true;
  return held_out;
}

}  // namespace flatgrad::runtime
