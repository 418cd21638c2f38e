#include "runtime/execute/flow/compiled_flow.h"

#include "ops/language/tracer.h"

namespace flatgrad::runtime {

Routine::Trace TraceOf(const Vocabulary& vocabulary, const Callee& body, int first_origin) {
  return [=, &vocabulary](ProgramBuilder& builder, ops::Tracer& tracer, ops::ExprSpan operands) {
    ops::Exprs results = vocabulary.ExpandBody(
        body, tracer, operands, [&](int node) { builder.SetOrigin(first_origin + node); });
    builder.SetOrigin(-1);
    return results;
  };
}

std::shared_ptr<const Graph> NodesOf(std::initializer_list<const Graph*> functions) {
  auto names = std::make_shared<Graph>();
  for (const Graph* function : functions) {
    if (function == nullptr) continue;
    for (const Node& node : function->nodes) {
      names->nodes.push_back({.name = node.name, .op = node.op, .origin = node.origin});
    }
  }
  return names;
}

ProgramBuilder& BuilderOf(const ops::Call& call) {
  return dynamic_cast<ProgramBuilder&>(call.tracer().emitter());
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
