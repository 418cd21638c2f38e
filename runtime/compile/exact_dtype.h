// Most language models were trained in 16 bits, so their float32 files waste half of every byte
// that a product reads. Internal.
#pragma once

#include "graph/tensor.h"

namespace flatgrad::runtime {

// bfloat16 or float16 if that holds every element of a float32 tensor exactly, and otherwise the
// tensor's own dtype. It reads the whole tensor only where the answer is a narrower one.
DType NarrowestExact(const Tensor& tensor);

}  // namespace flatgrad::runtime
