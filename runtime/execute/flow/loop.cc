#include "runtime/execute/flow/loop.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_join.h"
#include "ops/language/tracer.h"
#include "ops/support/indexing.h"
#include "runtime/execute/flow/body.h"
#include "runtime/execute/flow/hoist.h"
#include "runtime/execute/flow/iteration.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

Expr Integer(ops::Tracer& tracer, int64_t value) {
  return tracer.Constant(Tensor::FromInts({kInt64, {}}, {value}));
}

Exprs Joined(std::initializer_list<ExprSpan> lists) {
  Exprs all;
  for (const ExprSpan list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

TensorType Stacked(TensorType row, int64_t count) {
  row.shape.insert(row.shape.begin(), count);
  return row;
}

LoopForm Parse(const Vocabulary& vocabulary, const ops::Call& call, ExprSpan operands,
               int64_t scanned) {
  const int64_t captured = call.Int("captured");
  const int64_t count = std::ssize(operands);
  Require(captured >= 0 && scanned <= count && captured <= count - scanned, "it has ", count,
          " operands, so ", scanned, " cannot be scanned and ", captured, " captured");
  LoopForm loop;
  loop.counter = call.Bool("counter");
  loop.carried.assign(operands.begin(), operands.end() - captured - scanned);
  loop.scanned.assign(operands.end() - captured - scanned, operands.end() - captured);
  loop.captured.assign(operands.end() - captured, operands.end());
  loop.body = BodyOf(vocabulary, call, "body", loop.first_carried() + count);
  Require(loop.body.outputs.size() >= loop.carried.size(), "function ",
          Quoted(loop.body.function->name), " has ", loop.body.outputs.size(), " outputs, but ",
          loop.carried.size(),
          " values are carried. Count those that it only reads in `captured`.");
  return loop;
}

Expr AsCondition(const Exprs& results) {
  return Cast(AsScalar(results[0], "the condition"), kBool);
}

// One use of a loop, on its way into the caller's program.
class Expansion {
 public:
  Expansion(const Vocabulary& vocabulary, const ops::Call& call, LoopForm loop)
      : vocabulary_(vocabulary), call_(call), tracer_(call.tracer()), loop_(std::move(loop)) {}

  Exprs Run() {
    builder_ = BuilderOf(call_);
    if (builder_ == nullptr) return Unroll();
    HoistReads(vocabulary_, loop_);
    const LoopForm whole = loop_;
    const HoistedWrites writes(vocabulary_, loop_);
    Prepare();
    // Only a body of steady shapes is sure to give items that can be stacked.
    if (steady_ || writes.empty()) return writes.Restore(Emit());
    loop_ = whole;
    Prepare();
    return Emit();
  }

 private:
  Exprs Counter(int64_t index) const {
    return loop_.counter ? Exprs{Integer(tracer_, index)} : Exprs();
  }

  bool GoesOn(int64_t index, ExprSpan carried) const {
    if (loop_.cond.function == nullptr) return true;
    const Exprs arguments = Joined({Counter(index), carried, loop_.captured});
    return AsCondition(ExpandBody(vocabulary_, loop_.cond, tracer_, arguments)).ReadInt() != 0;
  }

  // Of the right types, for a look at the body.
  Exprs FirstArguments() const {
    Exprs rows;
    for (const Expr x : loop_.scanned) {
      rows.push_back(Full(x, {x.dtype(), {x.shape().begin() + 1, x.shape().end()}}, 0));
    }
    return Joined({Counter(0), loop_.carried, rows, loop_.captured});
  }

  // A collected result after no iteration. A body that could not have run leaves its type open.
  TensorType TypeOfNoRows(size_t result) const {
    if (step_types_) return Stacked((*step_types_)[result], 0);
    const absl::StatusOr<TensorType> row = Guarded([&] {
      return ExpandBody(vocabulary_, loop_.body, tracer_, FirstArguments())[result].type();
    });
    return Stacked(row.value_or(TensorType()), 0);
  }

  // The definition.
  Exprs Unroll() const {
    const int64_t limit = loop_.limit ? loop_.limit.ReadInt() : kNoLimit;
    const ops::RunControl* control = tracer_.emitter().control();
    Exprs carried = loop_.carried;
    std::vector<Exprs> collected(loop_.collected_count());
    for (int64_t index = 0; index < limit && GoesOn(index, carried); ++index) {
      if (control != nullptr) CheckIteration(*control, index);
      try {
        Exprs rows;
        for (const Expr x : loop_.scanned) rows.push_back(Squeeze(Slice(x, 0, index, 1), 0));
        const Exprs results = ExpandBody(vocabulary_, loop_.body, tracer_,
                                         Joined({Counter(index), carried, rows, loop_.captured}));
        std::copy_n(results.begin(), carried.size(), carried.begin());
        for (size_t i = 0; i < collected.size(); ++i) {
          collected[i].push_back(results[carried.size() + i]);
        }
      } catch (const Refusal& refusal) {
        RefuseInIteration(index, refusal);
      }
    }
    Exprs results = carried;
    for (const Exprs& rows : collected) {
      results.push_back(rows.empty() ? tracer_.Constant(Tensor::Zeros(TypeOfNoRows(results.size())))
                                     : Apply("stack", rows));
    }
    return results;
  }

  // `constants` go with the captured operands.
  std::vector<std::unique_ptr<Routine>> Routines(const std::vector<Tensor>& constants) const {
    const Vocabulary& vocabulary = vocabulary_;
    const LoopFunctions& loop = loop_;
    const std::shared_ptr<const Graph> names = NodesOf({loop.body.function, loop.cond.function});
    std::vector<std::unique_ptr<Routine>> routines;
    const auto add = [&](Routine::Trace trace, const Callee& first) {
      std::vector<Tensor> bound(first.inputs.size() - constants.size());
      bound.insert(bound.end(), constants.begin(), constants.end());
      routines.push_back(std::make_unique<Routine>(std::move(trace), names, std::move(bound),
                                                   vocabulary.procedures().folded()));
    };
    const auto body = [&vocabulary, callee = loop.body](ProgramBuilder& builder,
                                                        ops::Tracer& tracer, ExprSpan arguments) {
      return ExpandBody(vocabulary, callee, tracer, arguments, &builder);
    };
    add(body, loop.body);
    if (loop.cond.function == nullptr) return routines;

    const auto cond = [&vocabulary, callee = loop.cond,
                       origin = static_cast<int>(loop.body.function->nodes.size())](
                          ProgramBuilder& builder, ops::Tracer& tracer, ExprSpan arguments) {
      return Exprs{
          AsCondition(ExpandBody(vocabulary, callee, tracer, arguments, &builder, origin))};
    };
    add(cond, loop.cond);
    add(
        [body, cond, counter = loop.counter, carried = loop_.carried.size(),
         captured = constants.size()](ProgramBuilder& builder, ops::Tracer& tracer,
                                      ExprSpan arguments) {
          const Exprs results = body(builder, tracer, arguments);
          const Exprs next = Joined({counter ? Exprs{arguments[0] + 1} : Exprs(),
                                     ExprSpan(results).first(carried), arguments.last(captured)});
          return Joined({results, cond(builder, tracer, next)});
        },
        loop.body);
    return routines;
  }

  void Prepare() {
    const std::vector<Tensor> constants = ConstantsAmong(loop_.captured);
    std::string key = absl::StrCat(call_.op().name, " ", call_.attrs().ToString(),
                                   absl::StrJoin(loop_.body.inputs, ","), ">",
                                   absl::StrJoin(loop_.body.outputs, ","));
    iteration_ = vocabulary_.procedures().Intern(std::move(key), constants, [&] {
      return std::make_shared<const Iteration>(
          Routines(constants),
          Iteration::Counts{loop_.counter, loop_.cond.function != nullptr, loop_.carried.size(),
                            loop_.scanned.size(), loop_.collected_count()});
    });
    step_types_ = iteration_->routine(Iteration::kBody)
                      .ResultTypes(TypesOf(FirstArguments()), *builder_->control());
    steady_ =
        step_types_ && std::ranges::equal(TypesOf(loop_.carried),
                                          absl::MakeSpan(*step_types_).first(loop_.carried.size()));
  }

  // The results' types, if they can be had without running anything.
  std::optional<Types> KnownTypes() const {
    if (!steady_) return std::nullopt;
    Types types = TypesOf(loop_.carried);
    if (loop_.collected_count() == 0) return types;
    const Expr limit = loop_.limit;
    if (loop_.cond.function != nullptr ||
        !(limit.IsConstant() ||
          builder_->program().LineOf(limit.value()).instruction.form == Form::kInput)) {
      return std::nullopt;
    }
    const int64_t trips = std::max<int64_t>(limit.ReadInt(), 0);
    while (types.size() < step_types_->size()) {
      types.push_back(Stacked((*step_types_)[types.size()], trips));
    }
    return types;
  }

  Exprs Emit() const {
    const Expr limit = loop_.limit ? loop_.limit : Integer(tracer_, kNoLimit);
    return iteration_->Apply(
        *builder_, Joined({loop_.carried, loop_.scanned, loop_.captured, {limit}}),
        {loop_.body.outputs.size(), KnownTypes(), [this](size_t i) { return TypeOfNoRows(i); }});
  }

  const Vocabulary& vocabulary_;
  const ops::Call& call_;
  ops::Tracer& tracer_;
  LoopForm loop_;
  ProgramBuilder* builder_ = nullptr;
  std::shared_ptr<const Procedure> iteration_;
  std::optional<Types> step_types_;  // Of the first iteration's results.
  bool steady_ = false;              // Every iteration has those types.
};

}  // namespace

Exprs ExpandWhile(const Vocabulary& vocabulary, const ops::Call& call) {
  LoopForm loop = Parse(vocabulary, call, OperandsFrom(call, 1), /*scanned=*/0);
  Require(call[0] || call.Has("cond"), "it needs a limit, or a function in `cond`");
  if (call[0]) loop.limit = AsIndices(AsScalar(call[0], "the limit"));
  if (call.Has("cond")) {
    loop.cond = BodyOf(vocabulary, call, "cond", loop.body.inputs.size());
    Require(loop.cond.outputs.size() == 1, "function ", Quoted(loop.cond.function->name),
            " must give one condition, but has ", loop.cond.outputs.size(), " outputs");
  }
  return Expansion(vocabulary, call, std::move(loop)).Run();
}

Exprs ExpandScan(const Vocabulary& vocabulary, const ops::Call& call) {
  Require(call.Int("scanned") > 0, "at least one operand must be scanned");
  LoopForm loop = Parse(vocabulary, call, call.inputs(), call.Int("scanned"));
  const Expr first = loop.scanned[0];
  for (const Expr x : loop.scanned) {
    Require(x.dim(0) == first.dim(0), "the scanned operands ", ToString(first), " and ",
            ToString(x), " differ in the size of their first axis");
  }
  loop.limit = Integer(call.tracer(), first.dim(0));
  return Expansion(vocabulary, call, std::move(loop)).Run();
}

}  // namespace flatgrad::runtime
