#include "ops/vocabulary/control_ops.h"

#include "graph/trimming.h"

namespace flatgrad::runtime {
namespace {

std::vector<ops::Op> Records() {
  if constexpr (!Keeps("if") && !Keeps("while") && !Keeps("scan")) return {};
  using ops::FirstState, ops::Many, ops::Optional, ops::RequiredAttr, ops::Untyped;
  return {
      {
          .name = "if",
          .doc = "The results of the function `then` if the condition is true, and else those of "
                 "`else`. Both take the operands, and only one runs.",
          .inputs = {ops::Condition("condition"), Many(Optional(Untyped("operands")))},
          .outputs = {Many("results")},
          .attrs = {RequiredAttr("then", AttrType::kString),
                    RequiredAttr("else", AttrType::kString)},
          .dtypes = ops::kAllTypes,
      },
      {
          .name = "while",
          .doc = "Replaces the carried operands by the first results of the function `body`, for "
                 "as long as `cond` is true and at most `limit` times. Its further results are "
                 "stacked. The last operands are captured, and stay as they are.",
          .inputs = {Optional(ops::Index("limit")),
                     Many(Optional(FirstState(Untyped("operands"))))},
          .outputs = {Many("results")},
          .attrs = {RequiredAttr("body", AttrType::kString),
                    ops::OptionalAttr("cond", AttrType::kString),
                    {"captured", 0},
                    {"counter", false}},
          .dtypes = ops::kAllTypes,
      },
      {
          .name = "scan",
          .doc = "A loop like `while` over the first axis of the scanned operands, which lie "
                 "between the carried and the captured ones. The body takes one slice of each.",
          .inputs = {Many(FirstState(Untyped("operands")))},
          .outputs = {Many("results")},
          .attrs = {RequiredAttr("body", AttrType::kString),
                    {"scanned", 1},
                    {"captured", 0},
                    {"counter", false}},
          .dtypes = ops::kAllTypes,
      },
  };
}

}  // namespace

const ops::OpRegistry& ControlOps() {
  static const ops::OpRegistry* const kRegistry = [] {
    auto* registry = new ops::OpRegistry(&ops::BuiltinOps());
    for (ops::Op& op : Records()) registry->Add(std::move(op));
    return registry;
  }();
  return *kRegistry;
}

std::vector<std::string> BodiesOf(absl::string_view op, const Attrs& attrs) {
  std::vector<std::string> names;
  if (op != "if" && op != "while" && op != "scan") return names;
  for (const Attrs::Entry& entry : attrs) {
    if (entry.value.ConvertsTo(AttrType::kString)) names.push_back(entry.value.AsString());
  }
  return names;
}

const Graph& BodyNamed(const Vocabulary& vocabulary, const std::string& name) {
  const Graph* function = vocabulary.FindFunction(name);
  if (function == nullptr) Refuse("the graph has no function named ", Quoted(name));
  return *function;
}

}  // namespace flatgrad::runtime
