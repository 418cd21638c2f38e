#include "runtime/compile/gaps.h"

#include "base/free_memory.h"
#include "base/refusal.h"
#include "graph/shape.h"

namespace flatgrad::runtime {

std::optional<int64_t> Gaps::TakeGap(int64_t bytes) {
  const auto fit = by_size_.lower_bound({bytes, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [size, offset] = *fit;
  Remove(offset);
  if (size > bytes) Insert(offset + bytes, size - bytes);
  return offset;
}

int64_t Gaps::Take(int64_t bytes) {
  if (const std::optional<int64_t> gap = TakeGap(bytes)) return *gap;
  int64_t offset = top_;
  if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == top_) {
    offset = gaps_.rbegin()->first;
    Remove(offset);
  }
  top_ = offset + bytes;
  if (top_ > kMaxElements) {
    RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(top_));
  }
  return offset;
}

void Gaps::Give(int64_t offset, int64_t bytes) {
  if (gaps_.contains(offset + bytes)) bytes += Remove(offset + bytes);
  if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
    const auto [start, size] = *std::prev(after);
    if (start + size == offset) {
      offset = start;
      bytes += Remove(offset);
    }
  }
  Insert(offset, bytes);
}

void Gaps::Insert(int64_t offset, int64_t bytes) {
  gaps_[offset] = bytes;
  by_size_.emplace(bytes, offset);
}

int64_t Gaps::Remove(int64_t offset) {
  const int64_t bytes = gaps_.extract(offset).mapped();
  by_size_.erase({bytes, offset});
  return bytes;
}

std::vector<int> Tenants::MoveIn(int buffer, int64_t begin, int64_t end) {
  if (begin == end) return {};
  const auto split = [&](int64_t at) {
    return from_.try_emplace(at, std::prev(from_.upper_bound(at))->second).first;
  };
  const auto first = split(begin);
  const auto last = split(end);
  std::vector<int> earlier;
  for (auto held = first; held != last; ++held) {
    if (held->second != kNobody) earlier.push_back(held->second);
  }
  first->second = buffer;
  from_.erase(std::next(first), last);
  return earlier;
}

}  // namespace flatgrad::runtime
