// The lines into which a graph's ops expand for one choice of its free sizes. Nothing is merged or
// folded, so traces for other sizes have the same lines with other numbers. Internal.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "ops/language/tracer.h"

namespace flatgrad::exporting {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;
using ops::Id;

// A line that stands for one ONNX node. Its operands may have gaps.
struct OnnxCall {
  // The lines between these two are a subgraph. Each gives a token first, by which the next refers
  // to it. The first also gives the subgraph's inputs, and the second takes its outputs.
  static constexpr char kBegin[] = "begin";
  static constexpr char kEnd[] = "end";

  const char* op;
  Attrs attrs;
  ops::Types results;
  Ints places;  // Of its operands among the node's inputs.

  const char* name() const { return op; }
  Attrs Parameters() const { return attrs; }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return results; }
};

class Trace final : public ops::Emitter {
 public:
  // What it takes to know a value's elements, from the least.
  enum class Needs : uint8_t { kNothing, kSizesOrWeights, kTheExample, kARun };

  struct Value {
    TensorType type;
    Id root;  // Itself, or what it is a reshape of. Only a root has the other members.
    int line = -1;
    Needs needs = Needs::kNothing;
    Id twin = -1;  // For an OnnxCall's result: the same value from plain lines, if there is one.
    Tensor tensor;
  };
  struct Line {
    ops::Instruction instruction;  // A leaf's is kInput, with the leaf's index.
    ops::Ids results;
    int node;
  };
  // A size that may differ between runs: of an input's axis, or one that the data decides.
  struct FreeSize {
    int64_t size;
    int node;       // That first has it,
    int leaf = -1;  // or the input,
    int axis = 0;   // and its axis.
  };

  // The free sizes are `sizes` in the order in which they come up, and after those `usual`.
  Trace(Ints sizes, int64_t usual) : chosen_(std::move(sizes)), usual_(usual) {}

  Expr Leaf(int index, const TensorType& type, Needs needs, Tensor elements);
  // The `example` serves in place of the usual size, unless it is kAnySize.
  int64_t SizeOfInput(int leaf, int axis, int64_t example);
  int64_t SizeFromData(const Ints& key);  // The same for equal keys.

  Exprs Call(const char* op, ExprSpan operands, ops::Types results, Attrs attrs = {},
             ExprSpan twins = {});
  // Traces a subgraph. `types` are those of its inputs, and become those of its outputs. Returns
  // its token.
  Expr Subgraph(ops::Types& types, absl::FunctionRef<Exprs(ExprSpan)> body);
  // The file will refuse a run in which this is not true, since the lines rely on it.
  void Rely(Expr condition);
  // If `work` is refused, nothing of it stays relied on. It may not read the example.
  absl::Status Attempt(absl::FunctionRef<void()> work);
  void Finish(Exprs results);

  const Value& operator[](Id id) const { return values[id]; }
  const Value& RootOf(Id id) const { return values[values[id].root]; }
  const Line& LineOf(Id id) const { return lines[RootOf(id).line]; }
  bool IsEmpty(const Line& line) const;  // None of its results has elements.

  ops::Ids Emit(ops::Instruction instruction, ops::TypeSpan results) override;
  Id Constant(Tensor value) override;
  const TensorType& TypeOf(Id value) const override { return values[value].type; }
  Tensor Read(Id value) override;
  bool IsConstant(Id value) const override { return RootOf(value).needs == Needs::kNothing; }
  std::optional<double> Uniform(Id value) const override;
  const ops::RunControl* control() const override { return &control_; }

  ops::Tracer tracer{*this};
  int node = -1;  // The graph's node that is being expanded.

  std::deque<Value> values;
  std::deque<Line> lines;
  std::vector<FreeSize> free_sizes;
  std::map<int, Id> fixed_inputs;  // By their leaves: those whose example was read.

  // These follow from Finish.
  ops::Ids outputs;
  std::vector<int> live;        // The lines that the outputs need.
  std::vector<size_t> outline;  // For each of those, a hash of all but its sizes.

 private:
  static constexpr int64_t kMostUnrolled = 10'000;  // Iterations of one loop.

  ops::Ids AddLine(ops::Instruction instruction, ops::TypeSpan results, Needs needs);
  int64_t NextSize(FreeSize free);
  std::optional<Id> CountedMask(Id value) const;
  void FixInputsOf(Id value);
  Tensor Evaluate(Id value);
  Expr Checked(Expr result);

  Ints chosen_;
  int64_t usual_;
  std::map<Ints, int64_t> sizes_from_data_;
  Exprs relied_on_;  // In the innermost subgraph.
  int attempts_ = 0;
  ops::RunControl control_ = {.max_iterations = kMostUnrolled};
};

inline Trace& TraceOf(const ops::Call& call) {
  return static_cast<Trace&>(call.tracer().emitter());
}

// Null if the line is none.
const OnnxCall* OnnxCallOf(const ops::Instruction& instruction);

}  // namespace flatgrad::exporting
