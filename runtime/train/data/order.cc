#include "runtime/train/data/order.h"

#include <cmath>
#include <numeric>

#include "base/random.h"
#include "base/refusal.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

// Fisher and Yates's shuffle. The remainder's bias is below size / 2^64.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order) {
  const uint64_t key = RandomBits(RandomKey(seed, "shuffle"), epoch);
  std::iota(order.begin(), order.end(), 0);
  for (size_t count = order.size(); count > 1; --count) {
    std::swap(order[count - 1], order[RandomBits(key, count) % count]);
  }
}

void GroupByLength(const Dataset& data, int64_t batch, uint64_t seed, int64_t epoch,
                   absl::Span<int64_t> order) {
  // The last, shorter run keeps its samples, so that those differ from epoch to epoch.
  Ints sorted(order.begin(), order.end() - std::ssize(order) % batch);
  if (!data.SortByLength(absl::MakeSpan(sorted))) return;
  Ints runs(sorted.size() / batch);
  Shuffle(RandomKey(seed, "runs"), epoch, absl::MakeSpan(runs));
  int64_t* next = order.data();
  for (const int64_t run : runs) next = std::copy_n(&sorted[run * batch], batch, next);
}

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
