#include "backends/reference/reference.h"

#include <algorithm>

#include "ops/primitives/interpret.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::reference {
namespace {

using ops::Form;
using ops::Id;
using ops::Program;

struct Listed final : runtime::Executable {
  std::unique_ptr<runtime::Execution> NewExecution() const override;

  Program program;
  std::vector<Id> outputs;
  runtime::KnownValues known;
  std::vector<int> lines;
};

class LineByLine final : public runtime::Execution {
 public:
  explicit LineByLine(const Listed& listed) : listed_(listed), program_(listed.program) {}

  void Run(const ops::Buffers& buffers, runtime::Workspace& /*workspace*/,
           const ops::RunControl& control) override {
    runtime::KnownValues roots = listed_.known;
    for (size_t index = 0; index < listed_.outputs.size(); ++index) {
      const Id root = program_.values[listed_.outputs[index]].root;
      roots[root] = Tensor::Borrow(program_.values[root].type, buffers.outputs[index], nullptr);
    }
    for (const int index : listed_.lines) {
      control.RefuseIfCancelled();
      const Program::Line& line = program_.lines[index];
      std::vector<Tensor> inputs;
      for (const Id id : line.instruction.inputs) {
        const Program::Value& view = program_.values[id];
        inputs.push_back(ops::GatherStrided(Root(view.root, buffers, roots), view.type.shape,
                                            view.strides, view.offset));
      }
      std::vector<Tensor> results;
      for (const Id id : line.results()) {
        // A value that was folded is shared, so a line that runs for another of its results gets
        // new memory.
        if (!roots.contains(id) || listed_.known.contains(id))
          roots[id] = Tensor::Uninitialized(program_.values[id].type);
        results.push_back(roots[id]);
      }
      try {
        ops::InterpretInto(line.instruction, inputs, absl::MakeSpan(results), control);
      } catch (const Refusal& refusal) {
        throw runtime::LineRefusal{line.origin, refusal.status};
      }
    }
  }

 private:
  Tensor Root(Id root, const ops::Buffers& buffers, const runtime::KnownValues& roots) const {
    const ops::Instruction& source = program_.LineOf(root).instruction;
    if (source.form == Form::kConstant) return program_.constants[source.ints[0]];
    if (source.form != Form::kInput) return roots.at(root);
    return Tensor::Borrow(program_.values[root].type, buffers.inputs[source.ints[0]], nullptr);
  }

  const Listed& listed_;
  const Program& program_;
};

std::unique_ptr<runtime::Execution> Listed::NewExecution() const {
  return std::make_unique<LineByLine>(*this);
}

class Reference final : public runtime::Backend {
 public:
  bool Supports(const ops::Primitive& /*primitive*/, DType /*dtype*/) const override {
    return true;
  }

  ops::Ids Rewrite(std::shared_ptr<const ops::Primitive> primitive, ops::Ids inputs,
                   runtime::ProgramBuilder& builder) const override {
    return builder.Add(std::move(primitive), std::move(inputs));
  }

  std::unique_ptr<runtime::Executable> Compile(const Program& program, absl::Span<const Id> outputs,
                                               const runtime::KnownValues& known,
                                               runtime::Aim /*aim*/) const override {
    auto listed = std::make_unique<Listed>();
    listed->program = program;
    listed->outputs.assign(outputs.begin(), outputs.end());
    listed->known = known;
    listed->lines = runtime::FindLive(program, outputs, known).lines;
    for (Id id = 0; id < std::ssize(program.values); ++id) {
      const Program::Value& value = program.values[id];
      const bool computed = std::ranges::binary_search(listed->lines, value.line);
      if (value.root == id)
        (computed ? listed->arena_bytes : listed->given_bytes) += value.type.bytes();
    }
    for (const int line : listed->lines) {
      const ops::Instruction& instruction = program.lines[line].instruction;
      if (instruction.primitive)
        listed->flops += instruction.primitive->Flops(program.TypesOf(instruction.inputs));
    }
    return listed;
  }
};

}  // namespace

const runtime::Backend& ReferenceBackend() {
  static const Reference* const kBackend = new Reference;
  return *kBackend;
}

}  // namespace flatgrad::reference
