// Runs a program while it is being built, as far as its ops need values, and makes a plan of it.
// Each such run becomes a stage (stage.h), and keeps what the rest of the graph will read.
// Internal; every call may refuse.
#pragma once

#include <map>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "runtime/compile/compile.h"
#include "runtime/compile/fold_constants.h"
#include "runtime/compile/stage.h"

namespace flatgrad::ops {
class Tracer;
}

namespace flatgrad::runtime {

class Stager {
 public:
  using Inputs = absl::FunctionRef<absl::Span<const Tensor>()>;
  // The program is not the one that the finished stages came from. Not a refusal, so that no op
  // takes it for its own.
  struct Diverged {};

  // `inputs` is called only if a value needs them. The stages that are `done` have left their
  // results in `memory`, and do not run again. All must outlive this.
  Stager(const Recipe& recipe, Inputs inputs, RunMemory& memory,
         absl::Span<const Plan::EarlyStage> done, const ops::RunControl& control);

  // It says which values are still to be read, and must live for as long as it expands.
  void Watch(const ops::Tracer& tracer) { tracer_ = &tracer; }
  ConstantFolder& folder() { return folder_; }

  // The elements of a dense value, which become a guard unless it is constant. Its line has not
  // run.
  Tensor Read(const Program& program, Id root);
  // The same for the only result of a line, if `call` on that line's operands gives it as the last
  // of `count` results. Supply then says which values the others are.
  Tensor Read(const Program& program, Id root, OpenCall call, size_t count);
  void Supply(const Program& program, absl::Span<const Id> results);

  bool HasRun(int line) const { return has_run_.contains(line); }

  // Adds a stage whose first results are the `early` outputs, and which keeps just what the `late`
  // ones read of its lines. All are as for Finish.
  void Pause(const Program& program, absl::Span<const Id> early, absl::Span<const Id> late);

  // Each output shows the whole of a different value, whose line has not run.
  Plan Finish(const Program& program, absl::Span<const Id> outputs) &&;

 private:
  std::vector<Id> ChooseKept(const Program& program, absl::Span<const int> lines,
                             absl::Span<const Id> wanted, absl::flat_hash_set<Id>& needed) const;
  void Compute(const Program& program, std::vector<Id> wanted, bool has_guard);
  Plan Compile(const Program& program, absl::Span<const Id> outputs, bool is_whole);
  OperandSource SourceOf(const Program& program, Id root) const;
  int TakeSlot(int64_t bytes);
  void FreeSlot(int slot) { free_slots_.emplace(slot_bytes_[slot], slot); }
  bool Replays(absl::Span<const Id> values);
  void Run(Stage stage, bool has_guard);

  const Recipe& recipe_;
  const Inputs inputs_;
  RunMemory& memory_;
  const absl::Span<const Plan::EarlyStage> done_;
  const ops::RunControl control_;
  const ops::Tracer* tracer_ = nullptr;
  ConstantFolder folder_;

  std::vector<std::pair<int, Tensor>> input_guards_;
  std::vector<Plan::EarlyStage> stages_;
  absl::flat_hash_set<int> has_run_;
  std::map<Id, int> slots_;          // Of the dense values that are at hand.
  std::vector<int64_t> slot_bytes_;  // The most that each has held.
  std::multimap<int64_t, int> free_slots_;
  std::vector<int> unsupplied_;  // The slots of the latest call's results.
};

}  // namespace flatgrad::runtime
