#include "runtime/execute/mapping/map.h"

#include <algorithm>

#include "base/memory.h"
#include "graph/elements.h"
#include "ops/vocabulary/loop.h"
#include "runtime/execute/flow/compiled_flow.h"
#include "runtime/execute/mapping/batcher.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

// The most for an intermediate value of one group of items.
constexpr int64_t kGroupBytes = 64 << 20;
// A run holds several such values at a time.
constexpr int64_t kValuesUnderALimit = 32;

// Branches and loops by their definitions, so that the items go through the bodies together.
class WrittenOutFlow final : public ControlFlow {
 public:
  Exprs ExpandBranch(const Vocabulary& vocabulary, const ops::Call& call,
                     const BranchCall& branch) override {
    return vocabulary.ExpandBody(branch.condition.ReadInt() != 0 ? branch.then : branch.otherwise,
                                 call.tracer(), branch.operands);
  }
  Exprs ExpandLoop(const ops::Call& call, const LoopCall& loop) override {
    return dynamic_cast<Batcher&>(call.tracer().emitter()).Briefly([&] { return loop.Unroll(); });
  }
};

// The part of a graph from its leaves and the items to the results.
struct Body {
  Body(const Graph& whole, absl::Span<const Mapping> mappings, absl::Span<const ValueId> results)
      : graph(whole), item_count(mappings.size()), last_reader(whole.value_count(), -1) {
    Callee part;
    part.function = &graph;
    part.outputs = outputs = {results.begin(), results.end()};
    for (const Mapping& mapping : mappings) part.inputs.push_back(mapping.item);
    std::vector<bool> needed = part.Needed();
    inputs = part.inputs;
    for (const ValueId item : inputs) needed[item] = false;
    for (const Leaf& leaf : graph.leaves) {
      if (needed[leaf.value]) inputs.push_back(leaf.value);
    }
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      if (!ProducesAny(graph.nodes[index], needed)) continue;
      nodes.push_back(index);
      for (const ValueId input : graph.nodes[index].inputs) {
        if (input != kNoValue) last_reader[input] = index;
      }
    }
    for (const ValueId output : outputs) last_reader[output] = -1;
  }

  const Graph graph;
  const Vocabulary written_out{graph, std::make_unique<WrittenOutFlow>()};
  const Vocabulary compiled{graph, std::make_unique<CompiledFlow>()};
  const size_t item_count;
  std::vector<ValueId> inputs;  // The items, and then the leaves.
  std::vector<ValueId> outputs;
  std::vector<int> nodes;
  std::vector<int> last_reader;
};

ProgramBuilder& BuilderBelow(ops::Emitter* emitter) {
  while (const auto* batcher = dynamic_cast<Batcher*>(emitter)) emitter = &batcher->below();
  return dynamic_cast<ProgramBuilder&>(*emitter);
}

// The expansion of a body for one group of items. A node whose items cannot go together is expanded
// for each of them, and so are those after it for as long as the items' shapes differ.
class Group final : public ops::Tracer::Holder {
 public:
  Group(const Body& body, ops::Tracer& outer, int64_t count)
      : Holder(outer),
        body_(body),
        outer_(outer),
        count_(count),
        batcher_(outer.emitter(), count) {}

  Exprs Expand(ExprSpan operands) {
    for (size_t index = 0; index < operands.size(); ++index)
      Set(body_.inputs[index], operands[index], index < body_.item_count);
    ProgramBuilder& builder = BuilderBelow(&batcher_);
    for (const int index : body_.nodes) {
      builder.SetOrigin(index);
      const Node& node = body_.graph.nodes[index];
      if (!ExpandsTogether(node)) ExpandApart(node);
      for (const ValueId output : node.outputs) {
        if (IsStack(output)) largest_ = std::max(largest_, values_[output].type().bytes());
      }
      for (const ValueId input : node.inputs) {
        if (input == kNoValue || body_.last_reader[input] != index) continue;
        values_[input] = {};
        ragged_.erase(input);
      }
    }
    Exprs stacks;
    for (const ValueId output : body_.outputs) {
      Require(!ragged_.contains(output), Quoted(body_.graph.NameOf(output)),
              " has another shape for each sample, so those do not make one array.");
      stacks.push_back(outer_.Wrap(batcher_.StackOf(values_[output].value())));
    }
    return stacks;
  }

  int64_t largest_item_bytes() const { return largest_; }

  void VisitHeld(absl::FunctionRef<void(Expr)> visit) override {
    for (const Expr x : values_) {
      if (x) visit(batcher_.Lowered(x.value()).value);
    }
    for (const auto& [value, items] : ragged_) std::ranges::for_each(items, visit);
  }

 private:
  void Set(ValueId value, Expr below, bool is_stack) {
    values_[value] = tracer_.Wrap(batcher_.Lift(below.value(), is_stack));
  }

  bool IsStack(ValueId value) const {
    return value != kNoValue && values_[value] && batcher_.Lowered(values_[value].value()).is_stack;
  }

  bool Varies(const Node& node) const {
    return std::ranges::any_of(node.inputs,
                               [&](ValueId x) { return IsStack(x) || ragged_.contains(x); });
  }

