// A primitive with a kernel of its own: a product, a convolution, a gather. An op's expansion
// checks the operands, works out the result's type and calls Emit (emit.h). Element-wise maths,
// reductions and views are built in, since the compiler fuses and rewrites them.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <vector>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/workers.h"
#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad::ops {

// How an operand lies in memory. Strides count elements. They may be 0 or negative, and mean
// nothing on an axis of size 1.
struct Layout {
  DType dtype = kFloat32;
  Shape shape;
  Ints strides;

  int64_t size() const { return ElementCount(shape); }
  bool IsDense() const;
};

struct Primitive;

// All that is known when a kernel is made.
struct KernelSpec {
  std::vector<Layout> inputs;
  std::vector<TensorType> outputs;  // Dense. At least one is wanted and not empty.
  std::vector<bool> wanted;         // An output that nobody reads has no buffer.
  const Attrs& attrs;
  const Primitive* primitive = nullptr;  // One that has state is a struct derived from this.
};

// How the caller bounds a run.
struct RunControl {
  const std::atomic<bool>* cancelled = nullptr;  // Any thread may set it.
  int64_t max_iterations = 0;                    // Of any loop, with those inside; 0 is no limit.

  void RefuseIfCancelled() const;
};

// All that changes from run to run. Pointers are aligned to their elements only.
struct KernelCall {
  const std::byte* const* inputs;
  std::byte* const* outputs;  // Uninitialised; null if not wanted. No input overlaps one.
  std::byte* scratch;         // Kernel::scratch_bytes, 64-byte aligned and uninitialised.
  const kernels::Workers& workers;
  const kernels::Epilogue* epilogue;  // Null if there is none.
  const RunControl& control;

  template <typename T>
  const T* input(int index) const {
    return reinterpret_cast<const T*>(inputs[index]);
  }
  template <typename T>
  T* output(int index) const {
    return reinterpret_cast<T*>(outputs[index]);
  }
};

struct Kernel {
  // Allocates nothing and keeps no state, since threads share it. It may refuse (refusal.h), for
  // example a bad index, but stays within its buffers whatever they hold.
  std::function<void(const KernelCall&)> run;
  int64_t scratch_bytes = 0;         // Shared by all threads during one call.
  int64_t thread_scratch_bytes = 0;  // For each body of Workers::For.
  double flops = 0;                  // With the bytes moved, this estimates the kernel's time.
  bool splits = false;               // Whether `run` spreads its work over the workers.
  int64_t epilogue_parts = 0;        // If not 0, the kernel hands output 0 to an epilogue.
};

// One constant for each primitive; its address is its identity.
struct Primitive {
  const char* name;
  Kernel (*make_kernel)(const KernelSpec& spec);
  // Whether the kernel reads operand `index` in a layout that is not dense. Others are copied
  // first.
  bool (*takes_layout)(int index, const Layout& layout, const Attrs& attrs) = nullptr;
  // Plain loops for the reference evaluator, which fill zeroed outputs. A tuned kernel needs them
  // as its oracle. Without them the evaluator runs the kernel, on one thread.
  void (*reference)(absl::Span<const Tensor> inputs, const Attrs& attrs,
                    absl::Span<Tensor> outputs) = nullptr;
};

}  // namespace flatgrad::ops
