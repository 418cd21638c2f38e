#include "io/data/samples/shards.h"

#include <algorithm>

namespace flatgrad::runtime {
namespace {

TensorType SampleType(const Shard& shard) {
  const TensorType& type = shard.array.type();
  return {type.dtype, Shape(type.shape.begin() + 1, type.shape.end())};
}

class Shards : public Samples {
 public:
  Shards(TensorType type, std::vector<Shard> shards, bool resident)
      : Samples(std::move(type)),
        shards_(std::move(shards)),
        sample_bytes_(SampleType(shards_[0]).bytes()),
        resident_(resident) {
    for (const Shard& shard : shards_) {
      starts_.push_back(starts_.back() + shard.array.type().shape[0]);
    }
  }

  void Read(IntSpan samples, std::byte* rows) const override {
    // All are asked for first, so that the disk fetches them side by side and nothing around them.
    if (!resident_) {
      ForEachRun(samples, [](const StoredArray& array, int64_t first, int64_t count) {
        array.PrefetchRows(first, count);
      });
    }
    ForEachRun(samples, [&](const StoredArray& array, int64_t first, int64_t count) {
      array.ReadRows(first, count, rows);
      rows += count * sample_bytes_;
    });
  }
  bool in_memory() const override { return resident_; }
  bool is_joined() const override { return shards_.size() > 1; }

 private:
  // Visits, in order, each stretch of samples that lie side by side in one shard.
  void ForEachRun(IntSpan samples,
                  absl::FunctionRef<void(const StoredArray&, int64_t, int64_t)> visit) const {
    for (int64_t begin = 0, end = 0; begin < std::ssize(samples); begin = end) {
      const size_t index = std::ranges::upper_bound(starts_, samples[begin]) - starts_.begin() - 1;
      do {
        ++end;
      } while (end < std::ssize(samples) && samples[end] == samples[end - 1] + 1 &&
               samples[end] < starts_[index + 1]);
      About(shards_[index].path,
            [&] { visit(shards_[index].array, samples[begin] - starts_[index], end - begin); });
    }
  }

  std::vector<Shard> shards_;
  std::vector<int64_t> starts_ = {0};  // Each shard's first sample, and then the count of all.
  int64_t sample_bytes_;
  bool resident_;
};

}  // namespace

std::shared_ptr<const Samples> JoinShards(std::vector<Shard> shards, int64_t resident_bytes) {
  const Shard& last = shards.back();
  TensorType type = last.array.type();
  if (type.shape.empty()) return SamplesOf(last.Load());
  type.shape[0] = 0;
  for (const Shard& shard : shards) {
    if (shard.array.type().shape.empty() || SampleType(shard) != SampleType(last)) {
      Refuse(shard.path, " holds ", ToString(shard.array.type()), ", but ", last.path, " holds ",
             ToString(last.array.type()),
             ". Shards of one input may differ only in their first axis.");
    }
    type.shape[0] += shard.array.type().shape[0];
  }
  const bool resident = type.bytes() <= resident_bytes;
  if (resident && shards.size() == 1) return SamplesOf(last.Load());
  for (Shard& shard : shards) {
    if (resident) shard.array = shard.Load();
  }
  return std::make_shared<Shards>(type, std::move(shards), resident);
}

}  // namespace flatgrad::runtime
