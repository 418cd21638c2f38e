#include "io/files/raw_tensor.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace flatgrad {
namespace {

[[noreturn]] void RefuseSize(const TensorType& type, int64_t held) {
  std::string hint;
  for (const DType other : {kFloat16, kFloat32, kFloat64, kUInt8}) {
    const TensorType guess{other, type.shape};
    if (guess.bytes() != held) continue;
    hint = absl::StrCat(" That is the size of ", ToString(guess),
                        "; check the dtype it was exported with.");
  }
  RefuseDamaged(ToString(type), " needs ", type.bytes(), " bytes, but holds ", held, ".", hint);
}

bool HoldsOnlyZerosAndOnes(absl::string_view bytes) {
  uint8_t seen = 0;
  for (const char byte : bytes) seen |= static_cast<uint8_t>(byte);
  return seen <= 1;
}

}  // namespace

void RequireSize(const TensorType& type, size_t bytes) {
  CheckShape(type.shape);
  const auto held = static_cast<int64_t>(bytes);
  if (held != type.bytes()) RefuseSize(type, held);
}

void NormaliseBools(std::byte* bools, size_t count) {
  std::transform(bools, bools + count, bools,
                 [](std::byte byte) { return std::byte(byte != std::byte{0}); });
}

Tensor TensorFromBytes(const TensorType& type, const SharedBytes& bytes, std::endian order) {
  const absl::string_view source = bytes.view;
  RequireSize(type, source.size());
  const int64_t held = type.bytes();
  const int width = SizeOf(type.dtype);
  const bool swap = order == std::endian::big && width > 1;
  const bool odd_bools = type.dtype == kBool && !HoldsOnlyZerosAndOnes(source);
  if (!swap && !odd_bools && reinterpret_cast<uintptr_t>(source.data()) % width == 0) {
    return Tensor::Borrow(type, source.data(), bytes.owner);
  }
  Tensor tensor = Tensor::Uninitialized(type);
  char* copy = tensor.mutable_data<char>();
  std::copy(source.begin(), source.end(), copy);
  if (odd_bools) NormaliseBools(tensor.mutable_data(), held);
  for (int64_t at = 0; swap && at < held; at += width) std::reverse(copy + at, copy + at + width);
  return tensor;
}

void RequireBytes(size_t held, uint64_t offset, uint64_t size, absl::string_view what) {
  if (offset <= held && size <= held - offset) return;
  RefuseDamaged("it is cut short: ", what, " needs ", size, " bytes from byte ", offset,
                ", but there are ", held, " in all. Copy or save it again.");
}

void RefuseStandIns(absl::string_view bytes) {
  if (bytes.empty()) RefuseDamaged("the file is empty");
  Require(!absl::StartsWith(bytes, "version https://git-lfs"),
          "it is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.");
  Require(!absl::StartsWithIgnoreCase(bytes, "<!doctype html") &&
              !absl::StartsWithIgnoreCase(bytes, "<html"),
          "it is a web page. Download the raw file, not the page that shows it.");
}

}  // namespace flatgrad
