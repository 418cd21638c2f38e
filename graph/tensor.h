// A dense, row-major array. Copies share the elements, which live as long as any copy. Concurrent
// callers may read one; write only to a tensor that nobody else holds yet.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/shape.h"

namespace flatgrad {

class Device;
class Mirror;
class Stowage;

class Tensor {
 public:
  Tensor() = default;  // No tensor at all; false as a condition.

  // Each of these refuses (see refusal.h) a bad shape, or more memory than there is.
  static Tensor Uninitialized(TensorType type);  // 64-byte aligned.
  static Tensor Zeros(TensorType type);
  static Tensor FromDoubles(TensorType type, absl::Span<const double> values);
  static Tensor FromInts(TensorType type, IntSpan values);
  static Tensor Scalar(DType dtype, double value);
  // Uses `data` in place. It must be aligned to its elements, and `owner` keeps it alive.
  static Tensor Borrow(TensorType type, const void* data, const std::shared_ptr<const void>& owner);

  explicit operator bool() const { return data_ || stowage_ || mirror_; }
  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int rank() const { return static_cast<int>(type_.shape.size()); }
  int64_t size() const { return type_.size(); }
  int64_t bytes() const { return type_.bytes(); }

  template <typename T = std::byte>
  const T* data() const {
    return reinterpret_cast<const T*>(data_ ? data_.get() : Fetched(/*writes=*/false));
  }
  template <typename T = std::byte>
  T* mutable_data() {
    return reinterpret_cast<T*>(data_ ? data_.get() : Fetched(/*writes=*/true));
  }

  // One element by flat index, converted as by `cast`. Not for hot loops.
  double DoubleAt(int64_t index) const;
  int64_t IntAt(int64_t index) const;
  void Set(int64_t index, double value);
  std::vector<double> ToDoubles() const;
  void SetToZero();  // Wherever it lies.

  Tensor Clone() const;
  Tensor Cast(DType dtype) const;                   // Shares the elements if the dtype is the same.
  Tensor Reshaped(Shape shape) const;               // Shares the elements.
  Tensor Rows(int64_t begin, int64_t count) const;  // Part of the first axis; shares the elements.

  // The same type and the same bits.
  bool Identical(const Tensor& other) const;

  // A model's weights may leave memory while a back end has them (stowage.h). Whatever reads the
  // elements of such a tensor brings them back for good, unless it reads those of Resident().
  Tensor Stowable() const;
  Tensor Resident() const;  // Holds the elements for as long as it lives.
  Stowage* stowage() const { return stowage_.get(); }

  // A tensor may lie on a device (mirror.h). All of the above then work on a copy in the host's
  // memory, and the tensors that they make lie there, but for Reshaped and Rows from row 0.
  static Tensor Uninitialized(TensorType type, const Device* device);  // Null is the host.
  static Tensor Mirrored(TensorType type, std::shared_ptr<Mirror> mirror);
  Tensor On(const Device& device) const;  // Itself, or a copy.
  const Device* device() const;
  Mirror* mirror() const { return mirror_.get(); }

 private:
  [[gnu::cold]] std::byte* Fetched(bool writes) const;

  TensorType type_;
  std::shared_ptr<std::byte> data_;
  std::shared_ptr<Stowage> stowage_;  // Either of these stands in place of `data_`.
  std::shared_ptr<Mirror> mirror_;
};

inline absl::string_view BytesOf(const Tensor& tensor) {
  return {tensor.data<char>(), static_cast<size_t>(tensor.bytes())};
}

using NamedTensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace flatgrad
