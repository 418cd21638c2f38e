// What a device must offer to run programs: five calls. Internal; concurrent callers share a back
// end and its executables, and a failure is refused (refusal.h).
#pragma once

#include <memory>

#include "runtime/compile/liveness.h"
#include "runtime/compile/profile.h"

namespace flatgrad::runtime {

class ProgramBuilder;

// How a run refuses: with the origin of the line that failed, which the caller turns into a name.
struct LineRefusal {
  int origin;
  absl::Status status;
};

// Working memory for one run at a time, of any executable of one back end. A run enlarges what is
// too small for it, and leaves nothing there that a later run needs.
struct Workspace {
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = 0;
  };

  Block arena;    // For intermediate values.
  Block scratch;  // For its threads.
};

// What else an executable needs for one run at a time. It is small, since every plan keeps some.
class Execution {
 public:
  virtual ~Execution() = default;

  // Starts a run on memory of the program's types, all of which must last until Wait returns.
  // Either may throw a LineRefusal, and any other exception of a reference loop passes through
  // them.
  virtual void Run(const ops::Buffers& buffers, Workspace& workspace,
                   const ops::RunControl& control) = 0;
  virtual void Wait() {}  // For a device that works while its caller goes on.
};

// A program that is ready to run. It never changes, and must outlive its executions.
struct Executable {
  virtual ~Executable() = default;

  virtual std::unique_ptr<Execution> NewExecution() const = 0;
  // Runs for about `seconds`. A back end that cannot time its steps lists none.
  virtual Profile Measure(const ops::Buffers& /*buffers*/, double /*seconds*/) const { return {}; }

  // All the tensors of one run. Nothing here may depend on the number of threads, so that a limit
  // on memory chooses the same sums for any number.
  int64_t bytes() const { return given_bytes + arena_bytes; }

  int64_t given_bytes = 0;  // Inputs, constants and outputs.
  int64_t arena_bytes = 0;  // Intermediate values.
  double flops = 0;         // Of its primitives.
};

// What a back end aims at, where it has a choice.
enum class Aim : uint8_t { kLeastTime, kLeastMemory };

class Backend {
 public:
  virtual ~Backend() = default;

  // Whether it has a way of its own to run a primitive whose first operand has this dtype. If not,
  // a fused one gives way to its op's definition, and any other runs its reference loop on the
  // host.
  virtual bool Supports(const ops::Primitive& primitive, DType dtype) const = 0;

  // The dtype to which it may round the operands of float32 products, whose sums stay float32.
  virtual DType precision() const { return kFloat32; }

  // Adds a primitive that it supports to a program, in the form that suits it: with its own
  // layouts, packed weights and algorithms. Returns the results.
  virtual Ids Rewrite(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
                      ProgramBuilder& builder) const = 0;

  // Each output shows the whole of a different computed value. The program need not outlive this.
  virtual std::unique_ptr<Executable> Compile(const Program& program, absl::Span<const Id> outputs,
                                              const KnownValues& known, Aim aim) const = 0;

  // Room for a result, and a copy of one that the host can read and keep.
  virtual Tensor Allocate(const TensorType& type) const { return Tensor::Uninitialized(type); }
  virtual Tensor Copy(const Tensor& result) const { return result.Clone(); }
};

// The back end of the machine itself. backends/cpu defines this. It keeps to float32 where a
// narrower precision would be no faster.
const Backend& HostBackend(DType precision = kFloat32);

}  // namespace flatgrad::runtime
