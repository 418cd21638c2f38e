// What a device must offer to run programs: five calls. Internal; concurrent callers share a back
// end and its executables, and a failure is refused (refusal.h).
#pragma once

#include <memory>
#include <optional>
#include <string>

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
    // Lets go of what is too small before `allocate` gives more.
    void Reserve(int64_t wanted, const auto& allocate) {
      if (bytes >= wanted) return;
      *this = {};
      *this = {allocate(), wanted};
    }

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

  // Starts a run on the device's memory, of the program's types, all of which must last until Wait
  // returns. Either may throw a LineRefusal, and any other exception of a reference loop passes
  // through them.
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
  int largest_origin = -1;  // The node to name if a device has no room for a run.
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
  // It may throw a LineRefusal.
  virtual std::unique_ptr<Executable> Compile(const Program& program, absl::Span<const Id> outputs,
                                              const KnownValues& known, Aim aim) const = 0;

  // Allocates and copies the memory that its executables work on. Null for the host's own.
  virtual const Device* device() const { return nullptr; }
};

// To what the operands of float32 products may be rounded. A back end keeps to float32 where that
// would be no faster.
enum class Precision : uint8_t { kFull, kTf32, kBrainFloat };

// The back end of the machine itself. backends/cpu defines this.
const Backend& HostBackend(Precision precision = Precision::kFull);

// That of an NVIDIA GPU, which backends/cuda defines. With no index, each of the processes that
// `mpirun` has started on a machine takes its own. Refuses a GPU that is not there.
const Backend& CudaBackend(std::optional<int> index, Precision precision = Precision::kFull);
// Adds a folder in which CUDA's libraries are sought, if the system's search does not find them.
void AddCudaFolder(std::string folder);

}  // namespace flatgrad::runtime
