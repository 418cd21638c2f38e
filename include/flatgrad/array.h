// The arrays that go in and come out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "flatgrad/version.h"

namespace flatgrad {

// Later releases may append values.
enum class ElementType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

template <typename T>
requires std::is_arithmetic_v<T> &&(sizeof(T) <= 8) constexpr ElementType ElementTypeOf() {
  using enum ElementType;
  constexpr bool kSigned = std::is_signed_v<T>;
  if (std::is_same_v<std::remove_cv_t<T>, bool>) return kBool;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? kFloat32 : kFloat64;
  if (sizeof(T) == 1) return kSigned ? kInt8 : kUInt8;
  if (sizeof(T) == 2) return kSigned ? kInt16 : kUInt16;
  if (sizeof(T) == 4) return kSigned ? kInt32 : kUInt32;
  return kSigned ? kInt64 : kUInt64;
}

// The size of each axis.
using Sizes = absl::InlinedVector<int64_t, 4>;

// Where an array's elements lie.
struct Location {
  int gpu = -1;  // The number of an NVIDIA GPU, or -1 for the host's memory.
  // The CUDA stream whose work must end before the elements are used. With null, all of the GPU's.
  void* stream = nullptr;
};

// A dense, row-major array. It is a handle: copies share the elements. Making one checks nothing;
// a null pointer or a short buffer is an error of the call that gets it.
class Array {
 public:
  Array() = default;

  // Borrows a vector, span or built-in array, which is writable unless its elements are const.
  template <typename Elements,
            typename T = std::remove_pointer_t<decltype(std::data(std::declval<Elements&>()))>>
  requires std::is_lvalue_reference_v<Elements> || std::is_trivially_destructible_v<Elements> Array(
      Elements&& elements, Sizes shape)
      : Array(ElementTypeOf<T>(), std::move(shape), std::data(elements),
              std::size(elements) * sizeof(T)) {}

  // Takes a vector over.
  template <typename T>
  Array(std::vector<T>&& elements, Sizes shape) {
    auto owned = std::make_shared<std::vector<T>>(std::move(elements));
    *this = Array(*owned, std::move(shape));
    owner_ = std::move(owned);
  }

  // Borrow `bytes` bytes at `data`, for as long as `owner` lives if there is one.
  Array(ElementType dtype, Sizes shape, const void* data, size_t bytes,
        std::shared_ptr<const void> owner = nullptr)
      : dtype_(dtype),
        shape_(std::move(shape)),
        data_(data),
        bytes_(bytes),
        owner_(std::move(owner)) {}
  Array(ElementType dtype, Sizes shape, void* data, size_t bytes,
        std::shared_ptr<const void> owner = nullptr)
      : Array(dtype, std::move(shape), static_cast<const void*>(data), bytes, std::move(owner)) {
    writable_ = true;
  }

  // The same array, for a `data` that is an address on a GPU.
  Array At(Location location) && {
    location_ = location;
    return std::move(*this);
  }
  const Location& location() const { return location_; }
  bool on_gpu() const { return location_.gpu >= 0; }

  ElementType dtype() const { return dtype_; }
  const Sizes& shape() const { return shape_; }
  size_t bytes() const { return bytes_; }
  const void* data() const { return data_; }
  void* mutable_data() const { return writable_ ? const_cast<void*>(data_) : nullptr; }

  // Empty if T is not the elements' type, if they lie on a GPU, or if a read-only array is asked
  // for mutable values.
  template <typename T>
  absl::Span<const T> values() const {
    const bool readable = dtype_ == ElementTypeOf<T>() && !on_gpu();
    return {static_cast<const T*>(data_), readable ? bytes_ / sizeof(T) : 0};
  }
  template <typename T>
  absl::Span<T> mutable_values() const {
    return {static_cast<T*>(mutable_data()), writable_ ? values<T>().size() : 0};
  }

 private:
  ElementType dtype_ = ElementType::kFloat32;
  bool writable_ = false;
  Sizes shape_;
  const void* data_ = nullptr;
  size_t bytes_ = 0;
  std::shared_ptr<const void> owner_;
  Location location_;
};

// By name.
using Arrays = std::map<std::string, Array, std::less<>>;

// A writable copy on a device: "cpu", "cuda" or "cuda:N".
FLATGRAD_API absl::StatusOr<Array> CopyArray(const Array& array, absl::string_view device);

// Reads .npz, .npy, .safetensors or IDX. The arrays are read-only, and a nameless one is "".
FLATGRAD_API absl::StatusOr<Arrays> LoadArrays(const std::string& path);
// Writes .safetensors, .npy or .npz, by the extension and atomically.
FLATGRAD_API absl::Status SaveArrays(const Arrays& arrays, const std::string& path);

}  // namespace flatgrad
