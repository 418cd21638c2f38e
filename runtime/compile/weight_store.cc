#include "runtime/compile/weight_store.h"

#include <unistd.h>
#include <xxhash.h>

#include <atomic>

#include "absl/container/flat_hash_map.h"
#include "base/brief_mutex.h"
#include "graph/stowage.h"

namespace flatgrad::runtime {

struct StoreTicket::Entry {
  enum State : uint8_t { kPending, kMade, kGivenUp };

  // A forked child has no thread that would finish its parent's work.
  bool IsDead() const { return state == kGivenUp || (state == kPending && process != getpid()); }
  void Settle(State end) {
    state = end;
    state.notify_all();
  }

  const pid_t process = getpid();
  std::atomic<uint32_t> state = kPending;  // As wide as a futex.
  Tensor value;
};

Digest DigestOf(absl::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return {hash.high64, hash.low64};
}

Digest DigestOf(const Tensor& stored) {
  if (const Stowage* stowage = stored.stowage()) return {0, stowage->serial()};
  return DigestOf(BytesOf(stored));
}

StoreTicket::StoreTicket(const Digest& key) {
  struct Store {
    BriefMutex mutex;
    absl::flat_hash_map<Digest, std::weak_ptr<Entry>> entries;
    size_t next_sweep = 0;  // Expired entries are removed when there are this many in all.
  };
  static Store& store = *new Store;  // Threads may outlive main.

  const std::lock_guard lock(store.mutex);
  if (store.entries.size() >= store.next_sweep) {
    absl::erase_if(store.entries, [](const auto& item) { return item.second.expired(); });
    store.next_sweep = 2 * store.entries.size() + 16;
  }
  std::weak_ptr<Entry>& known = store.entries[key];
  entry_ = known.lock();
  is_maker_ = !entry_ || entry_->IsDead();
  if (is_maker_) known = entry_ = std::make_shared<Entry>();
}

StoreTicket::~StoreTicket() {
  if (entry_ && is_maker_ && entry_->state == Entry::kPending) entry_->Settle(Entry::kGivenUp);
}

Tensor StoreTicket::Deliver(Tensor value) {
  if (!is_maker_) return value;
  entry_->value = std::move(value);
  entry_->Settle(Entry::kMade);
  return Value();
}

Tensor StoreTicket::Value() const {
  if (entry_->state != Entry::kMade) return {};
  const Tensor& value = entry_->value;
  return value.mirror() != nullptr ? Tensor::Mirrored(value.type(), {entry_, value.mirror()})
                                   : Tensor::Borrow(value.type(), value.data(), entry_);
}

void StoreTicket::Wait() const { entry_->state.wait(Entry::kPending); }

}  // namespace flatgrad::runtime
