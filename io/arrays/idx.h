// IDX, the format of MNIST and its relatives: one big-endian array. Internal.
#pragma once

#include "io/arrays/stored_array.h"

namespace flatgrad {

bool LooksLikeIdx(absl::string_view bytes);
StoredArray OpenIdx(const InputFile& file);

}  // namespace flatgrad
