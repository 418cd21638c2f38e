// An accelerator's memory, which the host cannot read in place. Internal; a device lives as long as
// the process, concurrent callers share it, and a failure is refused (refusal.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace flatgrad {

class Device {
 public:
  // What kernels may assume of the address of any array that they are given.
  static constexpr int64_t kOperandAlignment = 16;

  virtual ~Device() = default;

  virtual int index() const = 0;  // Among the machine's GPUs.

  // Uninitialised and never null. The second is the host's memory, of a kind that copies quickly.
  virtual std::shared_ptr<std::byte> Allocate(int64_t bytes) const = 0;
  virtual std::shared_ptr<std::byte> AllocatePinned(int64_t bytes) const = 0;

  // Each caller has a queue, in which its copies and runs follow one another. Both sides of a copy
  // must stay as they are until Wait returns.
  virtual void Upload(std::byte* to, const std::byte* from, int64_t bytes) const = 0;
  virtual void Download(std::byte* to, const std::byte* from, int64_t bytes) const = 0;
  virtual void Copy(std::byte* to, const std::byte* from, int64_t bytes) const = 0;
  virtual void Zero(std::byte* to, int64_t bytes) const = 0;
  virtual void Wait() const = 0;

  // For arrays that other libraries hold. A queue is a CUDA stream, and null stands for all.
  virtual void* queue() const = 0;
  virtual void WaitFor(void* queue) const = 0;
  // Says that others may queue work on memory from Allocate, and let go of it before that is done.
  virtual void NoteLending() const = 0;
};

}  // namespace flatgrad
