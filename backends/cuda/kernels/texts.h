// The CUDA C of this folder's files, which the build puts into the library as text.
#pragma once

#include "backends/cuda/driver/kernel_store.h"

namespace flatgrad::cuda {

// What a kernel's code may use beyond the prelude. A file may use those before it.
enum class KernelFile : uint8_t { kTiles, kWindows, kRows, kIndexed, kRecurrence, kAttention };

const std::shared_ptr<const Definition>& TextOf(KernelFile file);

// The start of every program, whose Index has 64 bits if it is `wide`, and else 32.
const Definition& Preamble(bool wide);

}  // namespace flatgrad::cuda
