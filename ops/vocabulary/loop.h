// What `while` and `scan` mean. Their definition, their kernel and the debugger all read a node
// with Loop::Of and run it with RunLoop, each on its own kind of value. Internal.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/primitives/primitive.h"
#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

inline constexpr int64_t kNoLimit = INT64_MAX;

// Its operands are the carried, the scanned and the captured. The body takes the counter if there
// is one, and then those, with one row for each scanned. It gives the carried and then the
// collected. The condition takes the same but the rows.
struct Loop {
  // For a node of `op`. Refuses counts and functions that do not fit its inputs.
  static Loop Of(const Vocabulary& vocabulary, const ops::Op& op, const Attrs& attrs,
                 size_t input_count);

  bool has_cond() const { return cond.function != nullptr; }
  size_t first_carried() const { return counter ? 1 : 0; }  // Among the functions' inputs.
  size_t collected() const { return body.outputs.size() - carried; }

  Callee body;
  Callee cond;
  bool counter = false;
  size_t first_operand = 0;  // Among the node's inputs. Before it comes the limit of a `while`.
  size_t carried = 0;
  size_t scanned = 0;
  size_t captured = 0;
};

// Refuses to start iteration `index` of a run that is cancelled or at its limit.
void CheckIteration(const ops::RunControl& control, int64_t index);

// From a loop's operands to its results. `steps` makes and uses the values:
//   Counter(index)             the iteration's number
//   GoesOn(index, arguments)   whether the iteration starts; the arguments have no rows yet
//   Row(which, index)          of a scanned operand
//   Body(index, arguments)     its results, which may be moved from
//   Collect(which, row, rows)  adds to the rows of a collected result
//   Stack(which, rows)         that result
template <typename Values, typename Steps>
Values RunLoop(const Loop& loop, int64_t limit, Values arguments, Steps& steps) {
  using Value = typename Values::value_type;
  if (loop.counter) arguments.insert(arguments.begin(), Value());
  Value* const carried = arguments.data() + loop.first_carried();
  Value* const rows = carried + loop.carried;
  std::vector<std::vector<Value>> collected(loop.collected());
  for (int64_t index = 0; index < limit; ++index) {
    if (loop.counter) arguments[0] = steps.Counter(index);
    if (!steps.GoesOn(index, arguments)) break;
    try {
      for (size_t i = 0; i < loop.scanned; ++i) rows[i] = steps.Row(i, index);
      auto&& results = steps.Body(index, arguments);
      std::move(results.data(), results.data() + loop.carried, carried);
      for (size_t i = 0; i < collected.size(); ++i) {
        steps.Collect(i, std::move(results[loop.carried + i]), collected[i]);
      }
    } catch (const Refusal& refusal) {
      throw Refusal{Within(absl::StrCat("iteration ", index), refusal.status)};
    }
  }
  Values results(carried, rows);
  for (size_t i = 0; i < collected.size(); ++i) results.push_back(steps.Stack(i, collected[i]));
  return results;
}

// A loop as it expands, with its operands.
struct LoopCall : Loop {
  LoopCall(const Vocabulary& graph_vocabulary, const ops::Call& call);

  ops::ExprSpan Carried() const { return ops::ExprSpan(operands).first(carried); }
  ops::ExprSpan Captured() const { return ops::ExprSpan(operands).last(captured); }

  // Of the right types, for a look at the body.
  ops::Exprs FirstArguments() const;
  // Of a collected result's rows. It is left open if the body cannot run.
  TensorType TypeOfRow(size_t which) const;
  // The definition: it reads each condition, and writes each iteration out.
  ops::Exprs Unroll() const;

  const Vocabulary* vocabulary;
  ops::Tracer* tracer;
  ops::Expr limit;  // An int64 scalar.
  ops::Exprs operands;
};

// From the results of a loop's `cond`.
ops::Expr AsCondition(ops::ExprSpan results);

}  // namespace flatgrad::runtime
