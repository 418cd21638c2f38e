#include "io/models/kit/draft.h"

#include "absl/cleanup/cleanup.h"
#include "base/refusal.h"
#include "graph/graph_builder.h"
#include "graph/metadata.h"

namespace flatgrad::importers {

std::string Value::name() const { return *this ? draft->graph.NameOf(id) : ""; }

ValueIds IdsOf(ValueSpan values) {
  ValueIds ids;
  for (const Value value : values) ids.push_back(value.id);
  return ids;
}

Value Draft::Fresh(absl::string_view wanted) {
  const ValueId id = AddUnique(wanted);
  allowance.Spend(graph.NameOf(id).size());
  if (open_body != 0) body_of[graph.NameOf(id)] = open_body;
  return {this, id};
}

Value Draft::AddInput(Value value, std::optional<DType> dtype, std::optional<Shape> shape) {
  graph.leaves.push_back({LeafKind::kInput, value.id, dtype, std::move(shape)});
  return value;
}

Value Draft::AddStored(Value value, LeafKind kind, Tensor data) {
  graph.leaves.push_back({kind, value.id, data.dtype(), data.shape(), std::move(data)});
  return value;
}

void Draft::AddNode(Node node) {
  allowance.Spend(node.name.size());
  graph.nodes.push_back(std::move(node));
}

Value Draft::RandomKey() {
  if (!random_key) {
    random_key = {this, AddUnique("random_key")};
    AddStored(random_key, LeafKind::kConstant, Tensor::Scalar(kInt64, 0));
    graph.metadata[metadata::kRandomKey] = random_key.name();
  }
  return random_key;
}

Body Draft::AddBody(const char* attribute, absl::FunctionRef<void(Body&)> fill) {
  Body body = {attribute, ++body_count_};
  const absl::Cleanup close = [&, outer = std::exchange(open_body, body.number)] {
    open_body = outer;
  };
  fill(body);
  return body;
}

Graph Draft::Finish(absl::FunctionRef<void(Graph&)> while_flat) {
  Graph flat = Checked(graph);
  while_flat(flat);
  if (body_count_ > 0) return OutlineBodies(std::move(flat));
  return flat;
}

std::vector<bool> UsedValues(const Graph& graph) {
  std::vector<bool> used(graph.value_count());
  for (const Node& node : graph.nodes) MarkOperands(node, used);
  for (const ValueId output : graph.outputs) used[output] = true;
  return used;
}

Graph Checked(Graph& unchecked) {
  const auto names_of = [&](absl::Span<const ValueId> values) {
    absl::InlinedVector<absl::string_view, 8> names;
    for (const ValueId value : values) {
      names.push_back(value == kNoValue ? absl::string_view() : unchecked.NameOf(value));
    }
    return names;
  };
  GraphBuilder builder;
  for (const Leaf& leaf : std::exchange(unchecked.leaves, {})) {
    const absl::string_view name = names_of({leaf.value})[0];
    if (leaf.kind == LeafKind::kInput) builder.Input(name, leaf.dtype, leaf.shape, leaf.data);
    if (leaf.kind == LeafKind::kParameter) builder.Parameter(name, leaf.data);
    if (leaf.kind == LeafKind::kConstant) builder.Constant(name, leaf.data);
  }
  for (Node& node : std::exchange(unchecked.nodes, {})) {
    builder.AddNode(node.op, names_of(node.inputs), names_of(node.outputs), std::move(node.attrs),
                    node.name);
  }
  for (const absl::string_view name : names_of(unchecked.outputs)) builder.Output(name);
  for (const absl::string_view name : names_of(unchecked.losses)) builder.Loss(name);
  for (Graph& function : unchecked.functions) builder.AddFunction(std::move(function));
  for (const auto& [key, value] : unchecked.metadata) builder.SetMetadata(key, value);
  return OrRefuse(std::move(builder).Build());
}

}  // namespace flatgrad::importers
