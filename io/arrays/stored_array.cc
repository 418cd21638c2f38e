#include "io/arrays/stored_array.h"

#include "io/files/raw_tensor.h"

namespace flatgrad {

StoredArray::StoredArray(Tensor tensor) : type_(tensor.type()) {
  const auto owner = std::make_shared<const Tensor>(std::move(tensor));
  elements_ = SharedBytes{BytesOf(*owner), owner};
}

StoredArray::StoredArray(TensorType type, InputFile elements, std::endian order)
    : type_(std::move(type)), elements_(std::move(elements)) {
  RequireSize(type_, elements_.size());
  if (order == std::endian::big && SizeOf(type_.dtype) > 1) {
    *this = TensorFromBytes(type_, elements_.Read(), order);
  }
}

InputFile StoredArray::Rows(int64_t begin, int64_t count) const {
  const size_t row_bytes = elements_.size() / type_.shape[0];
  return elements_.Part(begin * row_bytes, count * row_bytes);
}

void StoredArray::ReadRows(int64_t begin, int64_t count, std::byte* destination) const {
  const InputFile rows = Rows(begin, count);
  rows.ReadInto(destination);
  if (type_.dtype == kBool) NormaliseBools(destination, rows.size());
}

Tensor StoredArray::Load() const { return TensorFromBytes(type_, elements_.Read()); }

}  // namespace flatgrad
