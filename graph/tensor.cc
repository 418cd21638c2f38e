#include "graph/tensor.h"

#include <algorithm>
#include <cstring>

#include "base/memory.h"
#include "base/refusal.h"
#include "graph/mirror.h"
#include "graph/scalar.h"
#include "graph/stowage.h"

namespace flatgrad {
namespace {

template <typename From>
Tensor Converted(TensorType type, const From* values, size_t count) {
  CheckShape(type.shape);
  if (type.size() != static_cast<int64_t>(count)) {
    Refuse(ToString(type), " needs ", type.size(), " values, but has ", count);
  }
  Tensor result = Tensor::Uninitialized(std::move(type));
  VisitDType(result.dtype(), [&]<typename To>(To) {
    std::transform(values, values + count, result.mutable_data<To>(),
                   [](From value) { return ConvertScalar<To>(value); });
  });
  return result;
}

template <typename To>
To ElementAt(const Tensor& tensor, int64_t index) {
  return VisitDType(tensor.dtype(),
                    [&]<typename T>(T) { return ConvertScalar<To>(tensor.data<T>()[index]); });
}

}  // namespace

Tensor Tensor::Uninitialized(TensorType type) {
  CheckShape(type.shape);
  Tensor tensor;
  tensor.data_ = AllocateAligned(type.bytes());
  tensor.type_ = std::move(type);
  return tensor;
}

Tensor Tensor::Zeros(TensorType type) {
  Tensor tensor = Uninitialized(std::move(type));
  tensor.SetToZero();
  return tensor;
}

Tensor Tensor::FromDoubles(TensorType type, absl::Span<const double> values) {
  return Converted(std::move(type), values.data(), values.size());
}

Tensor Tensor::FromInts(TensorType type, IntSpan values) {
  return Converted(std::move(type), values.data(), values.size());
}

Tensor Tensor::Scalar(DType dtype, double value) { return FromDoubles({dtype, {}}, {value}); }

Tensor Tensor::Borrow(TensorType type, const void* data, const std::shared_ptr<const void>& owner) {
  CheckShape(type.shape);
  if (type.size() == 0) return Uninitialized(std::move(type));
  Tensor tensor;
  tensor.type_ = std::move(type);
  tensor.data_ = {owner, static_cast<std::byte*>(const_cast<void*>(data))};
  return tensor;
}

double Tensor::DoubleAt(int64_t index) const { return ElementAt<double>(*this, index); }
int64_t Tensor::IntAt(int64_t index) const { return ElementAt<int64_t>(*this, index); }

void Tensor::Set(int64_t index, double value) {
  VisitDType(dtype(), [&]<typename T>(T) { mutable_data<T>()[index] = ConvertScalar<T>(value); });
}

std::vector<double> Tensor::ToDoubles() const {
  const Tensor wide = Cast(kFloat64);
  return {wide.data<double>(), wide.data<double>() + size()};
}

void Tensor::SetToZero() {
  if (!mirror_) {
    std::memset(mutable_data(), 0, bytes());
    return;
  }
  device()->Zero(mirror_->ToOverwrite(), bytes());
  device()->Wait();
}

Tensor Tensor::Clone() const {
  Tensor copy = Uninitialized(type_);
  std::memcpy(copy.mutable_data(), Resident().data(), bytes());
  return copy;
}

Tensor Tensor::Cast(DType to) const {
  if (to == dtype()) return *this;
  return VisitDType(dtype(), [&]<typename T>(T) {
    return Converted({to, shape()}, Resident().data<T>(), size());
  });
}

Tensor Tensor::Reshaped(Shape shape) const {
  FLATGRAD_CHECK(ElementCount(shape) == size());
  Tensor result = *this;
  result.type_.shape = std::move(shape);
  return result;
}

Tensor Tensor::Rows(int64_t begin, int64_t count) const {
  FLATGRAD_CHECK(rank() > 0 && begin >= 0 && count >= 0 && begin + count <= shape()[0]);
  const int64_t row_bytes = ElementCount(IntSpan(shape()).subspan(1)) * SizeOf(dtype());
  Tensor result;
  result.type_ = type_;
  result.type_.shape[0] = count;
  if (mirror_ && begin == 0) return Mirrored(result.type_, mirror_);
  const Tensor whole = Resident();
  result.data_ = {whole.data_, whole.data_.get() + begin * row_bytes};
  return result;
}

bool Tensor::Identical(const Tensor& other) const {
  if (!*this || !other) return !*this && !other;
  if (type_ != other.type_) return false;
  if (data_ == other.data_ && stowage_ == other.stowage_ && mirror_ == other.mirror_) return true;
  if (stowage_ || other.stowage_) return Resident().Identical(other.Resident());
  return std::memcmp(data(), other.data(), bytes()) == 0;
}

Tensor Tensor::Stowable() const {
  Tensor result = *this;
  if (data_) result.stowage_ = std::make_shared<Stowage>(std::move(result.data_));
  return result;
}

Tensor Tensor::Resident() const {
  Tensor result;
  result.type_ = type_;
  result.data_ = stowage_ ? stowage_->Lend() : mirror_ ? mirror_->OnHost(/*writes=*/false) : data_;
  return result;
}

Tensor Tensor::Uninitialized(TensorType type, const Device* device) {
  if (device == nullptr) return Uninitialized(std::move(type));
  CheckShape(type.shape);
  const int64_t bytes = type.bytes();
  return Mirrored(std::move(type), std::make_shared<Mirror>(*device, device->Allocate(bytes), bytes,
                                                            /*has_contents=*/false));
}

Tensor Tensor::Mirrored(TensorType type, std::shared_ptr<Mirror> mirror) {
  Tensor tensor;
  tensor.type_ = std::move(type);
  tensor.mirror_ = std::move(mirror);
  return tensor;
}

Tensor Tensor::On(const Device& to) const {
  if (device() == &to) return *this;
  const Tensor here = Resident();
  Tensor there = Uninitialized(type_, &to);
  to.Upload(there.mirror_->ToOverwrite(), here.data(), bytes());
  to.Wait();
  return there;
}

const Device* Tensor::device() const { return mirror_ ? &mirror_->device() : nullptr; }

std::byte* Tensor::Fetched(bool writes) const {
  return stowage_ ? stowage_->Pin() : mirror_ ? mirror_->OnHost(writes).get() : nullptr;
}

}  // namespace flatgrad
