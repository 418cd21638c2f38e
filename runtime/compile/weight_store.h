// The one copy of each value that follows from constants alone, such as a packed weight. Every
// plan, session, request and thread of the process finds it here, by a digest of how it is
// computed. It lives for as long as one of them holds it. Internal.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "graph/tensor.h"

namespace flatgrad::runtime {

using Digest = std::pair<uint64_t, uint64_t>;

Digest DigestOf(absl::string_view text);
// Of a stored constant's elements. It never reads those of a model's weight (graph/stowage.h).
Digest DigestOf(const Tensor& stored);

// One caller's interest in a value of the store. The first to ask for a missing one is to make it,
// and if its ticket ends before that, the next to ask is.
class StoreTicket {
 public:
  explicit StoreTicket(const Digest& key);
  StoreTicket(StoreTicket&&) = default;
  StoreTicket& operator=(StoreTicket&&) = delete;
  ~StoreTicket();

  bool is_maker() const { return is_maker_; }
  // Returns the value under the store's ownership. Anybody but the maker just gets it back.
  Tensor Deliver(Tensor value);
  // No tensor while it is being made, or if its maker gave up.
  Tensor Value() const;
  // Until it has been made or given up. A thread that waits must owe nobody a value.
  void Wait() const;

 private:
  struct Entry;

  std::shared_ptr<Entry> entry_;
  bool is_maker_ = false;
};

}  // namespace flatgrad::runtime
