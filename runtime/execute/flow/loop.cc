// A `while` or a `scan` on its way into the caller's program.
#include "ops/vocabulary/loop.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/joined.h"
#include "graph/elements.h"
#include "runtime/execute/flow/compiled_flow.h"
#include "runtime/execute/flow/iteration.h"
#include "runtime/transform/loops/hoist.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

// Those of an Iteration. `constants` go with the captured operands.
std::vector<std::unique_ptr<Routine>> RoutinesOf(const LoopCall& loop,
                                                 const std::vector<Tensor>& constants,
                                                 const Backend& backend, ConstantCache& folded) {
  const std::shared_ptr<const Graph> names = NodesOf({loop.body.function, loop.cond.function});
  std::vector<std::unique_ptr<Routine>> routines;
  const auto add = [&](Routine::Trace trace, const Callee& first) {
    const std::vector<Tensor> unbound(first.inputs.size() - constants.size());
    routines.push_back(std::make_unique<Routine>(std::move(trace), names,
                                                 Joined(unbound, constants), backend, folded));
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
      return std::make_shared<const Iteration>(
          RoutinesOf(loop, constants, builder_.backend(), procedures.folded()), loop);
    });
    step_types_ = iteration_->routine(Iteration::kBody)
                      .ResultTypes(TypesOf(loop.FirstArguments()), *builder_.control());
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

}  // namespace

Exprs CompiledFlow::ExpandLoop(const ops::Call& call, const LoopCall& loop) {
  RequireControlFlow(call.op());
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
