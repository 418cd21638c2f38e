// Large convolutions, through cuDNN's graph API.
#pragma once

#include "backends/cuda/libraries/library_plan.h"
#include "ops/primitives/window.h"

namespace flatgrad::cuda {

// x, w and y are dense and aligned to 16 bytes, and all have their channels first or all last.
struct ConvolutionSpec {
  primitives::ConvShape shape;
  primitives::ConvPass pass;
  DType dtype;
  bool tf32;
  bool channels_first;
  int64_t most_workspace_bytes;

  Ints Key() const;
  bool operator<(const ConvolutionSpec& other) const { return Key() < other.Key(); }
};

// Its addresses are those of the pass's two operands and of its result. There is no plan if no
// engine keeps the rules for numbers.
std::optional<LibraryPlan> PlanConvolution(const Gpu& gpu, const ConvolutionSpec& spec);

}  // namespace flatgrad::cuda
