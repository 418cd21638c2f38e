#include "io/models/samediff/dataflow/outline.h"

#include <set>

#include "absl/container/flat_hash_set.h"

namespace flatgrad::importers::samediff {
namespace {

struct Region {
  std::set<int> nodes;
  ValueIds constants;
};

Region Gather(const Outlined& from, const ValueIds& parameters, ValueIds waiting,
              absl::FunctionRef<bool(ValueId)> inside, std::set<ValueId>& captured) {
  Region region;
  absl::flat_hash_set<ValueId> seen(parameters.begin(), parameters.end());
  while (!waiting.empty()) {
    const ValueId value = waiting.back();
    waiting.pop_back();
    if (value == kNoValue || !seen.insert(value).second) continue;
    if (from.constants.contains(value)) {
      region.constants.push_back(value);
    } else if (!inside(value)) {
      captured.insert(value);
    } else if (region.nodes.insert(from.producers[value]).second) {
      const ValueIds& inputs = from.graph.nodes[from.producers[value]].inputs;
      waiting.insert(waiting.end(), inputs.begin(), inputs.end());
    }
  }
  return region;
}

Graph FunctionOf(const Outlined& from, const Region& region, const ValueIds& inputs,
                 const ValueIds& results) {
  Graph function;
  const auto copied = [&](ValueIds values) {
    for (ValueId& value : values) {
      if (value != kNoValue) value = function.Intern(from.graph.NameOf(value));
    }
    return values;
  };
  for (const ValueId input : copied(inputs)) function.leaves.push_back({.value = input});
  for (const ValueId constant : region.constants) {
    function.AppendLeaf(LeafKind::kConstant, from.graph.NameOf(constant),
                        from.constants.at(constant));
  }
  for (const int index : region.nodes) {
    const Node& node = from.graph.nodes[index];
    function.nodes.push_back(
        {node.name, node.op, copied(node.inputs), copied(node.outputs), node.attrs});
  }
  for (const ValueId result : copied(results)) function.outputs.push_back(result);
  return function;
}

}  // namespace

Outline OutlinePair(const Outlined& from, const ValueIds& parameters, const ValueIds (&results)[2],
                    absl::FunctionRef<bool(ValueId)> inside) {
  std::set<ValueId> captured;
  const Region first = Gather(from, parameters, results[0], inside, captured);
  const Region second = Gather(from, parameters, results[1], inside, captured);
  ValueIds inputs = parameters;
  inputs.insert(inputs.end(), captured.begin(), captured.end());
  return {
      {FunctionOf(from, first, inputs, results[0]), FunctionOf(from, second, inputs, results[1])},
      {captured.begin(), captured.end()}};
}

}  // namespace flatgrad::importers::samediff
