// A pointwise layer that widens the channels, its activation, and a depthwise layer, as one kernel.
// The wide images between them, which are the largest in a mobile network, never reach memory: each
// thread keeps only the lines under its window. The bits are those of the layers one by one.
#pragma once

#include <array>
#include <memory>

#include "backends/cpu/kernels/compounds.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/depthwise_walk.h"

namespace flatgrad::kernels {

class ExpandedDepthwise {
 public:
  struct Activation {
    CompoundLoop loop;
    std::array<float, kMaxCompoundNumbers> numbers;
  };

  // For each tile of the activation, a value for each channel, or null for the wide pixels.
  using Operands = std::array<const float*, kMaxCompoundTiles>;

  static bool Fits(const ConvShape& depthwise);
  // The pointwise layer has so many input `channels`, and weights that are packed for `method`,
  // which needs no shared scratch.
  ExpandedDepthwise(const ConvShape& depthwise, int64_t channels, ConvMethod method,
                    const Activation& activation);

  Needs needs() const;
  // `call` is that of the depthwise layer, but with the narrow images as its first operand.
  void Run(const ConvCall<float>& call, const float* pointwise_weights,
           const Operands& operands) const;

 private:
  class Activating;

  void RunLines(const ConvCall<float>& call, const float* pointwise_weights,
                const Operands& operands, Interval lines, std::byte* scratch) const;
  void Finish(const ConvCall<float>& call, Interval lines, std::byte* scratch) const;
  int64_t ring_bytes() const;

  WindowAxis height_;
  int64_t width_;
  int64_t channels_;
  Activation activation_;
  DepthwiseWalk<float> depthwise_;
  std::unique_ptr<Conv<float>> pointwise_;  // For one line.
  Grid grid_;
};

}  // namespace flatgrad::kernels
