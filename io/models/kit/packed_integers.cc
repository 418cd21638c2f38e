#include "io/models/kit/packed_integers.h"

#include "base/memory.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::importers {

Tensor UnpackIntegers(absl::string_view bytes, int bits, bool is_signed, const TensorType& type) {
  const int64_t end = type.size() * bits;
  RequireSize({kUInt8, {DivideRoundingUp(end, 8)}}, bytes.size());
  Tensor integers = Tensor::Uninitialized(type);
  uint8_t* next = integers.mutable_data<uint8_t>();
  const int sign = is_signed ? 1 << (bits - 1) : 0;
  for (int64_t bit = 0; bit < end; bit += bits) {
    const int code = static_cast<uint8_t>(bytes[bit >> 3]) >> (bit & 7) & ((1 << bits) - 1);
    *next++ = (code ^ sign) - sign;
  }
  return integers;
}

std::string PackIntegers(const Tensor& integers, int bits) {
  const int64_t end = integers.size() * bits;
  std::string bytes(DivideRoundingUp(end, 8), 0);
  const uint8_t* next = integers.data<uint8_t>();
  for (int64_t bit = 0; bit < end; bit += bits) {
    bytes[bit >> 3] =
        static_cast<char>(bytes[bit >> 3] | (*next++ & ((1 << bits) - 1)) << (bit & 7));
  }
  return bytes;
}

}  // namespace flatgrad::importers
