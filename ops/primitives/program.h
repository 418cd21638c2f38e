// A graph specialised to its fed shapes and expanded into primitives. Internal.
//
// Only dense results are lines. Reshapes, transposes, slices and broadcasts are values that look
// into such a result through strides, so any chain of them is one view, or none.
#pragma once

#include <deque>
#include <vector>

#include "ops/primitives/instruction.h"

namespace flatgrad::ops {

// How an operand lies in memory. Strides count elements. They may be 0 or negative, and mean
// nothing on an axis of size 1.
struct Layout : TensorType {
  Ints strides;

  bool IsDense() const;
};

struct Program {
  struct Value {
    TensorType type;
    Ints strides;        // In elements; 0 on axes of size 1.
    int64_t offset = 0;  // In elements.
    Id root = 0;         // The dense value that holds the elements; itself if it is one.
    int line = 0;        // The line that produces the root.
    bool constant = false;

    Layout layout() const { return {type, strides}; }
  };

  struct Line {
    Instruction instruction;  // Never a view. Element-wise operands have the result's shape.
    Id first_result = 0;
    int result_count = 1;
    int origin = -1;          // The graph's node that it came from; a backward one is a `_bp` node.
    bool recomputes = false;  // It repeats an earlier line to save memory, and must stay this late.

    Ids results() const;
  };

  std::deque<Value> values;
  std::deque<Line> lines;  // In dependency order.
  std::vector<Tensor> constants;

  const Line& LineOf(Id value) const { return lines[values[value].line]; }
  Form FormOf(Id value) const { return LineOf(value).instruction.form; }
  // The stored tensor that a value looks into, if its form is kConstant.
  const Tensor& ConstantOf(Id value) const { return constants[LineOf(value).instruction.ints[0]]; }
  // Whether a value shows all of its root, in the root's order.
  bool ShowsWholeRoot(Id value) const;
  Types TypesOf(absl::Span<const Id> ids) const;
};

// Some lines of a program, one to a row, and then the outputs. A view shows as its root, its shape
// and its strides.
std::string ToString(const Program& program, absl::Span<const int> lines,
                     absl::Span<const Id> outputs);

}  // namespace flatgrad::ops
