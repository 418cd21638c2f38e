// The language that ops are written in.
//
// An Expr is a value of known dtype and shape. Each function here applies a registered op, so what
// it builds fuses, and differentiates to any order. Operands broadcast as in NumPy, a number takes
// the dtype of the Expr beside it, axes may be negative, and a misfit is refused (refusal.h). Equal
// expressions are computed once and unused ones never, so a partner simply states what it needs.
#pragma once

#include <optional>
#include <string>

#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad::ops {

class Tracer;

class Expr {
 public:
  Expr() = default;  // An operand that was left out, or a gradient that is zero; false.
  Expr(Tracer* tracer, int32_t value, int32_t slot) : tracer_(tracer), value_(value), slot_(slot) {}

  explicit operator bool() const { return tracer_ != nullptr; }
  const TensorType& type() const;  // Stays valid while the op expands.
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  int64_t size() const { return type().size(); }
  int64_t dim(int64_t axis) const { return shape()[Axis(axis)]; }
  // `axis` counted from 0; refuses one out of range.
  int Axis(int64_t axis) const;
  Ints Axes(IntSpan axes) const;  // Each of them, in their order; also refuses a repeat.

  // The elements, for an operand that decides a shape. If they depend on what is fed, the plan
  // holds only while they stay the same, and no gradient flows through them.
  Tensor Read() const;
  Ints ReadInts() const;
  int64_t ReadInt() const;  // Refuses all but one element.
  double ReadFloat() const;

  // Hints for choosing between expansions that give the same result.
  bool IsConstant() const;                 // What is made of constants alone is computed once.
  std::optional<double> Uniform() const;   // The number that every element is known to be.
  std::optional<Ints> Transposed() const;  // The permutation, if this is a transposed view.

  Tracer& tracer() const { return *tracer_; }
  int32_t value() const { return value_; }
  int32_t slot() const { return slot_; }

 private:
  Tracer* tracer_ = nullptr;
  int32_t value_ = 0;  // What it is, in the emitter.
  int32_t slot_ = 0;   // Where its gradient gathers. Equal values may have different slots.
};

using Exprs = absl::InlinedVector<Expr, 3>;
using ExprSpan = absl::Span<const Expr>;

using flatgrad::ToString;
std::string ToString(Expr x);  // "float32[2,3]"

// Any registered op by name. `outputs` matters only to ops whose count the node chooses.
Expr Apply(absl::string_view op, ExprSpan inputs, const Attrs& attrs = {});
Exprs ApplyAll(absl::string_view op, ExprSpan inputs, const Attrs& attrs = {}, int outputs = 0);

// Constants. `beside` is any Expr of the same expansion.
Expr Constant(Expr beside, Tensor value);
Expr Scalar(Expr like, double value);                          // Rank 0, in like's dtype.
Expr Full(Expr beside, const TensorType& type, double value);  // Takes no memory.
Expr ZerosLike(Expr x);
Expr FullAlong(Expr like, int axis, int64_t size, double value);  // Its type, but for that size.
Expr IntConstant(Expr beside, int64_t value);                     // int64[].
Expr IntsConstant(Expr beside, IntSpan values);                   // int64[n].
Expr Arange(Expr beside, int64_t count, DType dtype = kInt64);
// The same along `axis` of an array of `rank` axes, whose other sizes are 1.
Expr ArangeAlong(Expr beside, int64_t count, int axis, int rank, DType dtype = kInt64);

// An Expr or a number, as one side of an operator.
class Term {
 public:
  Term(Expr expr) : expr_(expr) {}
  Term(double number) : number_(number) {}
  Expr Beside(const Term& other) const { return expr_ ? expr_ : Scalar(other.expr_, number_); }

 private:
  Expr expr_;
  double number_ = 0;
};

Expr operator-(Expr x);
Expr operator+(Term x, Term y);
Expr operator-(Term x, Term y);
Expr operator*(Term x, Term y);
Expr operator/(Term x, Term y);
Expr operator<(Term x, Term y);
Expr operator<=(Term x, Term y);
Expr operator>(Term x, Term y);
Expr operator>=(Term x, Term y);
Expr Equal(Term x, Term y);
Expr NotEqual(Term x, Term y);
Expr And(Expr x, Expr y);
Expr Or(Expr x, Expr y);
Expr Not(Expr x);

Expr Abs(Expr x);
Expr Sign(Expr x);
Expr Floor(Expr x);
Expr Square(Expr x);
Expr Sqrt(Expr x);
Expr Exp(Expr x);
Expr Log(Expr x);
Expr Log1p(Expr x);
Expr Tanh(Expr x);
Expr Sigmoid(Expr x);
Expr Relu(Expr x);
Expr IsNan(Expr x);
Expr Wins(Expr x, Expr extreme);  // Whether x is that maximum or minimum, as a NaN always is.
Expr Maximum(Term x, Term y);
Expr Minimum(Term x, Term y);
Expr Pow(Term x, Term y);
Expr MulAdd(Expr x, Term y, Term z);                     // x * y + z.
Expr Where(Expr condition, Term x, Term y);              // x or y must be an Expr.
Expr PassIfGreater(Expr x, Term threshold, Expr value);  // x > threshold ? value : 0.
Expr Cast(Expr x, DType dtype);
Expr ToFloats(Expr x);  // Floats stay as they are, and all else becomes float64.
Expr Widened(Expr x);   // In whichever of float32, float64, int64 and uint64 holds it exactly.
Expr StopGradient(Expr x);
// upstream * slope, but 0 where upstream is 0 even if the slope is infinite or NaN.
Expr Chain(Expr upstream, Term slope);

// Reductions. An empty list of axes reduces nothing; Iota(x.rank()) is all of them.
Expr Sum(Expr x, IntSpan axes, bool keep_dims = false);
Expr Mean(Expr x, IntSpan axes, bool keep_dims = false);
Expr Max(Expr x, IntSpan axes, bool keep_dims = false);
Expr Min(Expr x, IntSpan axes, bool keep_dims = false);
Expr SumAll(Expr x);
Expr SumTo(Expr x, IntSpan shape);  // Undoes a broadcast from `shape`.

// Views, which move no data unless a primitive needs it dense.
Expr Reshape(Expr x, IntSpan shape);  // One size may be -1.
Expr ExpandDims(Expr x, int64_t axis);
Expr Squeeze(Expr x, int64_t axis);
Expr WithRank(Expr x, int rank);  // Puts axes of size 1 in front, if it has fewer.
Expr Transpose(Expr x, IntSpan permutation);
Expr SwapAxes(Expr x, int64_t a, int64_t b);
Expr MoveAxis(Expr x, int64_t from, int64_t to);
Expr BroadcastTo(Expr x, IntSpan shape);
// Elements start, start + step, ... along `axis`, all of which must exist. The step may be
// negative.
Expr Slice(Expr x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
Expr Concat(ExprSpan pieces, int64_t axis);
Exprs Split(Expr x, int64_t axis, IntSpan sizes);

Expr MatMul(Expr a, Expr b);  // NumPy's matmul.
Expr Softmax(Expr x, int64_t axis);
Expr LogSoftmax(Expr x, int64_t axis);

}  // namespace flatgrad::ops