  bool ExpandsTogether(const Node& node) {
    if (std::ranges::any_of(node.inputs, [&](ValueId x) { return ragged_.contains(x); }) ||
        (!Varies(node) && !body_.compiled.Callees(node).empty())) {
      return false;
    }
    try {
      body_.written_out.Expand(node, tracer_, values_);
      return true;
    } catch (const Batcher::Apart&) {
      return false;
    }
  }

  void ExpandApart(const Node& node) {
    const bool varies = Varies(node);
    const bool is_nested = dynamic_cast<Batcher*>(&outer_.emitter()) != nullptr;
    std::vector<Expr> own(values_.size());
    for (int64_t item = 0; item < (varies ? count_ : 1); ++item) {
      for (const ValueId x : node.inputs) {
        if (x == kNoValue) continue;
        own[x] = ragged_.contains(x) ? ragged_[x][item]
                                     : outer_.Wrap(batcher_.ItemOf(values_[x].value(), item));
      }
      (is_nested ? body_.written_out : body_.compiled).Expand(node, outer_, own);
      for (const ValueId y : node.outputs) {
        if (y != kNoValue) ragged_[y].push_back(own[y]);
      }
    }
    for (const ValueId y : node.outputs) {
      if (y == kNoValue) continue;
      const Exprs& items = ragged_[y];
      if (std::ranges::any_of(items, [&](Expr x) { return x.type() != items[0].type(); })) continue;
      Set(y, varies ? Stack(items) : items[0], varies);
      ragged_.erase(y);
    }
  }

  const Body& body_;
  ops::Tracer& outer_;
  const int64_t count_;
  Batcher batcher_;
  ops::Tracer tracer_{batcher_};
  std::vector<Expr> values_{static_cast<size_t>(body_.graph.value_count())};  // Of that tracer.
  std::map<ValueId, Exprs> ragged_;                                           // Of the outer one.
  int64_t largest_ = 0;
};

// The first expansion tells how large the values are. If the items must then go in groups, nothing
// reads it, and the compiler drops it.
Exprs ExpandMap(const Body& body, ExprSpan operands, int64_t memory_limit) {
  const int64_t count = operands[0].dim(0);
  int64_t item_bytes = 0;
  const auto expand = [&](int64_t first, int64_t size) {
    Exprs own(operands.begin(), operands.end());
    for (Expr& x : absl::MakeSpan(own).first(body.item_count))
      x = count == 0 ? FullAlong(x, 0, size, 0) : Slice(x, 0, first, size);
    Group group(body, operands[0].tracer(), size);
    Exprs stacks = group.Expand(own);
    item_bytes = group.largest_item_bytes();
    return stacks;
  };
  Exprs stacks = expand(0, std::max<int64_t>(count, 1));
  int64_t room =
      memory_limit > 0 ? std::min(kGroupBytes, memory_limit / kValuesUnderALimit) : kGroupBytes;
  for (Expr& stack : stacks) {
    if (count == 0) stack = Slice(stack, 0, 0, 0);
    room = std::max(room, stack.type().bytes());
  }
  const int64_t most = std::max<int64_t>(room / std::max<int64_t>(item_bytes, 1), 1);
  if (count <= most) return stacks;
  const int64_t size = DivideRoundingUp(count, DivideRoundingUp(count, most));
  std::vector<Exprs> pieces(stacks.size());
  for (int64_t first = 0; first < count; first += size) {
    const Exprs part = expand(first, std::min(size, count - first));
    for (size_t n = 0; n < part.size(); ++n) pieces[n].push_back(part[n]);
  }
  for (size_t n = 0; n < stacks.size(); ++n) stacks[n] = Concat(pieces[n], 0);
  return stacks;
}

}  // namespace

std::vector<ValueId> AppendMap(Graph& graph, absl::Span<const Mapping> mappings,
                               absl::Span<const ValueId> results, int64_t memory_limit) {
  const auto body = std::make_shared<const Body>(graph, mappings, results);
  ValueIds operands(body->inputs.begin(), body->inputs.end());
  std::ranges::transform(mappings, operands.begin(), &Mapping::stack);
  return AppendFormula(graph, "map", std::move(operands), results.size(),
                       [=](ExprSpan given) { return ExpandMap(*body, given, memory_limit); });
}

std::vector<ValueId> AppendFormula(Graph& graph, const char* name, ValueIds operands,
                                   size_t result_count, std::function<Exprs(ExprSpan)> formula) {
  // The space keeps it apart from any op that a file could mean.
  const std::string op = absl::StrCat(name, " ", graph.nodes.size());
  ExtendCustomOps(graph).Add({
      .name = op,
      .inputs = {ops::Many(ops::Untyped("operands"))},
      .outputs = {ops::Many("results")},
      .dtypes = ops::kAllTypes,
      .no_gradient = true,
      .expand = ops::Expansion(std::function<Exprs(const ops::Call&)>(
          [formula = std::move(formula)](const ops::Call& call) {
            return formula(call.inputs());
          })),
  });
  std::vector<ValueId> results;
  while (results.size() < result_count) results.push_back(graph.AddUnique(op));
  graph.nodes.push_back({name, op, std::move(operands), {results.begin(), results.end()}});
  return results;
}

}  // namespace flatgrad::runtime
