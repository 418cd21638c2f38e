#include "runtime/execute/flow/machine.h"

#include <algorithm>
#include <limits>

#include "graph/elements.h"
#include "runtime/execute/flow/var_patch.h"

namespace flatgrad::runtime {

// One walk back along the tape, and the gradients that have reached each slot.
class Machine::Sweep {
 public:
  Sweep(Machine& machine, int32_t first_slot) : machine_(machine), first_slot_(first_slot) {
    if (!machine.spare_sums_.empty()) {
      sums_ = std::move(machine.spare_sums_.back());
      machine.spare_sums_.pop_back();
    }
    sums_.resize(machine.next_slot_ - first_slot);
  }

  void Set(const Var& value, Var gradient) {
    if (!gradient || !Tracks(value)) return;
    FLATGRAD_CHECK(!SumOf(value));
    if (gradient.type().shape != value.type().shape) {
      Refuse("the upstream gradient is ", ToString(gradient.type()), ", but its output is ",
             ToString(value.type()), ". They must have one shape.");
    }
    SumOf(value) = std::move(gradient);
  }

  void WalkBackTo(size_t first_entry) {
    size_t operands_end = machine_.operands_.size();
    int32_t slots_end = machine_.next_slot_;
    for (size_t index = machine_.tape_.size(); index-- > first_entry;) {
      const Entry entry = machine_.tape_[index];  // Copies, since the tape may grow.
      operands_.assign(machine_.operands_.data() + entry.first_operand,
                       machine_.operands_.data() + operands_end);
      BringBackPatched(entry.first_operand);
      if (machine_.open_tapes_ == 0) machine_.operands_.resize(entry.first_operand);
      const absl::Span<Var> upstreams = absl::MakeSpan(sums_).subspan(
          entry.first_slot - first_slot_, slots_end - entry.first_slot);
      if (std::ranges::any_of(upstreams, &Var::operator bool)) Undo(entry, upstreams);
      std::ranges::fill(upstreams, Var());
      operands_end = entry.first_operand;
      slots_end = entry.first_slot;
    }
  }

  Vars Finish(VarSpan values) && {
    Vars gradients;
    for (const Var& value : values) gradients.push_back(Tracks(value) ? SumOf(value) : Var());
    sums_.clear();
    machine_.spare_sums_.push_back(std::move(sums_));
    return gradients;
  }

 private:
  bool Tracks(const Var& value) const { return value.slot() >= first_slot_; }
  Var& SumOf(const Var& value) { return sums_[value.slot() - first_slot_]; }

  void BringBackPatched(size_t first_operand) {
    std::vector<Patch>& patches = machine_.patches_;
    for (; !patches.empty() && patches.back().operand >= first_operand; patches.pop_back()) {
      Patch& patch = patches.back();
      Var& operand = operands_[patch.operand - first_operand];
      const int32_t slot = operand.slot();
      operand = Patched(machine_.pool_, std::move(patch.newer), patch.changes);
      operand.set_slot(slot);
      if (patch.earlier >= 0) patches[patch.earlier].newer = operand;
    }
  }

  void Undo(const Entry& entry, VarSpan upstreams) {
    if (entry.kind == Entry::kCall) return UndoCall(*entry.runner, upstreams);
    if (entry.kind == Entry::kAlias) return Set(operands_[0], upstreams[0]);
    if (entry.kind == Entry::kUnstack) return Set(operands_[0], machine_.Stack(upstreams));
    const Rows rows = machine_.Unstack(upstreams[0]);
    for (int64_t row = 0; row < std::ssize(operands_); ++row) {
      Set(operands_[row], machine_.Row(rows, row));
    }
  }

  void UndoCall(Runner& runner, VarSpan upstreams) {
    machine_.control_.RefuseIfCancelled();
    const size_t count = operands_.size();
    wanted_.resize(count);
    gradients_.resize(count);
    for (size_t index = 0; index < count; ++index) {
      wanted_[index] = Tracks(operands_[index]);
      if (wanted_[index]) gradients_[index] = std::move(SumOf(operands_[index]));
    }
    machine_.CallPartner(runner, operands_, upstreams, wanted_, gradients_);
    for (size_t index = 0; index < count; ++index) {
      if (wanted_[index]) SumOf(operands_[index]) = std::move(gradients_[index]);
    }
  }

