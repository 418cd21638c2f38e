#include "api/cpp/dlpack.h"

#include <algorithm>

#include "api/cpp/boundary.h"
#include "flatgrad/c_api.h"

namespace flatgrad::api {

static_assert(FLATGRAD_MAX_RANK == kMaxRank);

DLDataType ToDLPack(ElementType type) {
  const DType dtype = ToDType(type);
  const int code = dtype == kBool       ? FLATGRAD_DL_BOOL
                   : dtype == kBFloat16 ? kDLBfloat
                   : IsFloat(dtype)     ? kDLFloat
                   : IsUnsigned(dtype)  ? kDLUInt
                                        : kDLInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

ElementType FromDLPack(DLDataType dtype) {
  for (int number = kDTypeCount - 1; number >= 0 && dtype.lanes == 1; --number) {
    const DLDataType known = ToDLPack(static_cast<ElementType>(number));
    if (known.code == dtype.code && known.bits == dtype.bits) {
      return static_cast<ElementType>(number);
    }
  }
  Refuse("its dtype (DLPack code ", int{dtype.code}, ", ", int{dtype.bits}, " bits, ",
         int{dtype.lanes}, " lanes) is no bool, integer or real float that flatgrad has.");
}

DLTensor ToDLPack(const Array& array) {
  return {.data = const_cast<void*>(array.data()),
          .device = array.on_gpu() ? DLDevice{kDLCUDA, array.location().gpu} : DLDevice{kDLCPU, 0},
          .ndim = static_cast<int>(array.shape().size()),
          .dtype = ToDLPack(array.dtype()),
          .shape = const_cast<int64_t*>(array.shape().data())};
}

ArrayType TypeOf(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank) {
    Refuse("its ndim is ", tensor.ndim, ", but must be from 0 to ", kMaxRank, ".");
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) Refuse("its shape is a null pointer.");
  return {FromDLPack(tensor.dtype), Sizes(tensor.shape, tensor.shape + tensor.ndim)};
}

bool IsDense(const DLTensor& tensor) {
  if (tensor.strides == nullptr || std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0) {
    return true;
  }
  uint64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != static_cast<int64_t>(stride)) {
      return false;
    }
    stride *= tensor.shape[axis];
  }
  return true;
}

Array FromDLPack(const DLTensor& tensor, size_t bytes) {
  ArrayType type = TypeOf(tensor);
  CheckShape(type.shape);
  const auto [kind, index] = tensor.device;
  if (kind != kDLCPU && kind != kDLCUDAHost && (kind != kDLCUDA || index < 0)) {
    Refuse("it is on DLPack device type ", static_cast<int>(kind), " number ", index,
           ", and must be on kDLCPU or kDLCUDA.");
  }
  if (!IsDense(tensor)) {
    Refuse("its strides are ", ToString(IntSpan(tensor.strides, tensor.ndim)),
           ", but it must be dense and row-major, with ", ToString(DenseStrides(type.shape)), ".");
  }
  const size_t size = bytes == 0 ? ElementCount(type.shape) * SizeOf(ToDType(type.dtype))
                                 : bytes - std::min<size_t>(bytes, tensor.byte_offset);
  void* data = tensor.data ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr;
  return Array(type.dtype, std::move(type.shape), data, size).At({kind == kDLCUDA ? index : -1});
}

}  // namespace flatgrad::api
