#include "io/models/kit/formula.h"

#include <algorithm>

namespace flatgrad::importers {

Value NodeWriter::Constant(Tensor data, absl::string_view role) {
  return draft.AddStored(Fresh(role), LeafKind::kConstant, std::move(data));
}

Value NodeWriter::IntsConstant(IntSpan values, absl::string_view role) {
  return Constant(Tensor::FromInts({kInt64, {std::ssize(values)}}, values), role);
}

Value NodeWriter::IntConstant(int64_t value, absl::string_view role) {
  return Constant(Tensor::FromInts({kInt64, {}}, {value}), role);
}

void NodeWriter::AddNode(absl::string_view op, ValueSpan inputs, ValueSpan outputs, Attrs attrs) {
  draft.AddNode({name.empty() ? outputs[0].name() : name, std::string(op), IdsOf(inputs),
                 IdsOf(outputs), std::move(attrs)});
}

Values NodeWriter::ApplyAll(absl::string_view op, ValueSpan inputs, Attrs attrs,
                            size_t output_count) {
  while (!inputs.empty() && !inputs.back()) inputs.remove_suffix(1);
  Values outputs(output_count);
  for (Value& output : outputs) output = Fresh(op);
  AddNode(op, inputs, outputs, std::move(attrs));
  return outputs;
}

Value Apply(absl::string_view op, ValueSpan inputs, Attrs attrs) {
  const Value* any = std::ranges::find_if(inputs, [](Value x) { return x.draft != nullptr; });
  return WriterOf(*any).ApplyAll(op, inputs, std::move(attrs), 1).front();
}

Value Like(Value x, double number) { return CastLike(WriterOf(x).Number(number), x); }
Value CastLike(Value x, Value like) { return Apply("cast_like", {x, like}); }
Value Cast(Value x, DType dtype) { return Apply("cast", {x}, {{"dtype", dtype}}); }
Value Reshape(Value x, Ints shape) { return Apply("reshape", {x}, {{"shape", std::move(shape)}}); }
Value Where(Value condition, Value x, Value y) { return Apply("where", {condition, x, y}); }

Value Transpose(Value x, Ints permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  return Apply("transpose", {x}, {{"permutation", std::move(permutation)}});
}

Value Concat(ValueSpan pieces, int64_t axis) { return Apply("concat", pieces, {{"axis", axis}}); }

Value AlignTo(Value x, Value like, Ints axes) {
  return Apply("align_to", {x, like}, {{"axes", std::move(axes)}});
}

Value ExpandDims(Value x, int64_t axis) { return Apply("expand_dims", {x}, {{"axes", axis}}); }
Value Squeeze(Value x, int64_t axis) { return Apply("squeeze", {x}, {{"axes", axis}}); }

Values SplitEvenly(Value x, int64_t axis, size_t pieces) {
  return WriterOf(x).ApplyAll("split", {x}, {{"axis", axis}}, pieces);
}

Value MatMul(Value a, Value b, bool transpose_a, bool transpose_b) {
  Attrs attrs;
  if (transpose_a) attrs.Set("transpose_a", true);
  if (transpose_b) attrs.Set("transpose_b", true);
  return Apply("matmul", {a, b}, std::move(attrs));
}

Value Abs(Value x) { return Apply("abs", {x}); }
Value Sqrt(Value x) { return Apply("sqrt", {x}); }
Value Clip(Value x, double low, double high) {
  return Apply("clip", {x}, {{"min", low}, {"max", high}});
}

Value ShapeOf(Value x) { return Apply("shape_of", {x}); }
Value SizeAt(Value x, int64_t axis) {
  return Apply("gather", {ShapeOf(x), WriterOf(x).IntConstant(axis)});
}
Value AsList(Value x) { return Reshape(Cast(x, kInt64), {-1}); }
Value Arange(Value count) {
  return Apply("range", {WriterOf(count).IntConstant(0), Cast(count, kInt64),
                         WriterOf(count).IntConstant(1)});
}
Value ReshapeLike(Value x, Value like) { return Apply("reshape", {x, ShapeOf(like)}); }
Value IsListed(Value x, Value axes) {
  const Value rank = Apply("size", {ShapeOf(x)});
  const Value listed = AsList(axes);
  const Value counted = Where(listed < 0, listed + rank, listed);
  return Apply("reduce_any", {Apply("equals", {ExpandDims(Arange(rank), 1), counted})},
               {{"axes", 1}});
}

Value operator+(Value x, Value y) { return Apply("add", {x, y}); }
Value operator-(Value x, Value y) { return Apply("subtract", {x, y}); }
Value operator*(Value x, Value y) { return Apply("multiply", {x, y}); }
Value operator/(Value x, Value y) { return Apply("divide", {x, y}); }
Value operator<(Value x, double y) { return Apply("less", {x, Like(x, y)}); }
Value operator==(Value x, double y) { return Apply("equals", {x, Like(x, y)}); }
Value operator+(Value x, double y) { return x + Like(x, y); }
Value operator-(double x, Value y) { return Like(y, x) - y; }
Value operator*(Value x, double y) { return x * Like(x, y); }
Value operator*(double x, Value y) { return Like(y, x) * y; }

}  // namespace flatgrad::importers
