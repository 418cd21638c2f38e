#include "ops/vocabulary/control_ops.h"

#include "ops/support/indexing.h"
#include "ops/vocabulary/loop.h"

namespace flatgrad::runtime {
namespace {

std::vector<ops::Op> Records() {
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

ops::Exprs ExpandControl(const Vocabulary& vocabulary, ControlFlow* flow, const ops::Call& call) {
  if (call.op().name != "if") {
    const LoopCall loop(vocabulary, call);
    return flow != nullptr ? flow->ExpandLoop(call, loop) : loop.Unroll();
  }
  BranchCall branch{AsScalar(call[0], "the condition"), OperandsFrom(call, 1)};
  auto& [condition, operands, otherwise, then] = branch;
  otherwise = BodyOf(vocabulary, call.attrs(), "else", operands.size());
  then = BodyOf(vocabulary, call.attrs(), "then", operands.size());
  Require(then.outputs.size() == otherwise.outputs.size(), "function ", Quoted(then.function->name),
          " has ", then.outputs.size(), " outputs, but function ", Quoted(otherwise.function->name),
          " has ", otherwise.outputs.size());
  if (flow != nullptr && !condition.IsConstant())
    return flow->ExpandBranch(vocabulary, call, branch);
  return vocabulary.ExpandBody(condition.ReadInt() != 0 ? then : otherwise, call.tracer(),
                               operands);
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

Callee BodyOf(const Vocabulary& vocabulary, const Attrs& attrs, absl::string_view name,
              size_t input_count) {
  Callee body(BodyNamed(vocabulary, attrs.at(name).AsString()));
  Require(body.inputs.size() == input_count, "function ", Quoted(body.function->name), " has ",
          body.inputs.size(), " inputs, but is given ", input_count, " operands");
  return body;
}

ops::Exprs OperandsFrom(const ops::Call& call, size_t first) {
  ops::Exprs operands;
  for (size_t index = first; index < call.inputs().size(); ++index) {
    Require(static_cast<bool>(call[index]), "input ", index, " may not be left out");
    operands.push_back(call[index]);
  }
  return operands;
}

}  // namespace flatgrad::runtime
