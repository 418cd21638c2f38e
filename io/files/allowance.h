// A bound on what a file makes its reader create, since a few bytes can ask for any amount.
#pragma once

#include <cstdint>

namespace flatgrad {

class Allowance {
 public:
  // `refuse` is told the limit, and does not return.
  Allowance(uint64_t limit, void (*refuse)(uint64_t limit)) : limit_(limit), refuse_(refuse) {}

  void Grant(uint64_t amount) { limit_ += amount; }
  void Spend(uint64_t amount) {
    if (amount > limit_ - spent_) refuse_(limit_);
    spent_ += amount;
  }

 private:
  uint64_t limit_;
  void (*refuse_)(uint64_t limit);
  uint64_t spent_ = 0;
};

}  // namespace flatgrad
