// The choices that one back end makes for all its programs.
#pragma once

#include "backends/cuda/driver/gpu.h"
#include "runtime/compile/backend.h"

namespace flatgrad::cuda {

struct Settings {
  const Gpu* gpu;
  runtime::Precision precision = runtime::Precision::kFull;

  // From so many flops on, a product is cuBLASLt's and a convolution cuDNN's. A call of either
  // takes 2 to 10 us on an H100 however small it is, and cannot end in a region. Narrow operands
  // are several times faster there, so for them the bounds are 16 times lower.
  double library_product_flops = 1 << 28;
  double library_convolution_flops = 1 << 26;
  // From so many elements in any array on, indices have 64 bits. A block may overshoot the last.
  int64_t wide_elements = (int64_t{1} << 31) - (1 << 24);
  // Each buffer has an allocation of its own, so that a tool which checks addresses sees an
  // overrun.
  bool keeps_buffers_apart = false;

  double Lowered(double flops, DType dtype) const {
    return dtype == kFloat32 && precision != runtime::Precision::kFull ? flops / 16 : flops;
  }
  bool rounds_to_bfloat16(DType dtype) const {
    return dtype == kFloat32 && precision == runtime::Precision::kBrainFloat;
  }
  bool rounds_to_tf32(DType dtype) const {
    return dtype == kFloat32 && precision == runtime::Precision::kTf32;
  }
};

}  // namespace flatgrad::cuda
