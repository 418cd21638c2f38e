#include "graph/stowage.h"

namespace flatgrad {
namespace {

// Smaller weights are too little of any model to matter, and quick to know by their contents.
constexpr int64_t kLeastStowedBytes = int64_t{1} << 15;

std::atomic<int64_t> next_serial = 0;

}  // namespace

Stowage::Stowage(std::shared_ptr<std::byte> elements)
    : serial_(next_serial++), held_(std::move(elements)) {}

std::shared_ptr<std::byte> Stowage::Lend() {
  std::unique_lock lock(mutex_);
  if (held_) return held_;
  if (std::shared_ptr<std::byte> elements = lent_.lock()) return elements;
  const std::shared_ptr<const Restore> restore = restore_;
  lock.unlock();
  const auto restored = std::make_shared<Tensor>((*restore)());
  lock.lock();
  // Another caller may have been quicker.
  std::shared_ptr<std::byte> elements = held_ ? held_ : lent_.lock();
  if (!elements) lent_ = elements = {restored, restored->mutable_data()};
  return elements;
}

std::byte* Stowage::Pin() {
  if (std::byte* pinned = pinned_.load(std::memory_order_acquire)) return pinned;
  const std::shared_ptr<std::byte> elements = Lend();
  std::shared_ptr<const Restore> unneeded;
  const std::lock_guard lock(mutex_);
  if (!held_) held_ = elements;
  unneeded.swap(restore_);
  pinned_.store(held_.get(), std::memory_order_release);
  return held_.get();
}

void Stowage::Stow(Restore restore) {
  std::shared_ptr<std::byte> elements;  // They are freed once the mutex is.
  const std::lock_guard lock(mutex_);
  if (pinned_ != nullptr || held_.use_count() == 0) return;
  restore_ = std::make_shared<const Restore>(std::move(restore));
  lent_ = elements = std::move(held_);
}

DType Stowage::ExactDType(absl::FunctionRef<DType()> find) {
  std::unique_lock lock(mutex_);
  if (exact_dtype_) return *exact_dtype_;
  lock.unlock();
  const DType found = find();
  lock.lock();
  exact_dtype_ = found;
  return found;
}

void MakeWeightsStowable(Graph& graph) {
  // Leaves that share their elements share a stowage, or neither's could leave.
  absl::flat_hash_map<const std::byte*, Tensor> made;
  const auto visit = [&](Graph& each) {
    for (Leaf& leaf : each.leaves) {
      Tensor& data = leaf.data;
      if (leaf.kind == LeafKind::kInput || !data || data.stowage() != nullptr) continue;
      if (data.bytes() < kLeastStowedBytes) continue;
      Tensor& stowable = made[data.data()];
      if (!stowable || stowable.dtype() != data.dtype() || stowable.size() != data.size()) {
        stowable = data.Stowable();
      }
      data = stowable.Reshaped(data.shape());
    }
  };
  visit(graph);
  for (Graph& function : graph.functions) visit(function);
}

Graph WithResidentWeights(Graph graph) {
  for (Leaf& leaf : graph.leaves) leaf.data = leaf.data.Resident();
  for (Graph& function : graph.functions) function = WithResidentWeights(std::move(function));
  return graph;
}

}  // namespace flatgrad
