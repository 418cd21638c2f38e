// A `while` or a `scan` as it runs, and on its way into the caller's program.
#include "ops/vocabulary/loop.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "base/joined.h"
#include "graph/elements.h"
#include "runtime/execute/flow/compiled_flow.h"
#include "runtime/transform/loops/hoist.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

// A loop counts the iterations of those inside it too, or nested ones would multiply their limits.
// While it runs, nothing else starts on its thread, since parallel work is isolated.
thread_local int64_t iterations_begun = 0;

template <typename T>
T ScalarIn(const Var& value) {
  return *reinterpret_cast<const T*>(value.data());
}

// The routines of a loop. One without a condition has only the first.
constexpr size_t kBody = 0;
constexpr size_t kCond = 1;
constexpr size_t kBodyThenCond = 2;  // So that an iteration is one call.

// The steps of RunLoop, on a machine.
class Steps {
 public:
  Steps(const Procedure& iteration, const Loop& loop, Machine& machine, VarSpan scanned,
        int64_t limit, const Mask& wanted)
      : iteration_(iteration), loop_(loop), machine_(machine), limit_(limit), wanted_(wanted) {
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
    machine_.Iterate(index + 1 < limit_ ? body_then_cond_ : body_, arguments, results_, carried_);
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

  const Procedure& iteration_;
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
  Machine::Carried carried_{loop_.first_carried(), loop_.carried};
};

// Its operands are the carried, the scanned, the captured and the limit.
class Iteration final : public Procedure {
 public:
  // `constants` go with the captured operands.
  Iteration(std::vector<std::unique_ptr<Routine>> routines, Loop loop,
            const std::vector<Tensor>& constants)
      : Procedure("loop", std::move(routines),
                  Joined(std::vector<Tensor>(loop.carried + loop.scanned), constants)),
        loop_(std::move(loop)) {}

 private:
  Vars Run(Machine& machine, VarSpan operands, const Mask& wanted) const override {
    const int64_t limit = ScalarIn<int64_t>(operands.back());
    // A counted loop that is too long need not start.
    if (!loop_.has_cond() && limit > 0) CheckIteration(machine.control(), limit - 1);
    Steps steps(*this, loop_, machine, operands.subspan(loop_.carried, loop_.scanned), limit,
                wanted);
    return RunLoop(loop_, limit, Vars(operands.begin(), operands.end() - 1), steps);
  }

  const Loop loop_;
};

// Those of an Iteration. `constants` go with the captured operands.
std::vector<std::unique_ptr<Routine>> RoutinesOf(const LoopCall& loop,
                                                 const std::vector<Tensor>& constants,
                                                 const Backend& backend) {
  const std::shared_ptr<const Graph> names = NodesOf({loop.body.function, loop.cond.function});
  std::vector<std::unique_ptr<Routine>> routines;
  const auto add = [&](Routine::Trace trace, const Callee& first) {
    const std::vector<Tensor> unbound(first.inputs.size() - constants.size());
    routines.push_back(
        std::make_unique<Routine>(std::move(trace), names, Joined(unbound, constants), backend));
  };
  const Routine::Trace body = TraceOf(*loop.vocabulary, loop.body);
  add(body, loop.body);
  if (!loop.has_cond()) return routines;

  const auto origin = static_cast<int>(loop.body.function->nodes.size());
  const auto cond = [trace = TraceOf(*loop.vocabulary, loop.cond, origin)](
                        ProgramBuilder& builder, ops::Tracer& tracer, ExprSpan arguments) {
    return Exprs{AsCondition(trace(builder, tracer, arguments))};
  };
  add(cond, loop.cond);
  const auto body_then_cond = [body, cond, counts = Loop(loop)](ProgramBuilder& builder,
                                                                ops::Tracer& tracer,
                                                                ExprSpan arguments) {
    const Exprs results = body(builder, tracer, arguments);
    const Exprs counter = counts.counter ? Exprs{arguments[0] + 1} : Exprs();
    const Exprs next = Joined(Joined(counter, ExprSpan(results).first(counts.carried)),
                              arguments.last(counts.captured));
    return Joined(results, cond(builder, tracer, next));
  };
  add(body_then_cond, loop.body);
  return routines;
}

// One form of a loop, with its kernel and what is known of its types.
class CompiledLoop {
 public:
  CompiledLoop(Procedures& procedures, const ops::Call& call, const LoopCall& loop)
      : loop_(loop), builder_(BuilderOf(call)) {
    const std::vector<Tensor> constants = ConstantsAmong(loop.Captured());
    std::string key = absl::StrCat(call.op().name, " ", call.attrs().ToString(),
                                   absl::StrJoin(loop.body.inputs, ","), ">",
                                   absl::StrJoin(loop.body.outputs, ","));
    iteration_ = procedures.Intern(std::move(key), constants, [&] {
      return std::make_shared<const Iteration>(RoutinesOf(loop, constants, builder_.backend()),
                                               loop, constants);
    });
    step_types_ =
        iteration_->routine(kBody).ResultTypes(TypesOf(loop.FirstArguments()), *builder_.control());
  }

