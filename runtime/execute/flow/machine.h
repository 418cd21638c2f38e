// Runs branches and loops, and differentiates them as they run. One thread at a time. Internal.
//
// This is ops::Tracer again, one level up. Its tape lists whole calls of routines, in the order
// that the data chose, and walking it backwards calls each routine's partner. That walk can be on a
// tape as well, which gives every order. Nothing here depends on a trip count or on shapes staying
// the same, and time and memory are linear in the number of calls.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/execute/flow/runner.h"

namespace flatgrad::runtime {

using Mask = absl::InlinedVector<bool, 32>;

// After a refusal, a machine must not be used again.
class Machine {
 public:
  // The slices of a value along its first axis.
  struct Rows {
    Var whole;
    const VarType* type;
    int32_t first_slot;
  };

  void set_control(const ops::RunControl& control) { control_ = control; }
  const ops::RunControl& control() const { return control_; }
  VarPool& pool() { return pool_; }
  // Memory outside the pool. It is quickest if operand `index` had the same type the last time.
  Var Operand(size_t index, const TensorType& type, const std::byte* data);
  Runner& RunnerOf(Routine& routine);

  void Call(Runner& runner, VarSpan operands, Vars& results);
  // Adds to the `gradients` that are `wanted`, which have the operands' order.
  void CallPartner(Runner& runner, VarSpan operands, VarSpan upstreams, const Mask& wanted,
                   Vars& gradients);

  // Only Call may read a Var that something else reads too, since only it adds gradients up.
  Rows Unstack(const Var& whole);
  Var Row(const Rows& rows, int64_t index);
  Var Stack(VarSpan rows);  // They have one type, or are null.

  // The `wanted` gradients of `function` at `inputs`, given an upstream or null for each result.
  Vars Gradients(absl::FunctionRef<Vars(VarSpan)> function, VarSpan inputs, VarSpan upstreams,
                 const Mask& wanted);

 private:
  struct Entry {
    enum Kind : uint8_t { kCall, kAlias, kUnstack, kStack };
    Runner* runner;
    size_t first_operand;  // In `operands_`. The next entry's are right after them.
    int32_t first_slot;    // Of its results, which have consecutive ones.
    Kind kind;
  };
  class Sweep;

  // The first of `count` new slots, or 0 if the entry need not be on the tape.
  int32_t Record(Entry::Kind kind, Runner* runner, VarSpan operands, int64_t count);
  int32_t NewSlots(int64_t count);

  VarPool pool_;  // First, so that it outlives every Var here.
  ops::RunControl control_;
  std::vector<const VarType*> operand_types_;
  std::vector<std::pair<const Routine*, std::unique_ptr<Runner>>> runners_;

  int open_tapes_ = 0;
  int32_t next_slot_ = 1;
  std::vector<Entry> tape_;
  std::vector<Var> operands_;
  std::vector<std::vector<Var>> spare_sums_;  // For sweeps, so that a warm one allocates nothing.
  std::string key_;
  Vars arguments_;
  Vars results_;
};

}  // namespace flatgrad::runtime
