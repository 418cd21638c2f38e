#include "runtime/execute/sessions/reference.h"

#include <deque>

#include "ops/language/tracer.h"
#include "ops/primitives/interpret.h"
#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {
namespace {

using ops::Id;

// Computes a value when it is first read, so that the gradients nobody listed cost nothing.
class LazyEmitter final : public ops::Emitter {
 public:
  explicit LazyEmitter(const ops::RunControl& control) : control_(control) {}

  const ops::RunControl* control() const override { return &control_; }

  ops::Ids Emit(ops::Instruction instruction, absl::Span<const TensorType> results) override {
    ops::Ids ids;
    for (const TensorType& type : results) {
      ids.push_back(static_cast<Id>(values_.size()));
      values_.push_back({type, Tensor(), static_cast<int>(lines_.size())});
    }
    lines_.push_back({std::move(instruction), ids});
    return ids;
  }

  Id Constant(Tensor value) override {
    values_.push_back({value.type(), std::move(value)});
    return static_cast<Id>(values_.size()) - 1;
  }

  const TensorType& TypeOf(Id value) const override { return values_[value].type; }

  Tensor Read(Id value) override {
    std::vector<Id> waiting = {value};
    while (!waiting.empty()) {
      const Value& top = values_[waiting.back()];
      if (top.tensor) {
        waiting.pop_back();
        continue;
      }
      const size_t before = waiting.size();
      for (const Id input : lines_[top.line].instruction.inputs) {
        if (!values_[input].tensor) waiting.push_back(input);
      }
      if (waiting.size() == before) Run(lines_[top.line]);
    }
    return values_[value].tensor;
  }

 private:
  struct Value {
    TensorType type;
    Tensor tensor;
    int line = -1;
  };
  struct Line {
    ops::Instruction instruction;
    ops::Ids results;
  };

  void Run(const Line& line) {
    std::vector<Tensor> inputs;
    std::vector<TensorType> types;
    for (const Id input : line.instruction.inputs) inputs.push_back(values_[input].tensor);
    for (const Id result : line.results) types.push_back(values_[result].type);
    std::vector<Tensor> results = ops::Interpret(line.instruction, inputs, types);
    for (size_t i = 0; i < results.size(); ++i)
      values_[line.results[i]].tensor = std::move(results[i]);
  }

  const ops::RunControl& control_;
  std::deque<Value> values_;
  std::vector<Line> lines_;
};

}  // namespace

std::vector<Tensor> EvaluateNode(const Vocabulary& vocabulary, const Node& node,
                                 absl::Span<const Tensor> operands,
                                 const ops::RunControl& control) {
  LazyEmitter emitter(control);
  ops::Tracer tracer(emitter);
  Node local = node;  // Its values are numbered afresh, operands first.
  std::vector<ops::Expr> values;
  for (size_t index = 0; index < operands.size(); ++index) {
    local.inputs[index] = static_cast<ValueId>(values.size());
    values.push_back(operands[index] ? tracer.Constant(operands[index]) : ops::Expr());
  }
  for (ValueId& output : local.outputs) {
    if (output != kNoValue) output = static_cast<ValueId>(values.size());
    values.emplace_back();
  }
  vocabulary.Expand(local, tracer, values);
  std::vector<Tensor> results;
  InNode(node, [&] {
    for (const ValueId output : local.outputs) {
      results.push_back(output == kNoValue ? Tensor() : values[output].Read());
    }
  });
  return results;
}

}  // namespace flatgrad::runtime
