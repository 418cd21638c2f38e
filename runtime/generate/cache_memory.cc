#include "runtime/generate/cache_memory.h"

#include <algorithm>

#include "base/refusal.h"

namespace flatgrad::runtime {

CacheMemory::CacheMemory(TensorType type, int token_axis, Kind kind, const Device* device)
    : token_axis_(token_axis),
      kind_(kind),
      device_(kind == kSliding ? nullptr : device),
      heads_(ElementCount(IntSpan(type.shape).first(token_axis))),
      row_elements_(ElementCount(IntSpan(type.shape).subspan(token_axis + 1))),
      array_(Tensor::Zeros(std::move(type))) {}

void CacheMemory::Show(TensorType type) {
  array_ = memory_.Rows(start_, heads_ * type.shape[token_axis_]).Reshaped(std::move(type.shape));
}

void CacheMemory::Resize(int64_t new_room, int64_t length) {
  if (kind_ == kReplaced) return;
  const bool slides = kind_ == kSliding;
  const int64_t row_bytes = row_elements_ * SizeOf(array_.dtype());
  memory_ =
      Tensor::Zeros({array_.dtype(), {(heads_ + (slides ? 1 : 0)) * new_room, row_elements_}});
  const auto first_row = [&](int64_t head, int64_t size) {
    return slides ? (head + 1) * size - length : head * size;
  };
  for (int64_t head = 0; head < heads_ && length > 0; ++head) {
    std::copy_n(array_.data() + first_row(head, room()) * row_bytes, length * row_bytes,
                memory_.mutable_data() + first_row(head, new_room) * row_bytes);
  }
  if (device_ != nullptr) memory_ = memory_.On(*device_);
  start_ = 0;
  TensorType type = array_.type();
  type.shape[token_axis_] = new_room;
  Show(std::move(type));
}

void CacheMemory::Take(Tensor& given, int64_t count) {
  if (kind_ == kWritten) return;
  Shape expected = array_.shape();
  if (kind_ == kSliding) expected[token_axis_] = count;
  Require(given.shape() == expected, "for ", count, " tokens it should give ", ToString(expected),
          ", but gives ", ToString(given.shape()), ".");
  if (kind_ == kReplaced) return std::swap(array_, given);
  FLATGRAD_CHECK(start_ + count <= room());
  const int64_t row_bytes = row_elements_ * SizeOf(array_.dtype());
  for (int64_t head = 0; head < heads_; ++head) {
    std::copy_n(given.data() + head * count * row_bytes, count * row_bytes,
                memory_.mutable_data() + (start_ + (head + 1) * room()) * row_bytes);
  }
  start_ += count;
  Show(array_.type());
}

}  // namespace flatgrad::runtime
