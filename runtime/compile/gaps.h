// Hands out ranges of an arena's bytes while its layout is planned. Internal.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace flatgrad::runtime {

// Best fit over the free gaps, which merge with their neighbours. The top grows when none fits.
class Gaps {
 public:
  std::optional<int64_t> TakeGap(int64_t bytes);
  int64_t Take(int64_t bytes);  // Refuses (refusal.h) a top that no machine has.
  void Give(int64_t offset, int64_t bytes);

  int64_t top() const { return top_; }
  const std::map<int64_t, int64_t>& gaps() const { return gaps_; }

 private:
  void Insert(int64_t offset, int64_t bytes);
  int64_t Remove(int64_t offset);

  std::map<int64_t, int64_t> gaps_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t top_ = 0;
};

}  // namespace flatgrad::runtime
