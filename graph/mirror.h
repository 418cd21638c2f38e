// Elements on a device, with a copy on the host that is made when somebody asks. Whichever side was
// last handed out for writing is the true one, and the other catches up when it is next wanted. So
// an address is good only until the other side is written. Concurrent callers may read one.
// Internal.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "graph/device.h"

namespace flatgrad {

class Mirror {
 public:
  // `has_contents` is false for new memory.
  Mirror(const Device& device, std::shared_ptr<std::byte> memory, int64_t bytes, bool has_contents);

  const Device& device() const { return device_; }
  const std::byte* address() const { return on_device_.get(); }  // Whatever it holds.

  // Each may refuse (refusal.h).
  std::shared_ptr<std::byte> OnHost(bool writes);
  const std::byte* OnDevice() {
    if (device_is_stale_) CatchUp();
    return on_device_.get();
  }
  // On the device, for a caller who writes all of it.
  std::byte* ToOverwrite() {
    device_is_stale_.store(false, std::memory_order_relaxed);
    host_is_stale_.store(true, std::memory_order_relaxed);
    return on_device_.get();
  }

 private:
  void CatchUp();

  const Device& device_;
  const std::shared_ptr<std::byte> on_device_;
  const int64_t bytes_;
  std::mutex mutex_;
  std::shared_ptr<std::byte> on_host_;
  // Runs look at these for each of their tensors, and so do without the lock.
  std::atomic<bool> host_is_stale_;
  std::atomic<bool> device_is_stale_ = false;
};

}  // namespace flatgrad
