#include "io/exports/traces/flow.h"

#include <algorithm>

#include "base/joined.h"
#include "io/exports/traces/trace.h"
#include "ops/vocabulary/control_ops.h"
#include "ops/vocabulary/loop.h"

namespace flatgrad::exporting {
namespace {

using ops::Types;
using Function = std::function<Exprs(ExprSpan)>;

Exprs Part(ExprSpan list, size_t first, size_t count = SIZE_MAX) {
  const ExprSpan part = list.subspan(first, count);
  return {part.begin(), part.end()};
}

Expr Reversed(Expr rows) { return ops::Apply("reverse", {rows}, {{"axes", 0}}); }

// From the `count` operands of `function` and its results' upstreams to all their gradients.
Function PartnerOf(Trace& trace, Function function, size_t count) {
  return [&trace, function = std::move(function), count](ExprSpan given) {
    Exprs gradients = trace.tracer.Gradients(function, given.first(count), given.subspan(count));
    for (size_t index = 0; index < count; ++index) {
      if (!gradients[index]) gradients[index] = ZerosLike(given[index]);
    }
    return gradients;
  };
}

// Names the sizes that the data decides in one use of a function, which its partner shares.
Ints KeyOf(const Trace& trace, const runtime::Callee& callee, ExprSpan operands) {
  Ints key = {reinterpret_cast<intptr_t>(callee.function)};
  for (const Expr operand : operands) key.push_back(trace[operand.value()].root);
  return key;
}

void RequireAlike(const TensorType& a, const TensorType& b, const char* what) {
  Require(a.dtype == b.dtype && a.shape.size() == b.shape.size(), what, " ", ToString(a), " and ",
          ToString(b), ", but ONNX needs one dtype and one number of axes.");
}

// Its operands are the limit, then the carried, the scanned and the captured. Both functions take
// the counter in place of the limit, and a row of each scanned.
struct Loop {
  Function body;
  Function cond;  // It may be missing.
  size_t carried;
  size_t scanned;
  Ints key;
  std::optional<int64_t> count;  // The limit, if it is known.
  bool may_grow = false;         // Whether the carried may change their sizes.
};

class TracedFlow final : public runtime::ControlFlow {
 public:
  Exprs ExpandBranch(const runtime::Vocabulary& vocabulary, const ops::Call& call,
                     const runtime::BranchCall& branch) override {
    Trace& trace = TraceOf(call);
    const Function then = FunctionOf(trace, vocabulary, branch.then);
    const Function otherwise = FunctionOf(trace, vocabulary, branch.otherwise);
    const Exprs operands = Joined(Exprs{branch.condition}, branch.operands);
    const Ints key = KeyOf(trace, branch.then, branch.operands);
    return FirstThatWorks(
        trace,
        [&](bool may_differ) { return Branch(trace, then, otherwise, operands, key, may_differ); },
        [&] { return (branch.condition.ReadInt() != 0 ? then : otherwise)(branch.operands); });
  }

  Exprs ExpandLoop(const ops::Call& call, const runtime::LoopCall& given) override {
    Trace& trace = TraceOf(call);
    const auto with_counter = [&](const runtime::Callee& callee) -> Function {
      return [function = FunctionOf(trace, *given.vocabulary, callee),
              skipped = given.counter ? 0 : 1](ExprSpan x) { return function(x.subspan(skipped)); };
    };
    Loop loop = {with_counter(given.body), given.has_cond() ? with_counter(given.cond) : Function(),
                 given.carried, given.scanned, KeyOf(trace, given.body, given.operands)};
    if (trace.RootOf(given.limit.value()).needs < Trace::Needs::kTheExample) {
      loop.count = given.limit.ReadInt();
    }
    return FirstThatWorks(
        trace,
        [&](bool may_grow) {
          loop.may_grow = may_grow;
          return Repeat(trace, loop, Joined(Exprs{given.limit}, given.operands));
        },
        [&] {
          trace.Rely(Equal(given.limit, trace.tracer.Constant(given.limit.Read())));
          return given.Unroll();
        });
  }

 private:
  static Function FunctionOf(Trace& trace, const runtime::Vocabulary& vocabulary,
                             const runtime::Callee& callee) {
    return [&trace, &vocabulary, callee](ExprSpan operands) {
      return vocabulary.ExpandBody(callee, trace.tracer, operands);
    };
  }

  // In the order of how much stays known of the sizes, and then of how much stays free.
  static Exprs FirstThatWorks(Trace& trace, absl::FunctionRef<Exprs(bool sizes_vary)> as_node,
                              absl::FunctionRef<Exprs()> written_out) {
    Exprs results;
    if (trace.Attempt([&] { results = as_node(false); }).ok()) return results;
    if (trace.Attempt([&] { results = written_out(); }).ok()) return results;
    const absl::Status status = trace.Attempt([&] { results = as_node(true); });
    if (!status.ok() && !GuardedStatus([&] { results = written_out(); }).ok()) OrRefuse(status);
    return results;
  }

