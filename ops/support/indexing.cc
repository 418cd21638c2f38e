#include "ops/support/indexing.h"

#include <limits>

#include "ops/language/emit.h"
#include "ops/primitives/checks.h"

namespace flatgrad::ops {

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

Expr AroundAxis(Expr x, int axis) {
  return Reshape(x, {1, SizeOfAxes(x, 0, axis), x.dim(axis), SizeOfAxes(x, axis + 1, x.rank())});
}

Expr LineByLine(Expr x, int axis) {
  return Reshape(x, {SizeOfAxes(x, 0, axis), 1, x.dim(axis), SizeOfAxes(x, axis + 1, x.rank())});
}

Ints MemoryOrderOf(Expr x) { return InversePermutation(x.Transposed().value_or(Iota(x.rank()))); }

Expr AsIndices(Expr indices) {
  if (indices.dtype() != kUInt64) return Cast(indices, kInt64);
  const Tensor largest = Tensor::FromInts({kUInt64, {}}, {std::numeric_limits<int64_t>::max()});
  return Cast(Minimum(indices, Constant(indices, largest)), kInt64);
}

Expr Take(Expr table, Expr indices) { return Apply("take", {table, indices}); }

Expr Put(Expr table, Expr indices, Expr updates, primitives::Combine combine) {
  const Attrs attrs = {{"combine", static_cast<int>(combine)}, {"size", table.dim(2)}};
  if (combine == primitives::Combine::kReplace)
    return Apply("put", {indices, updates, table}, attrs);
  return Cast(Apply("put", {indices, Widened(updates), Widened(table)}, attrs), table.dtype());
}

Expr PutOnZeros(int64_t size, Expr indices, Expr updates) {
  const Attrs attrs = {{"combine", static_cast<int>(primitives::Combine::kAdd)}, {"size", size}};
  return Cast(Apply("put", {indices, Widened(updates)}, attrs), updates.dtype());
}

Expr PlaceOnZeros(int64_t size, Expr indices, Expr updates) {
  return Apply("put", {indices, updates},
               {{"combine", static_cast<int>(primitives::Combine::kReplace)}, {"size", size}});
}

void RequireCorner(Expr indices, Expr x, int axis) {
  for (int other = 0; other < x.rank(); ++other) {
    if (indices.rank() == x.rank() && (other == axis || indices.dim(other) <= x.dim(other)))
      continue;
    Refuse("indices ", ToString(indices), " must have the rank of ", ToString(x),
           ", and be no larger on any axis but ", axis);
  }
}

Expr Gather(Expr x, Expr indices, int64_t axis) {
  return Apply("gather", {x, indices}, {{"axis", axis}});
}

Expr FlattenIndices(Expr coordinates, IntSpan shape) {
  const TensorType type = {kInt64, {coordinates.shape().begin(), coordinates.shape().end() - 1}};
  if (shape.empty()) return Full(coordinates, type, 0);
  // A single coordinate is checked by the primitive that uses it.
  if (shape.size() == 1) return Reshape(AsIndices(coordinates), type.shape);
  return Emit(primitives::FlattenIndices{{shape.begin(), shape.end()}},
              {AsIndices(coordinates)})[0];
}

Expr CheckedUpTo(Expr values, int64_t most, const char* noun, const char* advice) {
  return Emit(primitives::CheckRange{most, noun, advice}, {AsIndices(values)})[0];
}

Expr RankLines(Expr x, int64_t count, bool largest) {
  return Apply("rank_lines", {x}, {{"count", count}, {"largest", largest}});
}

}  // namespace flatgrad::ops
