#include "runtime/transform/loops/hoist.h"

#include <algorithm>

#include "base/one_of.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;

// Whether the node is of one of the built-in `ops`, has operands, and leaves nothing out.
bool IsBuiltin(const Vocabulary& vocabulary, const Node& node,
               std::initializer_list<absl::string_view> ops) {
  return IsOneOf(node.op, ops) && !node.inputs.empty() &&
         std::ranges::count(node.inputs, kNoValue) == 0 &&
         std::ranges::count(node.outputs, kNoValue) == 0 &&
         vocabulary.Resolve(node.op).value_or(ops::OpUse()).op == ops::BuiltinOps().Find(node.op);
}

// For each value of a function, the one that it is a copy of, or else itself.
std::vector<ValueId> Sources(const Vocabulary& vocabulary, const Graph& function) {
  std::vector<ValueId> sources = AllValues(function);
  for (const Node& node : function.nodes) {
    if (IsBuiltin(vocabulary, node, {"identity"}))
      sources[node.outputs[0]] = sources[node.inputs[0]];
  }
  return sources;
}

// Marks the values that only rearrange a callee's inputs and constants. Computing them early is
// harmless, since nothing can go wrong while they run.
std::vector<bool> Rearrangements(const Vocabulary& vocabulary, const Callee& callee) {
  std::vector<bool> marked = Marked(*callee.function, callee.inputs);
  for (const ValueId value : callee.function->LeavesOf(LeafKind::kConstant)) marked[value] = true;
  for (const Node& node : callee.function->nodes) {
    if (IsBuiltin(vocabulary, node,
                  {"identity", "cast", "reshape", "squeeze", "expand_dims", "transpose",
                   "move_axis", "slice", "concat"})) {
      marked[node.outputs[0]] =
          std::ranges::all_of(node.inputs, [&](ValueId value) { return marked[value]; });
    }
  }
  return marked;
}

// The place of `value` among `count` inputs from `first` on, or `count`.
size_t PlaceAmong(const Callee& body, size_t first, size_t count, ValueId value) {
  const auto inputs = absl::MakeConstSpan(body.inputs).subspan(first, count);
  return std::ranges::find(inputs, value) - inputs.begin();
}

template <typename List>
void EraseBoth(List& list, size_t a, size_t b) {
  list.erase(list.begin() + std::max(a, b));
  list.erase(list.begin() + std::min(a, b));
}

bool IgnoresBoth(const Callee& callee, size_t a, size_t b) {
  if (callee.function == nullptr) return true;
  const std::vector<bool> needed = callee.Needed();
  return !needed[callee.inputs[a]] && !needed[callee.inputs[b]];
}

bool MayBeCut(const Vocabulary& vocabulary, const Callee& callee) {
  return callee.function == nullptr || !vocabulary.HasOwnPartner(*callee.function);
}

}  // namespace

void HoistReads(LoopCall& loop) {
  const Vocabulary& vocabulary = *loop.vocabulary;
  Callee& body = loop.body;
  if (!loop.counter || loop.captured == 0 || !MayBeCut(vocabulary, body)) return;
  const std::vector<ValueId> sources = Sources(vocabulary, *body.function);
  const std::vector<bool> needed = body.Needed();
  Callee views = body;
  views.inputs.erase(views.inputs.begin(), views.inputs.end() - loop.captured);
  const std::vector<bool> fixed = Rearrangements(vocabulary, views);
  for (const Node& node : body.function->nodes) {
    const bool gathers = IsBuiltin(vocabulary, node, {"gather"});
    if (!gathers && !IsBuiltin(vocabulary, node, {"read_list"})) continue;
    if (node.inputs.size() != (gathers ? 2U : 3U)) continue;  // It is refused if it runs.
    if (!ProducesAny(node, needed) || sources[node.inputs.back()] != body.inputs[0]) continue;
    views.outputs.assign(node.inputs.begin(), node.inputs.end() - 1);
    if (!std::ranges::all_of(views.outputs, [&](ValueId value) { return fixed[value]; })) continue;
    // A list of mixed shapes stays in the body, and so does a fault, which only counts if it runs.
    const absl::StatusOr<Expr> rows = Guarded([&] {
      const Exprs operands = vocabulary.ExpandBody(views, *loop.tracer, loop.Captured());
      if (!gathers) return ops::Apply("stack_list", operands);
      return MoveAxis(operands[0], AttrOr(node, "axis", 0).AsInt(), 0);
    });
    if (!rows.ok()) continue;
    loop.operands.insert(loop.operands.end() - loop.captured, *rows);
    ++loop.scanned;
    body.inputs.insert(body.inputs.end() - loop.captured, node.outputs[0]);
  }
}

HoistedWrites::HoistedWrites(LoopCall& loop) {
  const Vocabulary& vocabulary = *loop.vocabulary;
  if (!MayBeCut(vocabulary, loop.body) || !MayBeCut(vocabulary, loop.cond)) return;
  const std::vector<ValueId> sources = Sources(vocabulary, *loop.body.function);
  for (const Node& node : loop.body.function->nodes) {
    const bool appends = IsBuiltin(vocabulary, node, {"insert_list"}) && node.inputs.size() == 3;
    const bool writes = IsBuiltin(vocabulary, node, {"write_list"}) && node.inputs.size() == 4;
    if ((appends || writes) && node.outputs.size() == 2) TryToHoist(node, sources, loop);
  }
}

void HoistedWrites::TryToHoist(const Node& node, const std::vector<ValueId>& sources,
                               LoopCall& loop) {
  const size_t first = loop.first_carried();
  size_t places[2];
  for (const int part : {0, 1}) {
    places[part] = PlaceAmong(loop.body, first, loop.carried, sources[node.inputs[part]]);
    if (places[part] == loop.carried) return;
    if (sources[loop.body.outputs[places[part]]] != node.outputs[part]) return;
  }
  const auto [items, shapes] = places;
  Callee body = loop.body;
  EraseBoth(body.outputs, items, shapes);
  body.outputs.insert(body.outputs.end(), node.inputs.begin() + 2, node.inputs.end());
  if (!IgnoresBoth(body, first + items, first + shapes) ||
      !IgnoresBoth(loop.cond, first + items, first + shapes)) {
    return;
  }
  writes_.push_back(
      {items, shapes, loop.operands[items], loop.operands[shapes], node.inputs.size() == 4});
  loop.body = std::move(body);
  EraseBoth(loop.operands, items, shapes);
  loop.carried -= 2;
  EraseBoth(loop.body.inputs, first + items, first + shapes);
  if (loop.has_cond()) EraseBoth(loop.cond.inputs, first + items, first + shapes);
}

Exprs HoistedWrites::Restore(Exprs results) const {
  for (auto write = writes_.rbegin(); write != writes_.rend(); ++write) {
    const Expr rows = results.back();
    results.pop_back();
    Expr indices;
    if (write->indexed) {
      indices = Reshape(results.back(), {results.back().size()});
      results.pop_back();
    } else {
      indices = Arange(rows, rows.dim(0)) + ops::Apply("size_list", {write->items, write->shapes});
    }
    const Exprs list = ops::ApplyAll("scatter_list", {write->items, write->shapes, indices, rows});
    const bool items_first = write->items_place < write->shapes_place;
    const auto [low, high] = std::minmax(write->items_place, write->shapes_place);
    results.insert(results.begin() + low, list[items_first ? 0 : 1]);
    results.insert(results.begin() + high, list[items_first ? 1 : 0]);
  }
  return results;
}

}  // namespace flatgrad::runtime
