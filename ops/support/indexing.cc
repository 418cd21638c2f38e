#include "ops/support/indexing.h"

#include <limits>

#include "ops/language/emit.h"

namespace flatgrad::ops {
namespace {

Kernel MakeFlattenIndices(const KernelSpec& spec) {
  const int64_t count = spec.outputs[0].size();
  return {
      .run =
          [count, shape = spec.attrs.at("shape").AsInts()](const KernelCall& call) {
            kernels::FlattenIndices(shape, call.input<int64_t>(0), count, call.output<int64_t>(0),
                                    call.workers);
          },
      .splits = count >= kMinSplitElements,
  };
}
constexpr Primitive kFlattenIndices = {"flatten_indices", MakeFlattenIndices};

Kernel MakeCheckRange(const KernelSpec& spec) {
  return {.run = [count = spec.outputs[0].size(), most = spec.attrs.at("most").AsInt(),
                  noun = spec.attrs.at("noun").AsString()](const KernelCall& call) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t value = call.input<int64_t>(0)[i];
      if (value < 0 || value > most) Refuse(noun, " ", value, " is out of range, 0 to ", most);
      call.output<int64_t>(0)[i] = value;
    }
  }};
}
constexpr Primitive kCheckRange = {"check_range", MakeCheckRange};

}  // namespace

Op MovingData(Op op) {
  op.dtypes = kAllTypes;
  op.moves_data = true;
  return op;
}

Ints RequiredInts(const Call& call, size_t index, absl::string_view name) {
  std::optional<Ints> list = call.IntsFrom(index, name);
  if (!list) Refuse("the op needs ", Quoted(name), ", as an attribute or as input ", index);
  return *std::move(list);
}

Expr AsScalar(Expr x, const char* name) {
  if (x.size() != 1) Refuse(name, " must have one element, but is ", ToString(x));
  return Reshape(x, {});
}

int64_t SizeOfAxes(Expr x, int first, int end) {
  return ElementCount(IntSpan(x.shape()).subspan(first, end - first));
}

Shape WithSize(Shape shape, int axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

Expr AroundAxis(Expr x, int axis) {
  return Reshape(x, {1, SizeOfAxes(x, 0, axis), x.dim(axis), SizeOfAxes(x, axis + 1, x.rank())});
}

Expr LineByLine(Expr x, int axis) {
  return Reshape(x, {SizeOfAxes(x, 0, axis), 1, x.dim(axis), SizeOfAxes(x, axis + 1, x.rank())});
}

kernels::Lines LinesOf(const Layout& around_axis) {
  const Shape& shape = around_axis.shape;
  return {around_axis.dtype, shape[0] * shape[1], shape[2], shape[3]};
}

Expr ArangeAlong(Expr beside, int64_t count, int axis, int rank, DType dtype) {
  return Reshape(Arange(beside, count, dtype), WithSize(Shape(rank, 1), axis, count));
}

Expr Widened(Expr x) {
  if (IsFloat(x.dtype())) return IsHalf(x.dtype()) ? Cast(x, kFloat32) : x;
  return x.dtype() == kUInt64 ? x : Cast(x, kInt64);
}

Expr AsIndices(Expr indices) {
  if (indices.dtype() != kUInt64) return Cast(indices, kInt64);
  const Tensor largest = Tensor::FromInts({kUInt64, {}}, {std::numeric_limits<int64_t>::max()});
  return Cast(Minimum(indices, Constant(indices, largest)), kInt64);
}

Expr Take(Expr table, Expr indices) { return Apply("take", {table, indices}); }

Expr Put(Expr table, Expr indices, Expr updates, kernels::Combine combine) {
  const Attrs attrs = {{"combine", static_cast<int>(combine)}, {"size", table.dim(2)}};
  if (combine == kernels::Combine::kReplace) return Apply("put", {indices, updates, table}, attrs);
  return Cast(Apply("put", {indices, Widened(updates), Widened(table)}, attrs), table.dtype());
}

Expr PutOnZeros(int64_t size, Expr indices, Expr updates) {
  const Attrs attrs = {{"combine", static_cast<int>(kernels::Combine::kAdd)}, {"size", size}};
  return Cast(Apply("put", {indices, Widened(updates)}, attrs), updates.dtype());
}

kernels::Indexing IndexingOf(DType dtype, IntSpan table, IntSpan indices) {
  return {dtype, table[0], table[1], table[2], indices[2], table[3], indices[3] > 1};
}

Expr Gather(Expr x, Expr indices, int64_t axis) {
  return Apply("gather", {x, indices}, {{"axis", axis}});
}

Expr FlattenIndices(Expr coordinates, IntSpan shape) {
  const TensorType type = {kInt64, {coordinates.shape().begin(), coordinates.shape().end() - 1}};
  if (shape.empty()) return Full(coordinates, type, 0);
  // A single coordinate is checked by the kernel that uses it.
  if (shape.size() == 1) return Reshape(AsIndices(coordinates), type.shape);
  return Emit(kFlattenIndices, {AsIndices(coordinates)}, {type},
              {{"shape", Ints(shape.begin(), shape.end())}})[0];
}

Expr CheckedUpTo(Expr values, int64_t most, const char* noun) {
  const Expr wide = AsIndices(values);
  return Emit(kCheckRange, {wide}, {wide.type()}, {{"most", most}, {"noun", noun}})[0];
}

Expr RankLines(Expr x, int64_t count, bool largest) {
  return Apply("rank_lines", {x}, {{"count", count}, {"largest", largest}});
}

}  // namespace flatgrad::ops