  Exprs ApplyOp(Trace& trace, ExprSpan operands, std::function<Exprs(const ops::Call&)> expand,
                ops::Partner bp) {
    ops_.push_back({.name = "flow",
                    .inputs = {ops::Many(ops::Untyped("operands"))},
                    .dtypes = ops::kAllTypes,
                    .expand = ops::Expansion(std::move(expand)),
                    .bp = std::move(bp)});
    return trace.tracer.Apply({&ops_.back()}, operands, {}, 1);
  }

  static Exprs UpstreamsOf(const ops::Backward& backward, size_t count) {
    Exprs upstreams;
    for (size_t index = 0; index < count; ++index) upstreams.push_back(backward.upstream(index));
    return upstreams;
  }

  // The first operand is the condition.
  Exprs Branch(Trace& trace, const Function& then, const Function& otherwise, ExprSpan operands,
               const Ints& key, bool may_differ) {
    const auto count = std::make_shared<size_t>();  // Of the results.
    const auto expand = [=, &trace](const ops::Call& call) {
      Types types;
      Types others;
      const Exprs given = Part(call.inputs(), 1);
      const Exprs inputs = {call[0], trace.Subgraph(types, [&](ExprSpan) { return then(given); }),
                            trace.Subgraph(others, [&](ExprSpan) { return otherwise(given); })};
      for (int64_t index = 0; index < std::ssize(types); ++index) {
        RequireAlike(types[index], others[index], "its branches give");
        for (int64_t axis = 0; axis < std::ssize(types[index].shape); ++axis) {
          if (types[index].shape[axis] == others[index].shape[axis]) continue;
          Require(may_differ, "its branches give different shapes");
          types[index].shape[axis] = trace.SizeFromData(Joined(key, {index, axis}));
        }
      }
      *count = types.size();
      return trace.Call("If", inputs, types);
    };
    const auto bp = [=, this, &trace](const ops::Backward& b) {
      Require(!may_differ, "its branches give different shapes, so ONNX cannot hold its gradient.");
      const size_t given = b.inputs().size() - 1;
      return Joined(Exprs(1),
                    Branch(trace, PartnerOf(trace, then, given), PartnerOf(trace, otherwise, given),
                           Joined(Part(b.inputs(), 0), UpstreamsOf(b, *count)), key, false));
    };
    return ApplyOp(trace, operands, expand, bp);
  }

  Exprs Repeat(Trace& trace, const Loop& loop, ExprSpan operands) {
    const auto count = std::make_shared<size_t>();  // Of the results.
    const auto expand = [=, &trace](const ops::Call& call) {
      Exprs results = TraceLoop(trace, loop, call.inputs());
      *count = results.size();
      return results;
    };
    const auto bp = [=, this, &trace](const ops::Backward& b) {
      Require(!loop.may_grow,
              "what it carries changes its shape, so ONNX cannot hold its gradient.");
      return Unwind(trace, loop, b.inputs(), UpstreamsOf(b, *count));
    };
    return ApplyOp(trace, operands, expand, bp);
  }

  // The gradients of a loop. It runs again to keep what it carried, and a second loop then goes
  // back through that. This one carries the gradients of the carried and of the captured.
  Exprs Unwind(Trace& trace, const Loop& loop, ExprSpan operands, ExprSpan upstreams) {
    const size_t carried = loop.carried;
    const size_t scanned = loop.scanned;
    const Exprs captured = Part(operands, 1 + carried + scanned);
    Loop again = loop;
    again.body = [=](ExprSpan x) {
      return Joined(Part(loop.body(x), 0, carried), x.first(1 + carried + scanned));
    };
    const Exprs kept = Part(Repeat(trace, again, operands), carried);

    const size_t sums = carried + captured.size();
    const size_t rows = kept.size() + upstreams.size() - carried;
    const Function partner = PartnerOf(trace, loop.body, operands.size());
    const Function step = [=, kept = kept.size()](ExprSpan x) {
      const Exprs arguments = Joined(Part(x, 1 + sums, kept), x.subspan(1 + sums + rows));
      const Exprs gradients = partner(Joined(Joined(arguments, x.subspan(1, carried)),
                                             x.subspan(1 + sums + kept, rows - kept)));
      Exprs results = Part(gradients, 1, carried);
      for (size_t index = carried; index < sums; ++index) {
        const Expr sum = x[1 + index];
        results.push_back(IsFloat(sum.dtype()) ? sum + gradients[1 + scanned + index] : sum);
      }
      return Joined(results, Part(gradients, 1 + carried, scanned));
    };
    Exprs inputs = Joined(trace.Call("Size", {kept[0]}, {{kInt64, {}}}), upstreams.first(carried));
    for (const Expr x : captured) inputs.push_back(ZerosLike(x));
    for (const Expr x : Joined(kept, upstreams.subspan(carried))) inputs.push_back(Reversed(x));
    const Exprs results =
        Repeat(trace, {step, {}, sums, rows, loop.key, kept[0].dim(0)}, Joined(inputs, captured));
    Exprs gradients = Joined(Exprs(1), Part(results, 0, carried));
    for (const Expr x : Part(results, sums)) gradients.push_back(Reversed(x));
    return Joined(gradients, Part(results, carried, captured.size()));
  }

