// An operator of a TFLite file, as its rule sees it.
//
// A rule computes in real numbers. The reader hands it the real values of quantised operands, and
// rounds its results as their tensors say.
#pragma once

#include <map>

#include "io/models/kit/rules.h"
#include "io/models/tflite/file/elements.h"

namespace flatgrad::importers::tflite {

// What one of the file's tensors is in the draft.
struct Slot {
  Value real;
  Value imaginary;       // If it is complex.
  std::string variable;  // If it is a resource, the variable that it is a handle of.
};
using Slots = std::vector<Slot>;

// What the ops that hold subgraphs need of the reader.
class Subgraphs {
 public:
  virtual ~Subgraphs() = default;

  // Adds its operators to the draft, and returns its outputs.
  virtual Slots Call(int64_t subgraph, const Slots& inputs) = 0;
  // Whether it, or any that it calls, assigns a variable.
  virtual bool Assigns(int64_t subgraph) = 0;

  std::map<std::string, Value> variables;  // Their present values.
};

class Operation : public ForeignNode {
 public:
  Operation(Draft& into, const File& of, const SubGraphT& in, const OperatorT& listed,
            Subgraphs& reader)
      : ForeignNode(into), file(of), subgraph(in), source(listed), subgraphs_of_file(reader) {}

  template <typename Table>
  const Table& Options() const {
    return OptionsOf<Table>(source);
  }
  const ArrayT& Operand(size_t input) const;  // Refuses one that is missing.
  const ArrayT& Result(size_t output = 0) const;
  // The size that the file states for an operand's axis, or kAnySize.
  int64_t StatedSize(size_t input, int64_t axis) const;
  int64_t StatedRank(size_t input) const { return std::ssize(Operand(input).shape); }
  // The elements of a short constant.
  std::optional<Ints> StoredInts(size_t input) const;
  int64_t StoredInt(size_t input) const;

  Value AsResult(Value y, size_t output = 0) const { return Cast(y, DTypeOf(Result(output))); }

  const File& file;
  const SubGraphT& subgraph;
  const OperatorT& source;
  Subgraphs& subgraphs_of_file;
  Slots operands;  // `inputs` has their real parts. `outputs` has both parts of a complex result.
  std::map<size_t, Value> new_states;  // By the operand that holds the old one.
};

Value Activated(Value x, schema::Activation activation);

// A node of one of our ops of quantisation on the tensor's grid, whose result is `y` or a new
// value.
Value OnGrid(const char* op, Value x, const ArrayT& tensor, Value y = {});
// x as the tensor would hold it.
inline Value Rounded(Value x, const ArrayT& tensor) {
  return IsQuantized(tensor) ? OnGrid("fake_quantize", x, tensor) : x;
}

// LiteRT's kernels that only move, choose or average elements ignore the scales, which should be
// the same on both sides. Where they differ, this gives such an operator's inputs the values that
// their integers have in its result.
void KeepIntegers(absl::string_view name, Operation& node);

// Runs `step` on the carried values and on one slice of each sequence. It gives the next carried
// values, and then any that are to be stacked. Returns the last carried values, and the stacks.
Values Scan(Operation& node, const Values& carried, const Values& sequences,
            absl::FunctionRef<Values(const Values& carried, const Values& slices)> step);

using Rules = absl::Span<const Rule<Operation>>;
Rules ArrayRules();
Rules BoxRules();
Rules FlowRules();
Rules LayerRules();
Rules RecurrentRules();

}  // namespace flatgrad::importers::tflite
