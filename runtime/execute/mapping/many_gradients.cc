#include "runtime/execute/mapping/many_gradients.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/joined.h"
#include "graph/signature.h"
#include "runtime/execute/mapping/directions.h"
#include "runtime/execute/mapping/map.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

// One result, whose axes are those of `parts`, one after the other.
struct Block {
  std::string name;
  ValueId value;
  ValueIds parts;
};

// Maps what `derive` makes of a direction of `value` over all of its elements. Each result is like
// one of `others`, with that value's axes before its own, or else after them.
std::vector<ValueId> AppendForElements(
    Graph& graph, ValueId value, absl::Span<const ValueId> others, const ManyGradients& asked,
    absl::FunctionRef<std::vector<ValueId>(ValueId direction)> derive) {
  const ValueId direction = graph.Append("ones_like", {value}, graph.NameOf(value) + ".unit");
  const std::vector<ValueId> each = derive(direction);
  const auto map = [&](Exprs (*directions)(ExprSpan)) {
    const ValueId stack =
        AppendFormula(graph, "directions", Joined(ValueIds{value}, others), 1, directions)[0];
    return AppendMap(graph, {{direction, stack}}, each, asked.memory_limit);
  };
  // Both ways are expanded, and the compiler drops the one that nothing reads.
  ValueIds operands =
      Joined(ValueIds{value}, map([](ExprSpan x) { return Exprs{UnitDirections(x[0])}; }));
  const std::vector<bool> fed = Descendants(graph, graph.LeavesOf(LeafKind::kInput));
  if (asked.sampled.empty() && std::ranges::all_of(asked.wrt, [&](ValueId x) { return fed[x]; })) {
    operands = Joined(operands,
                      map([](ExprSpan x) { return Exprs{SharedDirections(x[0], x.subspan(1))}; }));
  }
  const auto arrange = [count = each.size(), by_columns = asked.by_columns](ExprSpan given) {
    const Shape& own = given[0].shape();
    const ExprSpan shared = given.subspan(1 + count);
    Exprs stacks = shared.empty() ? Exprs() : AsFromUnitDirections(given[0], shared);
    if (stacks.empty()) stacks = Joined(stacks, given.subspan(1, count));
    for (Expr& stack : stacks) {
      const Shape other(stack.shape().begin() + 1, stack.shape().end());
      stack = by_columns ? Reshape(MoveAxis(stack, 0, -1), Joined(other, own))
                         : Reshape(stack, Joined(own, other));
    }
    return stacks;
  };
  return AppendFormula(graph, "blocks", operands, each.size(), arrange);
}

// The Jacobian of each of `rows` for each `wrt`, in that order.
std::vector<ValueId> AppendJacobians(Graph& graph, absl::Span<const ValueId> rows,
                                     const ManyGradients& asked, Warnings* warnings) {
  std::vector<ValueId> blocks(rows.size() * asked.wrt.size());
  for (size_t column = 0; asked.by_columns && column < asked.wrt.size(); ++column) {
    const ValueId x = asked.wrt[column];
    const std::vector<ValueId> found =
        AppendForElements(graph, x, rows, asked, [&](ValueId direction) {
          return AppendJvp(graph, rows, {{x, direction}}, warnings);
        });
    for (size_t row = 0; row < rows.size(); ++row)
      blocks[row * asked.wrt.size() + column] = found[row];
  }
  for (size_t row = 0; !asked.by_columns && row < rows.size(); ++row) {
    const ValueId y = rows[row];
    const std::vector<ValueId> found =
        AppendForElements(graph, y, asked.wrt, asked, [&](ValueId upstream) {
          return AppendGradients(graph, {{y, upstream}}, asked.wrt, warnings);
        });
    std::ranges::copy(found, &blocks[row * asked.wrt.size()]);
  }
  return blocks;
}

std::vector<Block> AppendBlocks(Graph& graph, const ManyGradients& asked, Warnings* warnings) {
  const bool is_jacobian = asked.derivative == Derivative::kJacobian;
  std::vector<ValueId> values(asked.ends.begin(), asked.ends.end());
  if (!is_jacobian) values = AppendGradients(graph, SeedsFor(asked.ends), asked.wrt, warnings);
  std::vector<Block> blocks;
  if (asked.derivative == Derivative::kGradient) {
    for (const ValueId x : asked.wrt)
      blocks.push_back({graph.NameOf(x), values[blocks.size()], {x}});
    return blocks;
  }
  values = AppendJacobians(graph, values, asked, is_jacobian ? warnings : nullptr);
  absl::flat_hash_set<std::string> names;
  for (const ValueId y : is_jacobian ? asked.ends : asked.wrt) {
    for (const ValueId x : asked.wrt) {
      const bool is_plain = is_jacobian ? asked.ends.size() == 1 : x == y;
      const std::string name = absl::StrCat(is_plain ? "" : graph.NameOf(y) + ",", graph.NameOf(x));
      Require(names.insert(name).second, "two results would be named ", Quoted(name),
              ". Ask for them one at a time.");
      blocks.push_back({name, values[blocks.size()], {y, x}});
    }
  }
  return blocks;
}

