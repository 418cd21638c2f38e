// An executable, with the inputs for which it is right. Internal.
#pragma once

#include <memory>
#include <vector>

#include "graph/graph.h"
#include "runtime/compile/transfers.h"

namespace flatgrad::runtime {

struct Stage;  // stage.h

// Where a run finds an operand.
struct OperandSource {
  enum Kind : uint8_t { kFed, kSlot, kConstant };
  Kind kind;
  int index;
  int64_t offset_bytes = 0;

  bool operator==(const OperandSource&) const = default;
};

// An output that takes the memory of an input of its size.
struct Donation {
  int output;
  int input;

  bool operator==(const Donation&) const = default;
};

// Memory that is freed with the last plan that has it.
struct Burden {
  const void* identity;
  int64_t bytes;
};

// It never changes, and any number of runs share it.
struct Plan {
  struct EarlyStage {
    std::shared_ptr<const Stage> stage;  // Plans that differ only later share it.
    Tensor guard;                        // What it gave, if that decided a shape.
  };

  std::shared_ptr<const Graph> graph;  // Names the origins.
  const Backend* backend;
  std::unique_ptr<const Executable> executable;

  ops::Types input_types;
  ops::Types output_types;

  // Inputs that decided a shape. The plan holds only while they are as they were.
  std::vector<std::pair<int, Tensor>> input_guards;
  // What runs before the executable, which holds only if each gives its guard again.
  std::vector<EarlyStage> stages;
  std::vector<OperandSource> sources;  // Of the executable's inputs, unless they are the fed ones.
  std::vector<Tensor> constants;  // For its sources, and to keep them in the store for later plans.

  std::vector<Donation> donations;  // Those that the executable allows.
  std::vector<Burden> burdens;
  int64_t working_bytes = 0;  // What it needs of a RunMemory.
};

// What one run at a time works in, whatever its plan. It only grows.
struct RunMemory {
  // Puts the inputs' addresses, as the back end's executables see them, in `fed`.
  void Feed(const Backend& backend, absl::Span<const Tensor> inputs);
  // At least so many bytes, with no contents.
  std::byte* ReserveSlot(const Backend& backend, size_t slot, int64_t bytes);
  const std::byte* SlotAddress(size_t slot) const;
  int64_t bytes() const;  // But for the threads' scratch.
  // The addresses of a plan's sources.
  const std::byte* const* Gather(const Plan& plan, const std::byte* const* given);

  Workspace workspace;
  std::vector<Tensor> slots;  // For the values that pass between stages.
  Transfers transfers;
  // Kept here so that a warm run allocates nothing.
  std::vector<const std::byte*> fed;
  std::vector<const std::byte*> gathered;
  std::vector<std::byte*> outputs;
};

// Runs a plan's executable again and again. One thread at a time. A refusal names its node.
class PlanRun {
 public:
  explicit PlanRun(const Plan& plan);  // The plan must outlive this.

  // The inputs have the plan's types, and outputs that have theirs are reused, so a warm run
  // allocates nothing. Any other is replaced by one that lies where it did. Only the `shared`
  // outputs are the memory of inputs. Where the plan does not allow that, it reads a copy of the
  // input.
  void Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs, RunMemory& memory,
           const ops::RunControl& control, absl::Span<const Donation> shared = {});
  // The same on the device's memory, of the plan's types, of which only the plan's own donations
  // are shared.
  void Run(const ops::Buffers& buffers, RunMemory& memory, const ops::RunControl& control);

 private:
  void Run(const ops::Buffers& buffers, RunMemory& memory, const ops::RunControl& control,
           const auto& before_waiting);

  const Plan& plan_;
  std::unique_ptr<Execution> execution_;
};

[[noreturn]] void RefuseInUsersNames(const Plan& plan, const LineRefusal& line);

// Times the steps of a plan's executable, on the memory of its latest run, for about `seconds`.
Profile MeasureLatestRun(const Plan& plan, RunMemory& memory, double seconds);

}  // namespace flatgrad::runtime
