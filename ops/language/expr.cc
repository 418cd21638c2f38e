#include "ops/language/expr.h"

#include <algorithm>

#include "base/joined.h"
#include "ops/language/tracer.h"

namespace flatgrad::ops {
namespace {

using primitives::WithSize;

Ints List(IntSpan values) { return {values.begin(), values.end()}; }

Expr Binary(absl::string_view op, const Term& x, const Term& y) {
  return Apply(op, {x.Beside(y), y.Beside(x)});
}

Expr Reduce(absl::string_view op, Expr x, IntSpan axes, bool keep_dims) {
  return axes.empty() ? x : Apply(op, {x}, {{"axes", List(axes)}, {"keep_dims", keep_dims}});
}

}  // namespace

const TensorType& Expr::type() const {
  if (tracer_ == nullptr) Refuse("an input that is needed here was left out");
  return tracer_->emitter().TypeOf(value_);
}

int Expr::Axis(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) Refuse(ToString(*this), " has no axis ", axis);
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

Ints Expr::Axes(IntSpan axes) const {
  Ints result;
  for (const int64_t axis : axes) {
    if (std::ranges::count(result, Axis(axis)) > 0) Refuse("axes ", ToString(axes), " repeat one");
    result.push_back(Axis(axis));
  }
  return result;
}

Tensor Expr::Read() const {
  return size() == 0 ? Tensor::Zeros(type()) : tracer_->emitter().Read(value_);
}

Ints Expr::ReadInts() const {
  const Tensor values = Read().Cast(kInt64);
  return {values.data<int64_t>(), values.data<int64_t>() + values.size()};
}

int64_t Expr::ReadInt() const {
  if (size() != 1) Refuse("expected one integer, but found ", ToString(*this));
  return Read().IntAt(0);
}

double Expr::ReadFloat() const {
  if (size() != 1) Refuse("expected one number, but found ", ToString(*this));
  return Read().DoubleAt(0);
}

bool Expr::IsConstant() const { return tracer_->emitter().IsConstant(value_); }

std::optional<double> Expr::Uniform() const {
  // An expansion that is being differentiated must keep its dependence on this value.
  return slot_ == 0 ? tracer_->emitter().Uniform(value_) : std::nullopt;
}

std::optional<Ints> Expr::Transposed() const { return tracer_->emitter().Transposed(value_); }

std::string ToString(Expr x) { return ToString(x.type()); }

Exprs ApplyAll(absl::string_view op, ExprSpan inputs, const Attrs& attrs, int outputs) {
  const auto* present = std::ranges::find_if(inputs, [](Expr x) { return static_cast<bool>(x); });
  if (present == inputs.end()) Refuse(op, " has no inputs");
  OpUse use{BuiltinOps().Find(op)};
  if (use.op == nullptr) use = BuiltinOps().Resolve(op).value_or(use);
  if (use.op == nullptr) {
    RefuseIfLeftOut(op);
    RefuseWith(absl::StatusCode::kInternal, absl::StrCat("no op ", op));
  }
  return present->tracer().Apply(use, inputs, attrs,
                                 outputs > 0 ? outputs : static_cast<int>(use.op->outputs.size()));
}

Expr Apply(absl::string_view op, ExprSpan inputs, const Attrs& attrs) {
  return ApplyAll(op, inputs, attrs, 1).front();
}

Expr Constant(Expr beside, Tensor value) { return beside.tracer().Constant(std::move(value)); }
Expr Scalar(Expr like, double value) { return Constant(like, Tensor::Scalar(like.dtype(), value)); }
Expr ZerosLike(Expr x) { return Full(x, x.type(), 0); }

Expr Full(Expr beside, const TensorType& type, double value) {
  return BroadcastTo(Constant(beside, Tensor::Scalar(type.dtype, value)), type.shape);
}

Expr FullAlong(Expr like, int axis, int64_t size, double value) {
  return Full(like, {like.dtype(), WithSize(like.shape(), axis, size)}, value);
}

Expr IntConstant(Expr beside, int64_t value) {
  return Constant(beside, Tensor::FromInts({kInt64, {}}, {value}));
}

Expr IntsConstant(Expr beside, IntSpan values) {
  return Constant(beside, Tensor::FromInts({kInt64, {std::ssize(values)}}, values));
}

Expr Arange(Expr beside, int64_t count, DType dtype) {
  CheckShape({count});
  return Constant(beside, Tensor::FromInts({dtype, {count}}, Iota(count)));
}

Expr ArangeAlong(Expr beside, int64_t count, int axis, int rank, DType dtype) {
  return Reshape(Arange(beside, count, dtype), WithSize(Shape(rank, 1), axis, count));
}

Expr operator-(Expr x) { return Apply("neg", {x}); }
Expr operator+(Term x, Term y) { return Binary("add", x, y); }
Expr operator-(Term x, Term y) { return Binary("subtract", x, y); }
Expr operator*(Term x, Term y) { return Binary("multiply", x, y); }
Expr operator/(Term x, Term y) { return Binary("divide", x, y); }
Expr operator<(Term x, Term y) { return Binary("less", x, y); }
Expr operator<=(Term x, Term y) { return Binary("less_equal", x, y); }
Expr operator>(Term x, Term y) { return Binary("less", y, x); }
Expr operator>=(Term x, Term y) { return Binary("less_equal", y, x); }
Expr Equal(Term x, Term y) { return Binary("equals", x, y); }
Expr NotEqual(Term x, Term y) { return Binary("not_equals", x, y); }
Expr And(Expr x, Expr y) { return Apply("boolean_and", {x, y}); }
Expr Or(Expr x, Expr y) { return Apply("boolean_or", {x, y}); }
Expr Not(Expr x) { return Apply("boolean_not", {x}); }

Expr Abs(Expr x) { return Apply("abs", {x}); }
Expr Sign(Expr x) { return Apply("sign", {x}); }
Expr Floor(Expr x) { return Apply("floor", {x}); }
Expr Square(Expr x) { return Apply("square", {x}); }
Expr Sqrt(Expr x) { return Apply("sqrt", {x}); }
Expr Exp(Expr x) { return Apply("exp", {x}); }
Expr Log(Expr x) { return Apply("log", {x}); }
Expr Log1p(Expr x) { return Apply("log1p", {x}); }
Expr Tanh(Expr x) { return Apply("tanh", {x}); }
Expr Sigmoid(Expr x) { return Apply("sigmoid", {x}); }
Expr Relu(Expr x) { return Apply("relu", {x}); }
Expr IsNan(Expr x) { return NotEqual(x, x); }
Expr Wins(Expr x, Expr extreme) {
  return IsFloat(x.dtype()) ? Or(Equal(x, extreme), IsNan(x)) : Equal(x, extreme);
}
Expr Maximum(Term x, Term y) { return Binary("maximum", x, y); }
Expr Minimum(Term x, Term y) { return Binary("minimum", x, y); }
Expr Pow(Term x, Term y) { return Binary("pow", x, y); }
Expr MulAdd(Expr x, Term y, Term z) { return Apply("muladd", {x, y.Beside(x), z.Beside(x)}); }
Expr StopGradient(Expr x) { return Apply("stop_gradient", {x}); }
Expr Chain(Expr upstream, Term slope) { return Binary("chain", upstream, slope); }

Expr Where(Expr condition, Term x, Term y) {
  return Apply("where", {condition, x.Beside(y), y.Beside(x)});
}

Expr PassIfGreater(Expr x, Term threshold, Expr value) {
  return Apply("pass_if_greater", {x, threshold.Beside(x), value});
}

Expr Cast(Expr x, DType dtype) {
  return x.dtype() == dtype ? x : Apply("cast", {x}, {{"dtype", dtype}});
}

Expr ToFloats(Expr x) { return IsFloat(x.dtype()) ? x : Cast(x, kFloat64); }

Expr Widened(Expr x) {
  if (IsFloat(x.dtype())) return IsHalf(x.dtype()) ? Cast(x, kFloat32) : x;
  return x.dtype() == kUInt64 ? x : Cast(x, kInt64);
}

Expr Sum(Expr x, IntSpan axes, bool keep_dims) { return Reduce("reduce_sum", x, axes, keep_dims); }
Expr Mean(Expr x, IntSpan axes, bool keep_dims) {
  return Reduce("reduce_mean", x, axes, keep_dims);
}
Expr Max(Expr x, IntSpan axes, bool keep_dims) { return Reduce("reduce_max", x, axes, keep_dims); }
Expr Min(Expr x, IntSpan axes, bool keep_dims) { return Reduce("reduce_min", x, axes, keep_dims); }
Expr SumAll(Expr x) { return Sum(x, Iota(x.rank())); }

Expr SumTo(Expr x, IntSpan shape) {
  if (x.shape() == shape) return x;
  const std::optional<Shape> both = BroadcastShapes(x.shape(), shape);
  if (!both) Refuse("cannot sum ", ToString(x), " to shape ", ToString(shape));
  const int64_t lead = std::ssize(*both) - std::ssize(shape);
  Ints axes;
  for (int64_t axis = 0; axis < std::ssize(*both); ++axis) {
    if (axis < lead || shape[axis - lead] != (*both)[axis]) axes.push_back(axis);
  }
  return Reshape(Sum(BroadcastTo(x, *both), axes, /*keep_dims=*/true), shape);
}

Expr Reshape(Expr x, IntSpan shape) {
  return x.shape() == shape ? x : Apply("reshape", {x}, {{"shape", List(shape)}});
}

Expr ExpandDims(Expr x, int64_t axis) { return Apply("expand_dims", {x}, {{"axes", axis}}); }
Expr Squeeze(Expr x, int64_t axis) { return Apply("squeeze", {x}, {{"axes", axis}}); }

Expr WithRank(Expr x, int rank) {
  return Reshape(x, Joined(Shape(std::max(rank - x.rank(), 0), 1), x.shape()));
}

Expr Transpose(Expr x, IntSpan permutation) {
  return Apply("transpose", {x}, {{"permutation", List(permutation)}});
}

Expr SwapAxes(Expr x, int64_t a, int64_t b) {
  Ints permutation = Iota(x.rank());
  std::swap(permutation[x.Axis(a)], permutation[x.Axis(b)]);
  return Transpose(x, permutation);
}

Expr MoveAxis(Expr x, int64_t from, int64_t to) {
  Ints permutation = Iota(x.rank());
  permutation.erase(permutation.begin() + x.Axis(from));
  permutation.insert(permutation.begin() + x.Axis(to), x.Axis(from));
  return Transpose(x, permutation);
}

Expr BroadcastTo(Expr x, IntSpan shape) {
  return x.shape() == shape ? x : Apply("broadcast_to", {x}, {{"shape", List(shape)}});
}

Expr Slice(Expr x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  return Apply("narrow", {x}, {{"axis", axis}, {"start", start}, {"count", count}, {"step", step}});
}

Expr Concat(ExprSpan pieces, int64_t axis) { return Apply("concat", pieces, {{"axis", axis}}); }

Exprs Split(Expr x, int64_t axis, IntSpan sizes) {
  return ApplyAll("split", {x}, {{"axis", axis}, {"sizes", List(sizes)}},
                  static_cast<int>(sizes.size()));
}

Expr MatMul(Expr a, Expr b) { return Apply("matmul", {a, b}); }
Expr Softmax(Expr x, int64_t axis) { return Apply("softmax", {x}, {{"axis", axis}}); }
Expr LogSoftmax(Expr x, int64_t axis) { return Apply("log_softmax", {x}, {{"axis", axis}}); }

}  // namespace flatgrad::ops
