#include "runtime/transform/values/callees.h"

#include "ops/vocabulary/control_ops.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {

void Callees::Each::Replace(Node& node, const std::string& other) const {
  if (attr.empty()) {
    node.op = other;
  } else {
    node.attrs.Set(attr, other);
  }
}

Callees Callees::Of(const Graph& graph, const Node& node) {
  Callees callees;
  if (graph.FindFunction(node.op) != nullptr) {
    callees.functions = {{"", node.op}};
  } else if (node.op == "if" || node.op == "while" || node.op == "scan") {
    for (const char* attr : {"body", "cond", "else", "then"}) {
      const Attr* name = node.attrs.Find(attr);
      if (name != nullptr && graph.FindFunction(name->AsString()) != nullptr) {
        callees.functions.push_back({attr, name->AsString()});
      }
    }
    callees.is_loop = node.op != "if";
    callees.first_operand = node.op == "scan" || node.inputs.empty() ? 0 : 1;
  }
  callees.passed_on = node.inputs.size() - callees.first_operand;
  if (callees.is_loop) {
    callees.has_counter = AttrOr(node, "counter", false).AsBool();
    callees.passed_on = std::min<size_t>(callees.passed_on, AttrOr(node, "captured", 0).AsInt());
  }
  callees.has_partner = std::ranges::any_of(callees.functions, [&](const Each& each) {
    return graph.FindFunction(absl::StrCat(each.name, ops::kPartnerSuffix)) != nullptr;
  });
  return callees;
}

bool RunsAny(const Node& node, const std::set<std::string>& functions) {
  const auto is_listed = [&](const std::string& name) { return functions.contains(name); };
  return is_listed(node.op) || std::ranges::any_of(BodiesOf(node.op, node.attrs), is_listed);
}

}  // namespace flatgrad::runtime
