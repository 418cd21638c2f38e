#include "flatgrad/runtime/data/shards.h"

#include <cstring>

namespace flatgrad::runtime {
namespace {

TensorType SampleType(const Tensor& array) {
  return {array.dtype(), Shape(array.shape().begin() + 1, array.shape().end())};
}

class Shards : public Samples {
 public:
  Shards(TensorType type, std::vector<Shard> shards, bool stays_resident)
      : Samples(std::move(type)),
        shards_(std::move(shards)),
        sample_bytes_(SampleType(shards_[0].array).bytes()),
        stays_resident_(stays_resident) {
    for (const Shard& shard : shards_) starts_.push_back(starts_.back() + shard.array.shape()[0]);
  }

  void Read(IntSpan samples, std::byte* rows) const override {
    // All are asked for first, so that the disk fetches them side by side and nothing around them.
    if (!stays_resident_) ForEachRun(samples, [](auto&, auto& run, auto) { FetchPages(run); });
    ForEachRun(samples, [&](const Shard& shard, const SharedBytes& run, size_t offset) {
      std::memcpy(rows + offset, run.view.data(), run.view.size());
      if (!stays_resident_) ReleaseAround(run, shard.file);
    });
  }
  bool in_memory() const override { return stays_resident_; }

 private:
  // A fault also maps its neighbours, up to the bounds of a huge page.
  static void ReleaseAround(const SharedBytes& run, const SharedBytes& file) {
    if (run.owner == nullptr) return;
    const size_t begin = run.view.data() - file.view.data();
    const size_t lead = std::min(begin, kHugePageBytes);
    ReleasePages(file.Part(begin - lead, lead + run.view.size() + kHugePageBytes));
  }

  // Visits each stretch of samples that lie side by side, with its offset in the batch. It has an
  // owner if it lies in the shard's file.
  void ForEachRun(IntSpan samples,
                  absl::FunctionRef<void(const Shard&, const SharedBytes&, size_t)> visit) const {
    for (size_t begin = 0, end = 0; begin < samples.size(); begin = end) {
      const size_t index = std::ranges::upper_bound(starts_, samples[begin]) - starts_.begin() - 1;
      do {
        ++end;
      } while (end < samples.size() && samples[end] == samples[end - 1] + 1 &&
               samples[end] < starts_[index + 1]);
      const Shard& shard = shards_[index];
      const char* first =
          shard.array.data<char>() + (samples[begin] - starts_[index]) * sample_bytes_;
      const bool is_mapped = !stays_resident_ && !std::less()(first, shard.file.view.begin()) &&
                             std::less()(first, shard.file.view.end());
      visit(shard, {{first, (end - begin) * sample_bytes_}, is_mapped ? shard.file.owner : nullptr},
            begin * sample_bytes_);
    }
  }

  std::vector<Shard> shards_;
  std::vector<int64_t> starts_ = {0};  // Each shard's first sample, and then the count of all.
  int64_t sample_bytes_;
  bool stays_resident_;
};

}  // namespace

std::shared_ptr<const Samples> JoinShards(std::vector<Shard> shards, int64_t resident_bytes) {
  if (shards.back().array.rank() == 0) return SamplesOf(shards.back().array);
  TensorType type = shards.back().array.type();
  type.shape[0] = 0;
  for (const Shard& shard : shards) {
    if (shard.array.rank() == 0 || SampleType(shard.array) != SampleType(shards.back().array)) {
      Refuse(shard.path, " holds ", ToString(shard.array.type()), ", but ", shards.back().path,
             " holds ", ToString(shards.back().array.type()),
             ". Shards of one input may differ only in their first axis.");
    }
    type.shape[0] += shard.array.shape()[0];
    ReleasePages(shard.file);
  }
  const bool stays_resident = type.bytes() <= resident_bytes;
  if (stays_resident && shards.size() == 1) return SamplesOf(shards[0].array);
  return std::make_shared<Shards>(type, std::move(shards), stays_resident);
}

}  // namespace flatgrad::runtime
