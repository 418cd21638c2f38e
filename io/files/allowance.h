// A bound on what a model makes the reader create, since a few bytes can ask for any amount.
#pragma once

#include <cstdint>

#include "base/refusal.h"

namespace flatgrad::importers {

class Allowance {
 public:
  // `what` is the subject of the refusal, in the plural.
  Allowance(const char* what, uint64_t bytes) : what_(what), limit_bytes_(bytes) {}

  void Grant(uint64_t bytes) { limit_bytes_ += bytes; }
  void Spend(uint64_t bytes) {
    spent_bytes_ += bytes;
    if (spent_bytes_ <= limit_bytes_) return;
    Refuse(what_, " expand to more than the limit of ", limit_bytes_, " bytes");
  }

 private:
  const char* what_;
  uint64_t limit_bytes_;
  uint64_t spent_bytes_ = 0;
};

}  // namespace flatgrad::importers
