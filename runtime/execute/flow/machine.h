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

  // The operands of a loop's body that its first results replace.
  struct Carried {
    size_t first;
    size_t count;
    Ints patches;  // For each, the latest in `patches_`, or -1. The machine keeps these.
  };

  void set_control(const ops::RunControl& control) { control_ = control; }
  const ops::RunControl& control() const { return control_; }
  VarPool& pool() { return pool_; }
  // Memory outside the pool. It is quickest if operand `index` had the same type the last time.
  Var Operand(size_t index, const TensorType& type, const std::byte* data);
  Runner& RunnerOf(Routine& routine);

  void Call(Runner& runner, VarSpan operands, Vars& results);
  // A call of a loop's body. It may update a carried array in place. On a tape it keeps, of a large
  // one that changed little, only the parts that did.
  void Iterate(Runner& runner, VarSpan operands, Vars& results, Carried& carried);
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
  // How to get an operand on the tape back from the result that replaced it.
  struct Patch {
    size_t operand;   // In `operands_`, where only its type and slot are left.
    Var changes;      // See var_patch.h.
    Var newer;        // Null until the next patch has brought it back, if there is one.
    int64_t earlier;  // The patch whose `newer` this one brings back, or -1.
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
  std::vector<Patch> patches_;
  std::vector<int64_t> changed_blocks_;
  std::vector<std::vector<Var>> spare_sums_;  // For sweeps, so that a warm one allocates nothing.
  std::string key_;
  Vars arguments_;
  Vars results_;
};

}  // namespace flatgrad::runtime
