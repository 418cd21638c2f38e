#include "runtime/execute/flow/branch.h"

#include "ops/support/indexing.h"
#include "runtime/execute/flow/body.h"
#include "runtime/execute/flow/procedure.h"

namespace flatgrad::runtime {
namespace {

using ops::Exprs;
using ops::ExprSpan;

// Its operands are the branches', and then the condition. Routine 0 is `else`, and 1 is `then`.
class Branch final : public Procedure {
 public:
  explicit Branch(std::vector<std::unique_ptr<Routine>> routines)
      : Procedure("if", std::move(routines)) {}

 private:
  Runner& Taken(Machine& machine, VarSpan operands) const {
    return machine.RunnerOf(routine(*operands.back().data() == std::byte{0} ? 0 : 1));
  }

  Vars Run(Machine& machine, VarSpan operands, const Mask& /*wanted*/) const override {
    Vars results;
    machine.Call(Taken(machine, operands), operands.first(operands.size() - 1), results);
    return results;
  }

  // One call needs no tape, and so no forward run.
  Vars RunPartner(Machine& machine, VarSpan operands, VarSpan upstreams,
                  const Mask& wanted) const override {
    Vars gradients(operands.size());
    machine.CallPartner(Taken(machine, operands), operands.first(operands.size() - 1), upstreams,
                        wanted, gradients);
    return gradients;
  }
};

std::unique_ptr<Routine> RoutineOf(const Vocabulary& vocabulary, const Callee& body,
                                   const std::vector<Tensor>& constants) {
  return std::make_unique<Routine>(
      [&vocabulary, body](ProgramBuilder& builder, ops::Tracer& tracer, ExprSpan operands) {
        return ExpandBody(vocabulary, body, tracer, operands, &builder);
      },
      NodesOf({body.function}), constants, vocabulary.procedures().folded());
}

}  // namespace

Exprs ExpandIf(const Vocabulary& vocabulary, const ops::Call& call) {
  const ops::Expr condition = AsScalar(call[0], "the condition");
  const ExprSpan operands = OperandsFrom(call, 1);
  const Callee otherwise = BodyOf(vocabulary, call, "else", operands.size());
  const Callee then = BodyOf(vocabulary, call, "then", operands.size());
  Require(then.outputs.size() == otherwise.outputs.size(), "function ", Quoted(then.function->name),
          " has ", then.outputs.size(), " outputs, but function ", Quoted(otherwise.function->name),
          " has ", otherwise.outputs.size());
  ProgramBuilder* builder = BuilderOf(call);
  if (builder == nullptr || condition.IsConstant()) {
    return ExpandBody(vocabulary, condition.ReadInt() != 0 ? then : otherwise, call.tracer(),
                      operands);
  }

  const std::vector<Tensor> constants = ConstantsAmong(operands);
  const auto branch =
      vocabulary.procedures().Intern("if " + call.attrs().ToString(), constants, [&] {
        std::vector<std::unique_ptr<Routine>> routines;
        routines.push_back(RoutineOf(vocabulary, otherwise, constants));
        routines.push_back(RoutineOf(vocabulary, then, constants));
        return std::make_shared<const Branch>(std::move(routines));
      });
  const auto types_of = [&](size_t side) {
    return branch->routine(side).ResultTypes(TypesOf(operands), *builder->control());
  };
  Procedure::Results results{.count = then.outputs.size(), .types = types_of(0)};
  if (results.types && results.types != types_of(1)) results.types.reset();
  Exprs all(operands.begin(), operands.end());
  all.push_back(condition);
  return branch->Apply(*builder, all, results);
}

}  // namespace flatgrad::runtime
