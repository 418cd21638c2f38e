// Arrays as DLPack describes them. Internal; a misfit is refused (refusal.h).
#pragma once

#include <dlpack/dlpack.h>

#include "flatgrad/custom_op.h"

namespace flatgrad::api {

DLDataType ToDLPack(ElementType type);
ElementType FromDLPack(DLDataType dtype);

// Without strides. It points into `array`.
DLTensor ToDLPack(const Array& array);

// The dtype and the shape, whose sizes are not checked.
ArrayType TypeOf(const DLTensor& tensor);
bool IsDense(const DLTensor& tensor);
// A writable view of a dense tensor on the CPU or a CUDA device. `bytes` counts from its `data`,
// and 0 is unknown.
Array FromDLPack(const DLTensor& tensor, size_t bytes = 0);

}  // namespace flatgrad::api
