// IDX, the format of MNIST and its relatives: one big-endian array. Internal.
#pragma once

#include "flatgrad/graph/os.h"
#include "flatgrad/graph/tensor.h"

namespace flatgrad {

bool LooksLikeIdx(absl::string_view bytes);
Tensor ReadIdx(const SharedBytes& bytes);

}  // namespace flatgrad
