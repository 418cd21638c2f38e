#include "runtime/execute/flow/body.h"

#include "ops/language/tracer.h"
#include "ops/vocabulary/control_ops.h"

namespace flatgrad::runtime {

Callee BodyOf(const Vocabulary& vocabulary, const ops::Call& call, absl::string_view name,
              size_t input_count) {
  Callee body(BodyNamed(vocabulary, call.String(name)));
  Require(body.inputs.size() == input_count, "function ", Quoted(body.function->name), " has ",
          body.inputs.size(), " inputs, but is given ", input_count, " operands");
  return body;
}

ops::ExprSpan OperandsFrom(const ops::Call& call, size_t first) {
  for (size_t index = first; index < call.inputs().size(); ++index) {
    Require(static_cast<bool>(call[index]), "input ", index, " may not be left out");
  }
  return call.inputs().subspan(std::min(first, call.inputs().size()));
}

ops::Exprs ExpandBody(const Vocabulary& vocabulary, const Callee& body, ops::Tracer& tracer,
                      ops::ExprSpan operands, ProgramBuilder* builder, int first_origin) {
  if (vocabulary.HasOwnPartner(*body.function)) {
    return tracer.Apply(vocabulary.Resolve(body.function->name).value(), operands, {},
                        static_cast<int>(body.outputs.size()));
  }
  ops::Exprs results = vocabulary.Inline(body, tracer, operands, [&](int node) {
    if (builder != nullptr) builder->SetOrigin(first_origin + node);
  });
  if (builder != nullptr) builder->SetOrigin(-1);
  return results;
}

std::shared_ptr<const Graph> NodesOf(std::initializer_list<const Graph*> functions) {
  auto names = std::make_shared<Graph>();
  for (const Graph* function : functions) {
    if (function == nullptr) continue;
    for (const Node& node : function->nodes) names->nodes.push_back({node.name, node.op});
  }
  return names;
}

ProgramBuilder* BuilderOf(const ops::Call& call) {
  return dynamic_cast<ProgramBuilder*>(&call.tracer().emitter());
}

Types TypesOf(ops::ExprSpan values) {
  Types types;
  for (const ops::Expr value : values) types.push_back(value.type());
  return types;
}

std::vector<Tensor> ConstantsAmong(ops::ExprSpan operands) {
  std::vector<Tensor> constants;
  for (const ops::Expr operand : operands) {
    constants.push_back(operand.IsConstant() ? operand.Read() : Tensor());
  }
  return constants;
}

}  // namespace flatgrad::runtime
