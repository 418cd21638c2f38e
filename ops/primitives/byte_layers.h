// The product and the convolution of 8-bit integers, less their zero points, with sums in int32
// that wrap. Their operands are the two factors, one zero point for the first, and a vector with
// one for each of the result's last axis. A zero point has its factor's dtype.
#pragma once

#include "ops/primitives/convolution.h"
#include "ops/primitives/product.h"

namespace flatgrad::primitives {

constexpr bool IsByte(DType dtype) { return dtype == kInt8 || dtype == kUInt8; }

// Factor `which`, less its zero points, which change every `run` elements.
inline std::vector<int32_t> Centred(const Arrays& arrays, int which, int64_t run) {
  const auto at = [&](int input, int64_t index) -> int32_t {
    const uint8_t byte = arrays.input<uint8_t>(input)[index];
    return arrays.input_types[input].dtype == kInt8 && byte >= 128 ? byte - 256 : byte;
  };
  std::vector<int32_t> centred(arrays.input_types[which].size());
  const int64_t zeros = arrays.input_types[2 + which].size();
  for (int64_t i = 0; i < std::ssize(centred); ++i)
    centred[i] = at(which, i) - at(2 + which, i / run % zeros);
  return centred;
}

// The factors are those of a Product.
struct ByteProduct {
  const char* name() const { return "byte_matmul"; }
  Types Infer(TypeSpan inputs) const { return {{kInt32, Product().Infer(inputs)[0].shape}}; }
  double Flops(TypeSpan inputs) const { return Product().Flops(inputs); }

  void Reference(const Arrays& arrays) const {
    const std::vector<int32_t> a = Centred(arrays, 0, 1);
    const std::vector<int32_t> b = Centred(arrays, 1, 1);
    const std::byte* const factors[] = {reinterpret_cast<const std::byte*>(a.data()),
                                        reinterpret_cast<const std::byte*>(b.data())};
    Product::Multiply<uint32_t>(
        {{factors, arrays.outputs}, arrays.input_types, arrays.output_types, arrays.control});
  }
};

// The factors are those of a Convolution's forward pass. Padding stands for the zero point.
struct ByteConvolution {
  ConvShape shape;

  Convolution plain() const { return {shape, ConvPass::kForward}; }
  const char* name() const { return "byte_conv"; }
  Attrs Parameters() const { return plain().Parameters(); }
  Types Infer(TypeSpan inputs) const { return {{kInt32, plain().Infer(inputs)[0].shape}}; }
  double Flops(TypeSpan /*inputs*/) const { return shape.flops(); }

  void Reference(const Arrays& arrays) const {
    const std::vector<int32_t> images = Centred(arrays, 0, 1);
    const std::vector<int32_t> weights =
        Centred(arrays, 1, shape.in_channels * shape.window.taps());
    auto* sums = arrays.output<uint32_t>(0);
    std::fill_n(sums, arrays.output_types[0].size(), 0);
    plain().ForEachTerm(
        [&](int64_t x, int64_t w, int64_t y) { sums[y] += images[x] * weights[w]; });
  }
};

}  // namespace flatgrad::primitives
