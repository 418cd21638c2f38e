#include "io/models/samediff/file/array_layout.h"

#include <algorithm>

#include "graph/elements.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::importers::samediff {
namespace {

// A record is the rank, the sizes, the strides, flags, one more stride and the order. After release
// 1.0.0-M2.1 that of a scalar has room for one size and one stride.
std::optional<int64_t> RankIn(const std::vector<int64_t>& record) {
  const int64_t room = std::ssize(record) / 2 - 2;
  if (room < 0 || record.size() % 2 != 0 || (record.back() != 'c' && record.back() != 'f') ||
      (record[0] != room && (record[0] != 0 || room != 1))) {
    return std::nullopt;
  }
  return record[0];
}

ArrayLayout PlainLayout(Shape shape, bool column_major) {
  CheckShape(shape);
  if (!column_major) return {shape, DenseStrides(shape)};
  const Ints strides = DenseStrides(Shape(shape.rbegin(), shape.rend()));
  return {std::move(shape), {strides.rbegin(), strides.rend()}};
}

// The stride of an axis of size 1 is arbitrary.
bool IsRowMajor(const ArrayLayout& layout) {
  const Ints dense = DenseStrides(layout.shape);
  return std::ranges::all_of(Iota(std::ssize(dense)), [&](int64_t axis) {
    return layout.shape[axis] == 1 || layout.strides[axis] == dense[axis];
  });
}

void RequireWithin(const ArrayLayout& layout, int64_t count) {
  int64_t room = count - 1;
  for (size_t axis = 0; axis < layout.shape.size() && room >= 0; ++axis) {
    const int64_t steps = layout.shape[axis] - 1;
    const int64_t stride = layout.strides[axis];
    if (steps > 0) room = stride < 0 || stride > room / steps ? -1 : room - steps * stride;
  }
  if (room < 0 || ElementCount(layout.shape) > count) {
    RefuseDamaged("its array of shape ", ToString(layout.shape), " and strides ",
                  ToString(layout.strides), " does not lie within its ", count, " elements");
  }
}

}  // namespace

ArrayLayout LayoutOf(const std::vector<int64_t>& record, int flag, bool may_be_plain) {
  Require(flag == 0 || flag == 1, "its array has the unknown byte order ", flag);
  const std::optional<int64_t> rank = RankIn(record);
  if (!rank) {
    if (may_be_plain) return PlainLayout({record.begin(), record.end()}, flag == 1);
    RefuseDamaged("its array's shape record ", ToString(record), " is not valid");
  }
  constexpr int64_t kEmptyFlag = 8;
  if (*rank == 0 && (record[record.size() - 3] & kEmptyFlag) != 0) return {{0}, {1}};
  const auto strides = record.begin() + 1 + *rank;
  ArrayLayout layout = {{record.begin() + 1, strides},
                        {strides, strides + *rank},
                        flag == 1 ? std::endian::big : std::endian::little};
  CheckShape(layout.shape);
  return layout;
}

Tensor ElementsOf(const ArrayLayout& layout, DType dtype, const SharedBytes& bytes) {
  if (IsRowMajor(layout)) return TensorFromBytes({dtype, layout.shape}, bytes, layout.order);
  const int width = SizeOf(dtype);
  const Tensor stored =
      TensorFromBytes({dtype, {std::ssize(bytes.view) / width}}, bytes, layout.order);
  RequireWithin(layout, stored.size());
  return Strided(stored, layout.shape, layout.strides);
}

}  // namespace flatgrad::importers::samediff
