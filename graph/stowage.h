// The elements of a model's weight, which leave memory while a back end's form of them stands in,
// and come back from that when somebody asks. Concurrent callers may share one. Internal.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "base/brief_mutex.h"
#include "graph/graph.h"

namespace flatgrad {

class Stowage {
 public:
  using Restore = std::function<Tensor()>;  // Gives the same bits, and owns all that it needs.

  explicit Stowage(std::shared_ptr<std::byte> elements);

  // Unlike its address, never another's.
  int64_t serial() const { return serial_; }

  // The elements, which stay for as long as the result is held. Both may refuse for lack of memory.
  std::shared_ptr<std::byte> Lend();
  // The same for a caller who keeps a bare pointer, so that they stay for as long as this lives.
  std::byte* Pin();

  // Lets go of the elements, unless they are pinned, stowed already or somebody else's.
  void Stow(Restore restore);

  // The narrowest dtype that holds the elements exactly. `find` is called for the first who asks.
  DType ExactDType(absl::FunctionRef<DType()> find);

 private:
  const int64_t serial_;
  std::atomic<std::byte*> pinned_ = nullptr;
  runtime::BriefMutex mutex_;
  std::shared_ptr<std::byte> held_;  // Unless they are stowed.
  std::weak_ptr<std::byte> lent_;
  std::shared_ptr<const Restore> restore_;
  std::optional<DType> exact_dtype_;
};

// Gives each large parameter and constant a stowage, if it has none. They must never be written.
void MakeWeightsStowable(Graph& graph);

// For work that reads all weights once, and should not pin them.
Graph WithResidentWeights(Graph graph);

}  // namespace flatgrad
