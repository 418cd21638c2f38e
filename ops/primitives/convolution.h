// The three passes of a convolution over channels-last images.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"
#include "ops/primitives/window.h"

namespace flatgrad::primitives {

// Each pass is the derivative of one sum, that of x * w * y over all terms, for one of its factors.
struct Convolution {
  ConvShape shape;
  ConvPass pass;

  const char* name() const {
    constexpr const char* kNames[] = {"conv_forward", "conv_input_gradient",
                                      "conv_weight_gradient"};
    return kNames[static_cast<int>(pass)];
  }
  Attrs Parameters() const {
    return {{"sizes", Ints{shape.batch, shape.groups, shape.in_channels, shape.out_channels}},
            {"window", EncodeWindow(shape.window)}};
  }
  double Flops(TypeSpan /*inputs*/) const { return shape.flops(); }

  Types Infer(TypeSpan inputs) const {
    const int64_t filters = shape.groups * shape.out_channels;
    if (pass == ConvPass::kForward) {
      return {ImageType(inputs[0], shape.window, &WindowAxis::output, filters)};
    }
    if (pass == ConvPass::kInputGradient) {
      return {
          ImageType(inputs[0], shape.window, &WindowAxis::input, shape.groups * shape.in_channels)};
    }
    TensorType type = {inputs[0].dtype, {filters, shape.in_channels}};
    for (const WindowAxis& axis : AxesInUse(shape.window, inputs[0].shape.size() - 2)) {
      type.shape.push_back(axis.kernel);
    }
    return {type};
  }

  void Reference(const Arrays& arrays) const {
    VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) {
      Convolve(arrays.input<T>(0), arrays.input<T>(1),
               absl::MakeSpan(arrays.output<T>(0), arrays.output_types[0].size()));
    });
  }

  template <typename T>
  void Convolve(const T* first, const T* second, absl::Span<T> result) const {
    std::vector<double> sums(result.size());
    if (pass == ConvPass::kForward) {
      ForEachTerm(
          [&](int64_t x, int64_t w, int64_t y) { sums[y] += double{first[x]} * second[w]; });
    } else if (pass == ConvPass::kInputGradient) {
      ForEachTerm(
          [&](int64_t x, int64_t w, int64_t y) { sums[x] += double{first[y]} * second[w]; });
    } else {
      ForEachTerm(
          [&](int64_t x, int64_t w, int64_t y) { sums[w] += double{first[x]} * second[y]; });
    }
    std::ranges::copy(sums, result.begin());
  }

  // Calls term(x, w, y) with the indices of each product in the forward pass.
  template <typename Term>
  void ForEachTerm(const Term& term) const {
    const Window& window = shape.window;
    const int64_t taps = window.taps();
    const int64_t filters = shape.groups * shape.out_channels;
    for (int64_t pixel = 0; pixel < shape.batch * window.outputs(); ++pixel) {
      const int64_t image = pixel / window.outputs() * window.inputs();
      for (int64_t filter = 0; filter < filters; ++filter) {
        const int64_t group = filter / shape.out_channels;
        ForEachTap(window, pixel % window.outputs(), [&](int64_t tap, int64_t input) {
          const int64_t x = ((image + input) * shape.groups + group) * shape.in_channels;
          const int64_t w = filter * shape.in_channels * taps + tap;
          for (int64_t c = 0; c < shape.in_channels; ++c) {
            term(x + c, w + c * taps, pixel * filters + filter);
          }
        });
      }
    }
  }
};

}  // namespace flatgrad::primitives
