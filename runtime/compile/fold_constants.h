// Computes once whatever follows from constants alone, such as packed weights. Internal.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "base/brief_mutex.h"
#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// Lets the plans of one graph share folded values, which live as long as some plan uses them. It is
// safe to use from many threads.
class ConstantCache {
 public:
  // A digest of the whole computation of a value.
  using Key = std::pair<uint64_t, uint64_t>;

  Tensor Find(const Key& key);  // No tensor if there is none.
  // Returns `value` under shared ownership with `sources`, whose addresses are part of the key.
  Tensor Add(const Key& key, Tensor value, std::shared_ptr<const std::vector<Tensor>> sources);

 private:
  struct Entry;

  BriefMutex mutex_;
  absl::flat_hash_map<Key, std::weak_ptr<const Entry>> entries_;
  size_t next_sweep_ = 0;  // Expired entries are removed when there are this many in all.
};

// The constant values that the rest of the program reads. `evaluate` computes those not in the
// cache.
KnownValues FoldConstants(const Program& program, absl::Span<const Id> outputs,
                          ConstantCache& cache,
                          absl::FunctionRef<std::vector<Tensor>(absl::Span<const Id>)> evaluate);

}  // namespace flatgrad::runtime
