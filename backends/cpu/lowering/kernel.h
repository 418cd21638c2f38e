// A primitive as the CPU runs it, for operands of known layouts.
#pragma once

#include <functional>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/program.h"

namespace flatgrad::cpu {

using ops::Form;
using ops::Id;
using ops::Ids;
using ops::Layout;
using ops::Program;

// All that is known when a kernel is made.
struct KernelSpec {
  std::vector<Layout> inputs;
  ops::Types outputs;        // Dense. At least one is wanted and not empty.
  std::vector<bool> wanted;  // An output that nobody reads has a null buffer.

  ops::Types input_types() const { return {inputs.begin(), inputs.end()}; }
};

// All that changes from run to run.
struct KernelCall : ops::Buffers {
  std::byte* scratch;  // Needs::scratch_bytes, 64-byte aligned and uninitialised.
  const kernels::Workers& workers;
  const kernels::Epilogue* epilogue;  // Null if there is none.
  const ops::RunControl& control;
};

struct Kernel {
  // Allocates nothing and keeps no state, since threads share it. It may refuse (refusal.h), for
  // example a bad index, but stays within its buffers whatever they hold.
  std::function<void(const KernelCall&)> run;
  kernels::Needs needs;
};

// Kernels over fewer elements than this are not worth spreading over threads.
inline constexpr int64_t kMinSplitElements = int64_t{1} << 15;

// For a primitive whose reference loop is fast as it is, and can Fill any range of `count` items.
template <typename P>
Kernel InRanges(const P& primitive, const KernelSpec& spec, int64_t count, int64_t grain,
                bool splits) {
  const auto run = [=, inputs = spec.input_types(),
                    outputs = spec.outputs](const KernelCall& call) {
    call.workers.ForRanges(count, grain, [&](int64_t begin, int64_t end, std::byte*) {
      primitive.Fill({call, inputs, outputs, call.control}, begin, end);
    });
  };
  return {run, {.splits = splits}};
}

}  // namespace flatgrad::cpu
