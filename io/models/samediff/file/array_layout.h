// How the elements of a FlatArray lie in its bytes. Internal.
#pragma once

#include <bit>

#include "base/os.h"
#include "graph/tensor.h"

namespace flatgrad::importers::samediff {

struct ArrayLayout {
  Shape shape;
  Ints strides;  // In elements.
  std::endian order = std::endian::little;
};

// From the array's shape record and its flag of byte order. In a shard the record may be just the
// sizes, and the flag then says whether the array is column-major. Refuses any other.
ArrayLayout LayoutOf(const std::vector<int64_t>& record, int flag, bool may_be_plain);

// The array in row-major order. Refuses bytes that do not hold it.
Tensor ElementsOf(const ArrayLayout& layout, DType dtype, const SharedBytes& bytes);

}  // namespace flatgrad::importers::samediff