// Each input's samples as batches of one, and then each sample's two keys if a key follows.
Exprs LoneSamples(ExprSpan operands, absl::Span<const std::string> names, IntSpan axes) {
  Exprs stacks;
  for (size_t index = 0; index < names.size(); ++index) {
    const Expr x = operands[index];
    Require(axes[index] < x.rank(), "input ", Quoted(names[index]), " has its samples on axis ",
            axes[index], ", but its array is ", ToString(x), ".");
    stacks.push_back(ExpandDims(MoveAxis(x, axes[index], 0), axes[index] + 1));
    Require(stacks[index].dim(0) == stacks[0].dim(0), Quoted(names[0]), " has ", stacks[0].dim(0),
            " samples, but ", Quoted(names[index]), " has ", stacks[index].dim(0), ". ",
            kAxisAdvice);
  }
  if (operands.size() == names.size()) return stacks;
  const Expr key = operands.back();
  const int64_t count = stacks[0].dim(0);
  const Expr places = ArangeAlong(key, count, 0, 2);
  const Expr placed =
      ops::Concat({BroadcastTo(key, {count, 1}), places, FullAlong(places, 1, 1, 1)}, 1);
  return Joined(stacks, {placed, key + Arange(key, count)});
}

// Takes the axes of a batch of one out of each block. An input's is the one that the signature
// states. In any other value that follows from the samples, it is the first of size 1.
void DropBatchAxes(Graph& graph, absl::Span<const ValueId> sampled, std::vector<Block>& blocks) {
  static constexpr int64_t kFirstOfOne = -1;
  const std::vector<bool> follows = Descendants(graph, sampled);
  const std::vector<bool> is_input = Marked(graph, sampled);
  ValueIds operands;
  std::vector<std::optional<int64_t>> axes;
  for (const Block& block : blocks) {
    operands.push_back(block.value);
    for (const ValueId part : block.parts) {
      operands.push_back(part);
      axes.emplace_back();
      if (follows[part]) axes.back() = kFirstOfOne;
      if (is_input[part]) axes.back() = graph.signature().ports.BatchAxisOf(graph.NameOf(part));
    }
  }
  const auto drop = [axes, parts = blocks[0].parts.size()](ExprSpan given) {
    Exprs results;
    for (auto axis = axes.begin(); !given.empty(); given.remove_prefix(1 + parts)) {
      Shape shape;
      for (const Expr part : given.subspan(1, parts)) {
        Shape own = part.shape();
        const std::optional<int64_t> dropped = *axis++;
        auto* at = dropped == kFirstOfOne ? std::ranges::find(own, 1)
                                          : own.begin() + dropped.value_or(std::ssize(own));
        if (at != own.end()) own.erase(at);
        shape = Joined(shape, own);
      }
      results.push_back(Reshape(given[0], shape));
    }
    return results;
  };
  const std::vector<ValueId> values = AppendFormula(graph, "alone", operands, blocks.size(), drop);
  for (size_t index = 0; index < blocks.size(); ++index) blocks[index].value = values[index];
}

std::vector<ValueId> AppendForSamples(Graph& graph, const ManyGradients& asked,
                                      absl::Span<const ValueId> values) {
  const std::vector<std::string> names = NamesOf(graph, asked.sampled);
  Ints axes;
  for (const std::string& name : names) axes.push_back(graph.signature().ports.BatchAxisOf(name));
  ValueIds operands(asked.sampled.begin(), asked.sampled.end());
  ValueIds items = operands;
  if (asked.keys) {
    operands.push_back(asked.keys->step);
    items.insert(items.end(), {asked.keys->placed, asked.keys->part});
  }
  std::vector<Mapping> mappings;
  for (const ValueId stack :
       AppendFormula(graph, "samples", operands, items.size(),
                     [=](ExprSpan given) { return LoneSamples(given, names, axes); })) {
    mappings.push_back({items[mappings.size()], stack});
  }
  return AppendMap(graph, mappings, values, asked.memory_limit);
}

}  // namespace

Request RequestManyGradients(Graph graph, const ManyGradients& asked,
                             const DerivativeOptions& options, Warnings* warnings) {
  JoinPieces(graph, asked.ends, asked.wrt, options);
  std::vector<Block> blocks = AppendBlocks(graph, asked, warnings);
  if (!asked.sampled.empty()) DropBatchAxes(graph, asked.sampled, blocks);
  Request request;
  for (const Block& block : blocks) {
    request.names.push_back(block.name);
    request.results.push_back(block.value);
  }
  if (asked.derivative != Derivative::kJacobian)
    request.losses.assign(asked.ends.begin(), asked.ends.end());
  if (!asked.sampled.empty()) {
    for (ValueId& loss : request.losses) loss = graph.Append("reduce_sum", {loss}, "loss/sum");
    request.results = AppendForSamples(graph, asked, Joined(request.results, request.losses));
    request.losses.assign(request.results.begin() + std::ssize(blocks), request.results.end());
    request.results.resize(blocks.size());
  }
  request.variables = VariablesFor(graph, asked.wrt, options);
  request.graph = std::make_shared<Graph>(std::move(graph));
  return request;
}

}  // namespace flatgrad::runtime
