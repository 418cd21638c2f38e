// Keeps track of the ranges of an arena's bytes while its layout is planned. Internal.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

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

// The latest buffer to have had each byte.
class Tenants {
 public:
  // Gives the bytes from `begin` to `end` to a buffer, and returns those that had any of them.
  std::vector<int> MoveIn(int buffer, int64_t begin, int64_t end);

 private:
  static constexpr int kNobody = -1;

  std::map<int64_t, int> from_ = {{0, kNobody}};  // From each of these bytes on.
};

}  // namespace flatgrad::runtime
