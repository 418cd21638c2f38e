// What all readers and writers share: elements as bytes, and the refusals of a damaged file.
#pragma once

#include <bit>
#include <cstring>

#include "base/about.h"
#include "base/os.h"
#include "graph/tensor.h"

namespace flatgrad {

static_assert(std::endian::native == std::endian::little, "Files are used in place.");

// The tensor whose row-major elements are exactly `bytes`. It shares them unless they are
// misaligned, big-endian, or bools other than 0 and 1. Refuses a bad shape or a wrong size.
Tensor TensorFromBytes(const TensorType& type, const SharedBytes& bytes,
                       std::endian order = std::endian::little);

// The bytes, or a copy if they do not start at a multiple of 8, as a FlatBuffer must.
inline SharedBytes Aligned(const SharedBytes& bytes) {
  const bool aligned = reinterpret_cast<uintptr_t>(bytes.view.data()) % 8 == 0;
  return aligned ? bytes : SharedBytes::Own(std::string(bytes.view));
}

// Refuses a bad shape, or a count of bytes that is not that of `type`.
void RequireSize(const TensorType& type, size_t bytes);

// Any byte but 0 is true, and becomes 1.
void NormaliseBools(std::byte* bools, size_t count);

template <typename T>
absl::string_view BytesOfScalar(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Refuses with DATA_LOSS.
template <typename... Pieces>
[[noreturn]] [[gnu::cold]] void RefuseDamaged(const Pieces&... pieces) {
  RefuseWith(absl::StatusCode::kDataLoss, absl::StrCat(pieces...));
}

// Refuses unless there are `size` bytes at `offset`; `what` names them.
void RequireBytes(size_t held, uint64_t offset, uint64_t size, absl::string_view what);
inline void RequireBytes(absl::string_view bytes, uint64_t offset, uint64_t size,
                         absl::string_view what) {
  RequireBytes(bytes.size(), offset, size, what);
}

// The little-endian value at `offset`, which need not be aligned. Refuses a cut file.
template <typename T>
T ScalarAt(absl::string_view bytes, uint64_t offset) {
  RequireBytes(bytes, offset, sizeof(T), "the header");
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// Whether the bytes have the identifier of schema/graph.fbs. Readers of other kinds of file ask
// too.
inline bool LooksLikeFg(absl::string_view bytes) {
  return bytes.size() >= 8 && bytes.substr(4, 4) == "FGRD";
}

// Refuses what is no file of any format: nothing at all, a Git LFS pointer, or a web page.
void RefuseStandIns(absl::string_view bytes);

}  // namespace flatgrad
