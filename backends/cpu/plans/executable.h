// Everything that the CPU settles before the first run: kernels, their order, and where each tensor
// lies. Internal.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/lowering/kernel.h"
#include "backends/cpu/plans/region.h"
#include "runtime/compile/backend.h"

namespace flatgrad::cpu {

struct Buffer {
  enum Kind : uint8_t { kArena, kInput, kOutput, kConstant };
  Kind kind;
  int64_t bytes;
  int64_t place = 0;  // The offset in the arena, or the index among inputs, outputs or constants.
};

inline constexpr int kNoBuffer = -1;
using BufferIds = absl::InlinedVector<int, 4>;

struct Address {
  int buffer;
  int64_t offset_bytes = 0;
};

// A kernel, a region, or a kernel with a region as its epilogue.
struct Step {
  int64_t thread_scratch_bytes() const {
    return kernel.needs.thread_scratch_bytes + region.thread_scratch_bytes;
  }

  std::shared_ptr<const ops::Primitive> primitive;
  Kernel kernel;
  double flops = 0;    // The kernel's.
  Shape result_shape;  // The kernel's first, for profiles.
  Region region;

  // Its addresses in the plan: the shared scratch, the kernel's inputs and outputs, then the ports.
  int first_address = 0;
  int input_count = 0;
  int output_count = 0;

  BufferIds reads;
  BufferIds writes;
  // Pairs of a written and a read buffer that may be the same memory, if nothing reads it later.
  std::vector<std::pair<int, int>> in_place;

  int origin = -1;     // The graph's node that the kernel, or the region's last op, came from.
  double cost_ns = 0;  // A rough time on one core.
  int64_t bytes = 0;   // Read and written.
  int threads = 1;     // The most that may take part, however many there are.
};

struct Range {
  int begin;
  int end;
  int size() const { return end - begin; }
};

// Steps that one thread runs in order, though each may share out its loops. The caller runs its own
// tasks one after another. Any other starts as soon as all that it waits for is done.
struct Task {
  static constexpr double kCaller = -1;
  bool on_caller() const { return seat == kCaller; }

  Range steps;
  double seat = kCaller;  // Where in the team it should run, from 0 to below 1.
  int waits = 0;          // How many tasks have it among their followers.
  std::vector<int> followers;
};

struct CpuExecutable final : runtime::Executable {
  std::unique_ptr<runtime::Execution> NewExecution() const override;
  runtime::Profile Measure(const ops::Buffers& given, double seconds) const override;

  absl::Span<const Step> StepsIn(Range range) const {
    return absl::MakeSpan(steps).subspan(range.begin, range.size());
  }
  bool branches() const { return tasks.size() > waves.size(); }

  std::vector<Step> steps;  // In an order in which one thread can run them.
  std::vector<Task> tasks;
  // A wave is one of the caller's tasks, and those that are meant to run beside it. They share no
  // memory. A run knows nothing of waves, and does not stop between them.
  std::vector<Range> waves;

  std::vector<Buffer> buffers;
  std::vector<Address> addresses;
  std::vector<Tensor> constants;
  int64_t thread_scratch_bytes = 0;
  bool uses_threads = false;
};

}  // namespace flatgrad::cpu
