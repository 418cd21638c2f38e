// Turns kernels' text into functions of a GPU, through NVRTC. Each is compiled once: the process
// keeps it, and so does the disk. Any thread may use it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "backends/cuda/driver/gpu.h"

namespace flatgrad::cuda {

// CUDA C that defines something. Equal texts have equal fingerprints.
struct Definition {
  std::string fingerprint;
  std::string text;
};
using Definitions = std::vector<std::shared_ptr<const Definition>>;

struct KernelSource {
  // In an order that compiles. Kernels that are compiled together have each of these once.
  Definitions needs;
  std::string signature_and_body;  // All that follows the kernel's name.
};

// `preamble` starts every program.
std::vector<CUfunction> FindKernels(const Gpu& gpu, const Definition& preamble,
                                    absl::Span<const KernelSource> sources);

}  // namespace flatgrad::cuda
