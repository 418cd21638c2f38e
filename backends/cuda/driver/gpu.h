// One GPU: its context, its memory and each thread's streams. It uses the primary context, as other
// libraries in the process do, so addresses pass between them. Any thread may use it.
#pragma once

#include <atomic>
#include <optional>
#include <shared_mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "backends/cuda/driver/block_pool.h"
#include "backends/cuda/driver/calls.h"
#include "graph/device.h"

namespace flatgrad::cuda {

// A call's steps lie on so many streams while its graph is captured. More branches gain nothing.
inline constexpr int kStreams = 8;

class Gpu final : public Device {
 public:
  // See CudaBackend.
  static const Gpu& Open(std::optional<int> index);

  // Makes the GPU that of the thread's calls, and then gives the thread back the one that it had.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    CUcontext before_ = nullptr;
    bool changed_ = false;
  };

  const std::string& name() const { return name_; }
  int architecture() const { return architecture_; }  // As in sm_90.

  // These need a Scope. Stream 0 is the thread's queue.
  CUstream Stream(int which = 0) const;
  // What `enqueue` puts on the thread's streams, which it must join to the first. It may neither
  // allocate nor wait.
  std::shared_ptr<CUgraph_st> Capture(absl::FunctionRef<void()> enqueue) const;

  // No byte more than is asked for, so that a tool which checks addresses sees any overrun.
  std::shared_ptr<std::byte> AllocateExactly(int64_t bytes) const;

  int index() const override { return index_; }
  std::shared_ptr<std::byte> Allocate(int64_t bytes) const override;
  std::shared_ptr<std::byte> AllocatePinned(int64_t bytes) const override;
  void Upload(std::byte* to, const std::byte* from, int64_t bytes) const override;
  void Download(std::byte* to, const std::byte* from, int64_t bytes) const override;
  void Copy(std::byte* to, const std::byte* from, int64_t bytes) const override;
  void Zero(std::byte* to, int64_t bytes) const override;
  void Wait() const override;
  void* queue() const override;
  void WaitFor(void* queue) const override;
  void NoteLending() const override { lends_ = true; }

 private:
  struct Streams;

  explicit Gpu(int index);
  std::byte* TakeMemory(int64_t bytes, bool pinned) const;
  void GiveMemory(std::byte* block, bool pinned) const;
  [[noreturn]] void RefuseShortage(int64_t bytes) const;

  const int index_;
  CUcontext context_ = nullptr;
  std::string name_;
  int architecture_ = 0;
  mutable BlockPool memory_;
  mutable BlockPool pinned_;
  mutable std::atomic<bool> lends_ = false;
  mutable std::shared_mutex capturing_;  // Waiting for the whole GPU would break a capture.
  mutable std::mutex mutex_;
  mutable std::vector<CUstream> spare_streams_;  // Those of threads that have ended.
};

using Event = std::shared_ptr<CUevent_st>;
// An event at the present end of a stream. It needs a Scope.
Event Record(CUstream stream, bool timed = false);

}  // namespace flatgrad::cuda
