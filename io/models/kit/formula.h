// The language in which a rule spells a foreign node in our ops: `Where(x < 0, 0.1 * x, x)`. Each
// operation adds a node to the draft. Nothing here knows a shape or a dtype; ops check those later.
#pragma once

#include <utility>

#include "io/models/kit/draft.h"

namespace flatgrad::importers {

// Writes the nodes that one of the file's becomes. While it lives, and no newer one does, the
// formulas on its draft's values go through it.
class NodeWriter {
 public:
  explicit NodeWriter(Draft& into) : draft(into), outer_(std::exchange(into.writer, this)) {}
  NodeWriter(const NodeWriter&) = delete;
  NodeWriter& operator=(const NodeWriter&) = delete;
  virtual ~NodeWriter() { draft.writer = outer_; }

  Value Fresh(absl::string_view role) { return draft.Fresh(NameFor(role)); }
  Value Constant(Tensor data, absl::string_view role = "");
  Value IntsConstant(IntSpan values, absl::string_view role = "");
  Value IntConstant(int64_t value, absl::string_view role = "");
  Value Number(double value) { return Constant(Tensor::Scalar(kFloat64, value)); }

  void AddNode(absl::string_view op, ValueSpan inputs, ValueSpan outputs, Attrs attrs = {});
  // The same with fresh outputs, and without the last inputs if they are left out.
  Values ApplyAll(absl::string_view op, ValueSpan inputs, Attrs attrs, size_t output_count);

  Draft& draft;
  std::string name;  // Of every node. If it is empty, each is named after its first output.

 private:
  // What to call a new value. `role` is its op, or what a constant is for, or empty.
  virtual std::string NameFor(absl::string_view role) const = 0;

  NodeWriter* const outer_;
};

inline NodeWriter& WriterOf(Value x) { return *x.draft->writer; }

// At least one input must come from a draft, even if it is left out.
Value Apply(absl::string_view op, ValueSpan inputs, Attrs attrs = {});
Value Like(Value x, double number);  // A scalar in x's dtype.
Value CastLike(Value x, Value like);
Value Cast(Value x, DType dtype);
Value Transpose(Value x, Ints permutation);
Value Reshape(Value x, Ints shape);
Value Where(Value condition, Value x, Value y);
Value Concat(ValueSpan pieces, int64_t axis);
Value AlignTo(Value x, Value like, Ints axes);
Value ExpandDims(Value x, int64_t axis);
Value Squeeze(Value x, int64_t axis);
Values SplitEvenly(Value x, int64_t axis, size_t pieces);
Value MatMul(Value a, Value b, bool transpose_a = false, bool transpose_b = false);
Value Abs(Value x);
Value Sqrt(Value x);
Value Clip(Value x, double low, double high);

// Sizes and positions, all in int64.
Value ShapeOf(Value x);
Value SizeAt(Value x, int64_t axis);  // A scalar.
Value AsList(Value x);
Value Arange(Value count);
Value ReshapeLike(Value x, Value like);
// For each axis of x, whether it is in the list, which may count from the end.
Value IsListed(Value x, Value axes);

Value operator+(Value x, Value y);
Value operator-(Value x, Value y);
Value operator*(Value x, Value y);
Value operator/(Value x, Value y);
Value operator<(Value x, double y);
Value operator==(Value x, double y);
Value operator+(Value x, double y);
Value operator-(double x, Value y);
Value operator*(Value x, double y);
Value operator*(double x, Value y);

}  // namespace flatgrad::importers
