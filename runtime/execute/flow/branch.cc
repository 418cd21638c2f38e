// An `if` as it runs.
#include "runtime/execute/flow/compiled_flow.h"

namespace flatgrad::runtime {
namespace {

// Its operands are the branches', and then the condition. Routine 0 is `else`, and 1 is `then`.
class Branch final : public Procedure {
 public:
  Branch(std::vector<std::unique_ptr<Routine>> routines, absl::Span<const Tensor> constants)
      : Procedure("if", std::move(routines), constants) {}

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

}  // namespace

ops::Exprs CompiledFlow::ExpandBranch(const Vocabulary& vocabulary, const ops::Call& call,
                                      const BranchCall& branch) {
  RequireControlFlow(call.op());
  ProgramBuilder& builder = BuilderOf(call);
  if (builder.backend().device() != nullptr) {
    // The condition becomes a guard of the plan, so that the side which it takes runs there.
    return vocabulary.ExpandBody(branch.condition.ReadInt() != 0 ? branch.then : branch.otherwise,
                                 call.tracer(), branch.operands);
  }
  const std::vector<Tensor> constants = ConstantsAmong(branch.operands);
  const auto procedure = procedures_.Intern("if " + call.attrs().ToString(), constants, [&] {
    std::vector<std::unique_ptr<Routine>> routines;
    for (const Callee* body : {&branch.otherwise, &branch.then}) {
      routines.push_back(std::make_unique<Routine>(
          TraceOf(vocabulary, *body), NodesOf({body->function}), constants, builder.backend()));
    }
    return std::make_shared<const Branch>(std::move(routines), constants);
  });
  const auto types_of = [&](size_t side) {
    return procedure->routine(side).ResultTypes(TypesOf(branch.operands), *builder.control());
  };
  Procedure::Results results{.count = branch.then.outputs.size(), .types = types_of(0)};
  if (results.types && results.types != types_of(1)) results.types.reset();
  ops::Exprs all = branch.operands;
  all.push_back(branch.condition);
  return procedure->Apply(builder, all, results);
}

}  // namespace flatgrad::runtime
