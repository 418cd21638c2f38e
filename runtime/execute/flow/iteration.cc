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

Var Counter(Machine& machine, const VarType& type, int64_t index) {
  Var counter = machine.pool().Uninitialized(type);
  std::memcpy(counter.data(), &index, sizeof(index));
  return counter;
}

Var CheckedRow(Machine& machine, const Machine::Rows& rows, int64_t index) {
  const int64_t size = rows.whole.type().shape[0];
  if (index >= size) Refuse("index ", index, " is out of range for an axis of size ", size);
  return machine.Row(rows, index);
}

void Collect(Var row, std::vector<Var>& rows) {
  if (!rows.empty() && &row.type() != &rows[0].type()) {
    Refuse("a collected result is ", ToString(row.type()), ", but was ", ToString(rows[0].type()),
           " before. To keep values of different shapes, carry a list.");
  }
  rows.push_back(std::move(row));
}

}  // namespace

void CheckIteration(const ops::RunControl& control, int64_t index) {
  if (control.cancelled != nullptr) control.RefuseIfCancelled();
  if (control.max_iterations == 0 || index < control.max_iterations) return;
  RefuseWith(absl::StatusCode::kResourceExhausted,
             absl::StrCat("the loop does not end within the limit of ", control.max_iterations,
                          " iterations. If it should take more, raise --max-iterations."));
}

void RefuseInIteration(int64_t index, const Refusal& refusal) {
  throw Refusal{Within(absl::StrCat("iteration ", index), refusal.status)};
}

bool Iteration::Starts(Machine& machine, Vars arguments) const {
  Var* const rows = arguments.data() + (counts_.counter ? 1 : 0) + counts_.carried;
  if (counts_.scanned > 0) arguments.erase(rows, rows + counts_.scanned);
  Vars results;
  machine.Call(machine.RunnerOf(routine(kCond)), arguments, results);
  return ScalarIn<bool>(results[0]);
}

Vars Iteration::Run(Machine& machine, VarSpan operands, const Mask& wanted) const {
  const int64_t limit = ScalarIn<int64_t>(operands.back());
  Runner& body = machine.RunnerOf(routine(kBody));
  Runner& body_then_cond = machine.RunnerOf(routine(counts_.cond ? kBodyThenCond : kBody));
  const VarType* counter_type = counts_.counter ? &machine.pool().Intern({kInt64, {}}) : nullptr;

  Vars arguments;
  if (counts_.counter) arguments.push_back(Counter(machine, *counter_type, 0));
  arguments.insert(arguments.end(), operands.begin(), operands.end() - 1);
  Var* const carried = arguments.data() + (counts_.counter ? 1 : 0);
  Var* const rows = carried + counts_.carried;
  absl::InlinedVector<Machine::Rows, 4> scanned;
  for (size_t i = 0; i < counts_.scanned; ++i) scanned.push_back(machine.Unstack(rows[i]));
  std::vector<std::vector<Var>> collected(counts_.collected);

  // A counted loop that is too long need not start.
  if (!counts_.cond && limit > 0) CheckIteration(machine.control(), limit - 1);
  int64_t& begun = iterations_begun;
  const int64_t begun_before = begun;
  Vars results;
  bool goes_on = limit > 0 && (!counts_.cond || Starts(machine, arguments));
  for (int64_t index = 0; goes_on; ++index) {
    CheckIteration(machine.control(), begun++ - begun_before);
    try {
      if (counts_.counter) arguments[0] = Counter(machine, *counter_type, index);
      for (size_t i = 0; i < counts_.scanned; ++i) rows[i] = CheckedRow(machine, scanned[i], index);
      // At the limit the condition must not run: it may index by the counter.
      goes_on = index + 1 < limit;
      machine.Call(goes_on ? body_then_cond : body, arguments, results);
      if (goes_on && counts_.cond) goes_on = ScalarIn<bool>(results.back());
      std::move(results.data(), results.data() + counts_.carried, carried);
      for (size_t i = 0; i < counts_.collected; ++i) {
        const size_t place = counts_.carried + i;
        if (wanted[place]) Collect(std::move(results[place]), collected[i]);
      }
    } catch (const Refusal& refusal) {
      RefuseInIteration(index, refusal);
    }
  }
  results.assign(carried, rows);
  for (const std::vector<Var>& column : collected) results.push_back(machine.Stack(column));
  return results;
}

}  // namespace flatgrad::runtime
