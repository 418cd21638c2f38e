#include "io/models/kit/draft.h"

#include <algorithm>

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
  if (!node.origin) node.origin = origin;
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
  if (body_count_ == 0) graph = {};  // Only bodies need its names.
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
  Graph graph;
  graph.leaves = std::move(unchecked.leaves);
  graph.nodes = std::move(unchecked.nodes);
  graph.outputs = std::move(unchecked.outputs);
  graph.losses = std::move(unchecked.losses);
  graph.functions = std::move(unchecked.functions);
  graph.metadata = std::move(unchecked.metadata);
  std::vector<ValueId> numbers(unchecked.value_count(), kNoValue);
  const auto renumber = [&](ValueId& value) {
    if (value == kNoValue) return;
    if (numbers[value] == kNoValue) numbers[value] = graph.Intern(unchecked.NameOf(value));
    value = numbers[value];
  };
  // Where no value may be left out, "" stands in for the checks to refuse.
  const auto renumber_required = [&](ValueId& value) {
    renumber(value);
    if (value == kNoValue) value = graph.Intern("");
  };
  for (Leaf& leaf : graph.leaves) renumber_required(leaf.value);
  for (Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, renumber);
    for (ValueId& output : node.outputs) {
      renumber(output);
      if (node.name.empty() && output != kNoValue) node.name = graph.NameOf(output);
    }
  }
  std::ranges::for_each(graph.outputs, renumber_required);
  std::ranges::for_each(graph.losses, renumber_required);
  return OrRefuse(GraphBuilder(std::move(graph)).Build());
}

}  // namespace flatgrad::importers