  // ONNX's body gives the next iteration's condition, before the other results.
  static Exprs TraceLoop(Trace& trace, const Loop& loop, ExprSpan operands) {
    const Expr always = trace.tracer.Constant(Tensor::Scalar(kBool, 1));
    const auto goes_on = [&](Expr counter, ExprSpan carried) {
      if (!loop.cond) return always;
      return runtime::AsCondition(
          loop.cond(Joined(Joined(Exprs{counter}, carried), operands.subspan(1 + loop.carried))));
    };
    const auto is_true = [&](Expr x) {
      return x.IsConstant() && x.size() == 1 && x.ReadInt() != 0;
    };
    const auto is_same = [&](Expr a, Expr b) {
      return trace[a.value()].root == trace[b.value()].root;
    };
    const Exprs first = Part(operands, 1, loop.carried);
    const Expr starts = goes_on(IntConstant(always, 0), first);
    bool never_stops = false;
    const auto body = [&](ExprSpan inputs) {
      const Expr counter = inputs[0];
      Exprs arguments = Joined(Exprs{counter}, inputs.subspan(2));
      for (const Expr x : operands.subspan(1 + loop.carried, loop.scanned)) {
        const TensorType row = {x.dtype(), {x.shape().begin() + 1, x.shape().end()}};
        arguments.push_back(trace.Call("Gather", {x, counter}, {row})[0]);
      }
      const Exprs results =
          loop.body(Joined(arguments, operands.subspan(1 + loop.carried + loop.scanned)));
      const Expr next = goes_on(counter + 1, Part(results, 0, loop.carried));
      never_stops = is_true(next);
      for (size_t i = 0; i < loop.carried; ++i) {  // A loop from ONNX carries its condition.
        never_stops |=
            is_same(next, inputs[2 + i]) && is_same(next, results[i]) && is_true(first[i]);
      }
      return Joined(Exprs{next}, results);
    };

    Types inputs = {{kInt64, {}}, always.type()};
    for (const Expr x : first) inputs.push_back(x.type());
    Types outputs;
    Expr subgraph;
    std::vector<Ints> growing;  // Each is which of the carried, and its axis.
    for (size_t before = SIZE_MAX; std::exchange(before, growing.size()) != growing.size();) {
      subgraph = trace.Subgraph(outputs = inputs, body);
      for (int64_t i = 0; i < std::ssize(first); ++i) {
        RequireAlike(inputs[2 + i], outputs[1 + i], "it carries");
        for (int64_t axis = 0; axis < first[i].rank(); ++axis) {
          int64_t& size = inputs[2 + i].shape[axis];
          const Ints place = {i, axis};
          if (size == outputs[1 + i].shape[axis] || std::ranges::count(growing, place) > 0)
            continue;
          Require(loop.may_grow, "what it carries changes its shape");
          size = trace.SizeFromData(Joined(loop.key, growing.emplace_back(place)));
        }
      }
    }
    outputs.erase(outputs.begin());
    for (const Ints& place : growing) {
      outputs[place[0]].shape[place[1]] = trace.SizeFromData(Joined(Joined(loop.key, place), {-1}));
    }
    const bool is_counted = loop.count && never_stops && is_true(starts);
    for (TensorType& type : absl::MakeSpan(outputs).subspan(loop.carried)) {
      type.shape.insert(type.shape.begin(), is_counted ? std::max<int64_t>(*loop.count, 0)
                                                       : trace.SizeFromData(loop.key));
    }
    return trace.Call("Loop", Joined(Joined(Exprs{operands[0], starts}, first), {subgraph}),
                      outputs);
  }

  std::deque<ops::Op> ops_;  // The tracer's tape points to them.
};

}  // namespace

std::unique_ptr<runtime::ControlFlow> MakeTracedFlow() { return std::make_unique<TracedFlow>(); }

}  // namespace flatgrad::exporting