  // Whether every iteration has the types of the first.
  bool IsSteady() const {
    return step_types_ && std::ranges::equal(TypesOf(loop_.Carried()),
                                             absl::MakeSpan(*step_types_).first(loop_.carried));
  }

  Exprs Emit() const {
    const auto after_no_iteration = [this](size_t result) {
      return Stacked(step_types_ ? (*step_types_)[result] : loop_.TypeOfRow(result - loop_.carried),
                     0);
    };
    return iteration_->Apply(builder_, Joined(loop_.operands, {loop_.limit}),
                             {loop_.body.outputs.size(), KnownTypes(), after_no_iteration});
  }

 private:
  // The results' types, if they can be had without running anything.
  std::optional<Types> KnownTypes() const {
    if (!IsSteady()) return std::nullopt;
    Types types = *step_types_;
    if (loop_.collected() == 0) return types;
    const Expr limit = loop_.limit;
    if (loop_.has_cond() ||
        !(limit.IsConstant() ||
          builder_.program().LineOf(limit.value()).instruction.form == Form::kInput)) {
      return std::nullopt;
    }
    const int64_t trips = std::max<int64_t>(limit.ReadInt(), 0);
    for (TensorType& row : absl::MakeSpan(types).subspan(loop_.carried)) row = Stacked(row, trips);
    return types;
  }

  const LoopCall& loop_;
  ProgramBuilder& builder_;
  std::shared_ptr<const Procedure> iteration_;
  std::optional<Types> step_types_;  // Of the first iteration's results.
};

// A compiled loop is a step on the host. So a device writes out the loops whose trips are known,
// for as long as its program stays of a size that compiles in about a second.
bool IsWrittenOut(const LoopCall& loop, const ProgramBuilder& builder) {
  constexpr int64_t kMaxTrips = 1024;
  constexpr int64_t kMaxLines = 50'000;
  if (builder.backend().device() == nullptr || loop.has_cond() || !loop.limit.IsConstant()) {
    return false;
  }
  const int64_t trips = loop.limit.ReadInt();
  return trips > 0 && trips <= kMaxTrips &&
         std::ssize(builder.program().lines) + trips * std::ssize(loop.body.function->nodes) <=
             kMaxLines;
}

}  // namespace

Exprs CompiledFlow::ExpandLoop(const ops::Call& call, const LoopCall& loop) {
  RequireControlFlow(call.op());
  if (IsWrittenOut(loop, BuilderOf(call))) return loop.Unroll();
  LoopCall whole = loop;
  HoistReads(whole);
  LoopCall lean = whole;
  const HoistedWrites writes(lean);
  const CompiledLoop compiled(procedures_, call, lean);
  // Only a body of steady shapes is sure to give items that can be stacked.
  if (compiled.IsSteady() || writes.empty()) return writes.Restore(compiled.Emit());
  return CompiledLoop(procedures_, call, whole).Emit();
}

}  // namespace flatgrad::runtime