  Machine& machine_;
  const int32_t first_slot_;
  std::vector<Var> sums_;
  Vars operands_;  // Of the present entry.
  Mask wanted_;
  Vars gradients_;
};

Var Machine::Operand(size_t index, const TensorType& type, const std::byte* data) {
  if (index >= operand_types_.size()) operand_types_.resize(index + 1);
  const VarType*& known = operand_types_[index];
  if (known == nullptr || *known != type) known = &pool_.Intern(type);
  return pool_.Borrow(*known, data);
}

Runner& Machine::RunnerOf(Routine& routine) {
  for (const auto& [known, runner] : runners_) {
    if (known == &routine) return *runner;
  }
  return *runners_.emplace_back(&routine, std::make_unique<Runner>(routine, pool_)).second;
}

int32_t Machine::NewSlots(int64_t count) {
  if (count > std::numeric_limits<int32_t>::max() - next_slot_) {
    RefuseWith(absl::StatusCode::kResourceExhausted, "the loop is too long to differentiate");
  }
  return std::exchange(next_slot_, next_slot_ + static_cast<int32_t>(count));
}

int32_t Machine::Record(Entry::Kind kind, Runner* runner, VarSpan operands, int64_t count) {
  if (open_tapes_ == 0 || std::ranges::none_of(operands, &Var::slot)) return 0;
  tape_.push_back({runner, operands_.size(), NewSlots(count), kind});
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  return tape_.back().first_slot;
}

void Machine::Call(Runner& runner, VarSpan operands, Vars& results) {
  runner.Call(operands, results, control_);
  int32_t slot = Record(Entry::kCall, &runner, operands, std::ssize(results));
  if (slot == 0) return;
  for (Var& result : results) {
    if (result.type().has_gradient) result.set_slot(slot);
    ++slot;
  }
}

void Machine::Iterate(Runner& runner, VarSpan operands, Vars& results, Carried& carried) {
  if (open_tapes_ == 0) return runner.Call(operands, results, control_, /*gives_up=*/true);
  const size_t first_operand = operands_.size();
  Call(runner, operands, results);
  // A walk back that is itself on a tape would keep every value that it brings back.
  if (open_tapes_ > 1) return;
  carried.patches.resize(carried.count, -1);
  for (size_t index = 0; index < carried.count; ++index) {
    const int64_t earlier = std::exchange(carried.patches[index], -1);
    if (operands_.size() == first_operand) continue;  // Nothing was recorded.
    const size_t place = first_operand + carried.first + index;
    Var& older = operands_[place];
    Var changes = ChangesBetween(pool_, older, results[index], changed_blocks_);
    if (!changes) continue;
    const int32_t slot = older.slot();
    older = pool_.Borrow(older.type(), nullptr);
    older.set_slot(slot);
    if (earlier >= 0) patches_[earlier].newer = {};
    carried.patches[index] = std::ssize(patches_);
    patches_.push_back({place, std::move(changes), results[index], earlier});
  }
}

void Machine::CallPartner(Runner& runner, VarSpan operands, VarSpan upstreams, const Mask& wanted,
                          Vars& gradients) {
  if (std::ranges::find(wanted, true) == wanted.end()) return;
  key_.assign(operands.size() + upstreams.size(), Routine::kSkipped);
  arguments_.assign(operands.begin(), operands.end());
  for (size_t index = 0; index < upstreams.size(); ++index) {
    if (!upstreams[index]) continue;
    key_[operands.size() + index] = Routine::kUpstream;
    arguments_.push_back(upstreams[index]);
  }
  for (size_t index = 0; index < operands.size(); ++index) {
    if (!wanted[index]) continue;
    key_[index] = gradients[index] ? Routine::kSummed : Routine::kWanted;
    if (gradients[index]) arguments_.push_back(gradients[index]);
  }
  Call(runner.Partner(key_, operands.size()), arguments_, results_);
  arguments_.resize(0);
  size_t next = 0;
  for (size_t index = 0; index < operands.size(); ++index) {
    if (!wanted[index]) continue;
    Var& result = results_[next++];
    if (result.type().has_gradient) gradients[index] = std::move(result);
  }
}

Machine::Rows Machine::Unstack(const Var& whole) {
  const Shape& shape = whole.type().shape;
  return {whole, &pool_.Intern({whole.type().dtype, {shape.begin() + 1, shape.end()}}),
          Record(Entry::kUnstack, nullptr, {&whole, 1}, shape[0])};
}

Var Machine::Row(const Rows& rows, int64_t index) {
  Var row = pool_.Part(rows.whole, *rows.type, index * rows.type->byte_count);
  if (rows.first_slot != 0) row.set_slot(rows.first_slot + static_cast<int32_t>(index));
  return row;
}

Var Machine::Stack(VarSpan rows) {
  const Var* present = std::ranges::find_if(rows, &Var::operator bool);
  if (present == rows.end()) return {};
  const int64_t row_bytes = present->type().byte_count;
  Var whole = pool_.Uninitialized(pool_.Intern(Stacked(present->type(), std::ssize(rows))));
  std::byte* to = whole.data();
  for (const Var& row : rows) {
    to = row ? std::copy_n(row.data(), row_bytes, to) : std::fill_n(to, row_bytes, std::byte{0});
  }
  whole.set_slot(Record(Entry::kStack, nullptr, rows, 1));
  return whole;
}

Vars Machine::Gradients(absl::FunctionRef<Vars(VarSpan)> function, VarSpan inputs,
                        VarSpan upstreams, const Mask& wanted) {
  const int32_t first_slot = next_slot_;
  ++open_tapes_;
  Vars operands(inputs.begin(), inputs.end());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Var& input = inputs[index];
    if (!wanted[index] || !input || !input.type().has_gradient) continue;
    operands[index] = pool_.Part(input, input.type(), 0);
    // On the tape even if no outer one tracks the input, so that entries cover every slot.
    tape_.push_back({nullptr, operands_.size(), NewSlots(1), Entry::kAlias});
    operands_.push_back(input);
    operands[index].set_slot(tape_.back().first_slot);
  }
  const size_t first_entry = tape_.size();
  const Vars outputs = function(operands);
  --open_tapes_;

  Sweep sweep(*this, first_slot);
  for (size_t index = 0; index < upstreams.size(); ++index) {
    sweep.Set(outputs[index], upstreams[index]);
  }
  sweep.WalkBackTo(first_entry);
  if (open_tapes_ == 0) {
    tape_.clear();
    operands_.clear();
    next_slot_ = 1;
  }
  return std::move(sweep).Finish(operands);
}

}  // namespace flatgrad::runtime
