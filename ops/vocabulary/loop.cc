#include "ops/vocabulary/loop.h"

#include "graph/elements.h"
#include "ops/language/tracer.h"
#include "ops/support/indexing.h"
#include "ops/vocabulary/control_ops.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;

Expr Integer(ops::Tracer& tracer, int64_t value) {
  return tracer.Constant(Tensor::FromInts({kInt64, {}}, {value}));
}

// The steps of RunLoop, as expressions.
struct Unrolling {
  Expr Counter(int64_t index) const { return Integer(*loop.tracer, index); }

  bool GoesOn(int64_t index, const Exprs& arguments) const {
    if (loop.has_cond() && AsCondition(Expand(loop.cond, arguments)).ReadInt() == 0) return false;
    if (const ops::RunControl* control = loop.tracer->emitter().control()) {
      CheckIteration(*control, index);
    }
    return true;
  }

  Expr Row(size_t which, int64_t index) const {
    return Squeeze(Slice(loop.operands[loop.carried + which], 0, index, 1), 0);
  }

  Exprs Body(int64_t /*index*/, const Exprs& arguments) const {
    return Expand(loop.body, arguments);
  }

  static void Collect(size_t /*which*/, Expr row, std::vector<Expr>& rows) { rows.push_back(row); }

  Expr Stack(size_t which, ops::ExprSpan rows) const {
    if (!rows.empty()) return Apply("stack", rows);
    return loop.tracer->Constant(Tensor::Zeros(Stacked(loop.TypeOfRow(which), 0)));
  }

  Exprs Expand(const Callee& function, const Exprs& arguments) const {
    return loop.vocabulary->ExpandBody(function, *loop.tracer, arguments);
  }

  const LoopCall& loop;
};

}  // namespace

Loop Loop::Of(const Vocabulary& vocabulary, const ops::Op& op, const Attrs& attrs,
              size_t input_count) {
  const auto attr = [&](absl::string_view name) {
    const Attr* given = attrs.Find(name);
    return given != nullptr
               ? *given
               : std::ranges::find(op.attrs, name, &ops::AttrSpec::name)->default_value.value();
  };
  const bool is_scan = op.name == "scan";
  Loop loop{.counter = attr("counter").AsBool(),
            .first_operand = is_scan || input_count == 0 ? 0U : 1U};
  const auto count = static_cast<int64_t>(input_count - loop.first_operand);
  const int64_t scanned = is_scan ? attr("scanned").AsInt() : 0;
  const int64_t captured = attr("captured").AsInt();
  Require(!is_scan || scanned > 0, "at least one operand must be scanned");
  Require(captured >= 0 && scanned <= count && captured <= count - scanned, "it has ", count,
          " operands, so ", scanned, " cannot be scanned and ", captured, " captured");
  loop.carried = count - scanned - captured;
  loop.scanned = scanned;
  loop.captured = captured;
  loop.body = BodyOf(vocabulary, attrs, "body", loop.first_carried() + count);
  Require(loop.body.outputs.size() >= loop.carried, "function ", Quoted(loop.body.function->name),
          " has ", loop.body.outputs.size(), " outputs, but ", loop.carried,
          " values are carried. Count those that it only reads in `captured`.");
  if (attrs.Find("cond") == nullptr) return loop;
  loop.cond = BodyOf(vocabulary, attrs, "cond", loop.body.inputs.size());
  Require(loop.cond.outputs.size() == 1, "function ", Quoted(loop.cond.function->name),
          " must give one condition, but has ", loop.cond.outputs.size(), " outputs");
  return loop;
}

void CheckIteration(const ops::RunControl& control, int64_t index) {
  if (control.cancelled != nullptr) control.RefuseIfCancelled();
  if (control.max_iterations == 0 || index < control.max_iterations) return;
  RefuseWith(absl::StatusCode::kResourceExhausted,
             absl::StrCat("the loop does not end within the limit of ", control.max_iterations,
                          " iterations. If it should take more, raise --max-iterations."));
}

LoopCall::LoopCall(const Vocabulary& graph_vocabulary, const ops::Call& call)
    : Loop(Of(graph_vocabulary, call.op(), call.attrs(), call.inputs().size())),
      vocabulary(&graph_vocabulary),
      tracer(&call.tracer()),
      operands(OperandsFrom(call, first_operand)) {
  if (scanned == 0) {
    Require(call[0] || has_cond(), "it needs a limit, or a function in `cond`");
    limit = call[0] ? AsIndices(AsScalar(call[0], "the limit")) : Integer(*tracer, kNoLimit);
    return;
  }
  const Expr first = operands[carried];
  for (const Expr x : ops::ExprSpan(operands).subspan(carried, scanned)) {
    Require(x.dim(0) == first.dim(0), "the scanned operands ", ToString(first), " and ",
            ToString(x), " differ in the size of their first axis");
  }
  limit = Integer(*tracer, first.dim(0));
}

Exprs LoopCall::FirstArguments() const {
  Exprs arguments = operands;
  for (Expr& x : absl::MakeSpan(arguments).subspan(carried, scanned)) {
    x = Full(x, {x.dtype(), {x.shape().begin() + 1, x.shape().end()}}, 0);
  }
  if (counter) arguments.insert(arguments.begin(), Integer(*tracer, 0));
  return arguments;
}

TensorType LoopCall::TypeOfRow(size_t which) const {
  const absl::StatusOr<TensorType> row = Guarded([&] {
    return vocabulary->ExpandBody(body, *tracer, FirstArguments())[carried + which].type();
  });
  return row.value_or(TensorType());
}

Exprs LoopCall::Unroll() const {
  const Unrolling steps{*this};
  return RunLoop(*this, limit.ReadInt(), operands, steps);
}

Expr AsCondition(ops::ExprSpan results) {
  return Cast(AsScalar(results[0], "the condition"), kBool);
}

}  // namespace flatgrad::runtime
