// IDX, the format of MNIST and its relatives: one big-endian array.
#include "io/arrays/array_formats.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

// A file starts with two zeros, this code, the rank, and a 32-bit size for each axis.
std::optional<DType> DTypeOfCode(char code) {
  constexpr std::pair<char, DType> kCodes[] = {{0x08, kUInt8}, {0x09, kInt8},    {0x0B, kInt16},
                                               {0x0C, kInt32}, {0x0D, kFloat32}, {0x0E, kFloat64}};
  for (const auto& [known, dtype] : kCodes) {
    if (known == code) return dtype;
  }
  return std::nullopt;
}

}  // namespace

bool LooksLikeIdx(absl::string_view bytes) {
  return bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 && DTypeOfCode(bytes[2]);
}

StoredArray OpenIdx(const InputFile& file) {
  const SharedBytes head = file.Head();
  Require(LooksLikeIdx(head.view), "it is not an IDX file");
  TensorType type{*DTypeOfCode(head.view[2]), Shape(ScalarAt<uint8_t>(head.view, 3))};
  size_t at = 4;
  for (int64_t& size : type.shape) {
    size = __builtin_bswap32(ScalarAt<uint32_t>(head.view, at));
    at += sizeof(uint32_t);
  }
  CheckShape(type.shape);
  RequirePart(file, at, type.bytes(), ToString(type));
  return {type, file.Part(at), std::endian::big};
}

}  // namespace flatgrad
