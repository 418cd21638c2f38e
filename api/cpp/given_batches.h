// A caller's Batches, as a run takes them. Internal.
#pragma once

#include "api/cpp/boundary.h"
#include "runtime/train/data/batches.h"

namespace flatgrad::api {

// A run looks at its first batch before it trains on it, and the caller is still asked only once.
class GivenBatches final : public runtime::BatchSource {
 public:
  // `batches` must outlive this.
  explicit GivenBatches(const Batches& batches) : batches_(batches) {}

  std::optional<int64_t> count() const override {
    return batches_.count > 0 ? std::optional(batches_.count) : std::nullopt;
  }

  std::optional<NamedTensors> At(int64_t epoch, int64_t index) override {
    if (place_ != std::pair(epoch, index)) {
      place_ = {};
      RefusingExceptions([&] { arrays_ = OrRefuse(batches_.at(epoch, index)); });
      place_ = {epoch, index};
    }
    if (arrays_.empty()) return std::nullopt;
    return Borrowed(arrays_, "input");
  }

 private:
  const Batches& batches_;
  std::pair<int64_t, int64_t> place_;  // Of `arrays_`.
  Arrays arrays_;
};

}  // namespace flatgrad::api
