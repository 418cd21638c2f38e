#include "runtime/execute/flow/iteration.h"

#include <cstring>

namespace flatgrad::runtime {
namespace {

// A loop counts the iterations of those inside it too, or nested ones would multiply their limits.
// While it runs, nothing else starts on its thread, since parallel work is isolated.
thread_local int64_t iterations_begun = 0;

template <typename T>
T ScalarIn(const Var& value) {
  return *reinterpret_cast<const T*>(value.data());
}

}  // namespace

// The steps of RunLoop, on a machine.
class Iteration::Steps {
 public:
  Steps(const Iteration& iteration, Machine& machine, VarSpan scanned, int64_t limit,
        const Mask& wanted)
      : iteration_(iteration),
        loop_(iteration.loop_),
        machine_(machine),
        limit_(limit),
        wanted_(wanted) {
    for (const Var& whole : scanned) scanned_.push_back(machine.Unstack(whole));
  }

  Var Counter(int64_t index) {
    Var counter = machine_.pool().Uninitialized(*counter_type_);
    std::memcpy(counter.data(), &index, sizeof(index));
    return counter;
  }

  // After the first iteration, the condition has run with the body.
  bool GoesOn(int64_t index, const Vars& arguments) {
    if (loop_.has_cond()) {
      if (index == 0) RunCondition(arguments);
      if (!ScalarIn<bool>(results_.back())) return false;
    }
    CheckIteration(machine_.control(), begun_++ - begun_before_);
    return true;
  }

  Var Row(size_t which, int64_t index) {
    const int64_t size = scanned_[which].whole.type().shape[0];
    if (index >= size) Refuse("index ", index, " is out of range for an axis of size ", size);
    return machine_.Row(scanned_[which], index);
  }

  // At the limit the condition must not run: it may index by the counter.
  Vars& Body(int64_t index, const Vars& arguments) {
    machine_.Call(index + 1 < limit_ ? body_then_cond_ : body_, arguments, results_);
    return results_;
  }

  void Collect(size_t which, Var row, std::vector<Var>& rows) const {
    if (!wanted_[loop_.carried + which]) return;
    if (!rows.empty() && &row.type() != &rows[0].type()) {
      Refuse("a collected result is ", ToString(row.type()), ", but was ", ToString(rows[0].type()),
             " before. To keep values of different shapes, carry a list.");
    }
    rows.push_back(std::move(row));
  }

  Var Stack(size_t /*which*/, VarSpan rows) { return machine_.Stack(rows); }

 private:
  Runner& RunnerOf(size_t routine) { return machine_.RunnerOf(iteration_.routine(routine)); }

  void RunCondition(Vars arguments) {
    Var* const rows = arguments.data() + loop_.first_carried() + loop_.carried;
    if (loop_.scanned > 0) arguments.erase(rows, rows + loop_.scanned);
    machine_.Call(RunnerOf(kCond), arguments, results_);
  }

  const Iteration& iteration_;
  const Loop& loop_;
  Machine& machine_;
  const int64_t limit_;
  const Mask& wanted_;
  Runner& body_ = RunnerOf(kBody);
  Runner& body_then_cond_ = RunnerOf(loop_.has_cond() ? kBodyThenCond : kBody);
  const VarType* counter_type_ = loop_.counter ? &machine_.pool().Intern({kInt64, {}}) : nullptr;
  int64_t& begun_ = iterations_begun;
  const int64_t begun_before_ = begun_;
  absl::InlinedVector<Machine::Rows, 4> scanned_;
  Vars results_;
};

Vars Iteration::Run(Machine& machine, VarSpan operands, const Mask& wanted) const {
  const int64_t limit = ScalarIn<int64_t>(operands.back());
  // A counted loop that is too long need not start.
  if (!loop_.has_cond() && limit > 0) CheckIteration(machine.control(), limit - 1);
  Steps steps(*this, machine, operands.subspan(loop_.carried, loop_.scanned), limit, wanted);
  return RunLoop(loop_, limit, Vars(operands.begin(), operands.end() - 1), steps);
}

}  // namespace flatgrad::runtime
