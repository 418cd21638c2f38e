// Weights that are quantised in blocks, as floats. A back end may take this, or its transpose, as a
// product's operand, and then never stores the floats.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// (codes uint8 [lines, bytes], scales, zero points) -> (code - zero point) * scale [lines, length].
// A line's bytes hold its codes from their lowest bits up. Scales and zero points are [lines,
// blocks], with one for each `block` codes.
struct Unblock {
  int64_t bits;   // 2, 4 or 8.
  int64_t block;  // It fills whole bytes.
  int64_t length;
  bool meets_bytes = false;  // A product along the lines may round its other operand to 8 bits.

  const char* name() const { return "unblock"; }
  Attrs Parameters() const {
    return {{"bits", bits}, {"block", block}, {"length", length}, {"meets_bytes", meets_bytes}};
  }
  Types Infer(TypeSpan inputs) const { return {{inputs[1].dtype, {inputs[0].shape[0], length}}}; }

  double Flops(TypeSpan inputs) const { return 8 * static_cast<double>(Infer(inputs)[0].size()); }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, arrays.input_types[0].shape[0]); }

  // For a range of lines.
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) {
      const int64_t bytes = arrays.input_types[0].shape[1];
      const int64_t blocks = arrays.input_types[1].shape[1];
      const auto decode = bits == 2 ? Decode<T, 2> : bits == 4 ? Decode<T, 4> : Decode<T, 8>;
      for (int64_t line = begin; line < end; ++line) {
        for (int64_t first = 0, factor = line * blocks; first < length; first += block, ++factor) {
          decode(arrays.input<uint8_t>(0) + line * bytes + first * bits / 8,
                 std::min(block, length - first), arrays.input<T>(1)[factor],
                 arrays.input<T>(2)[factor], arrays.output<T>(0) + line * length + first);
        }
      }
    });
  }

  // Runs of a fixed length become vector code.
  template <typename T, int kBits>
  static void Decode(const uint8_t* __restrict bytes, int64_t count, T scale, T zero,
                     T* __restrict to) {
    constexpr int kRun = 32;
    constexpr int kPerByte = 8 / kBits;
    const auto value = [&](int byte, int64_t place) {
      return (static_cast<T>(byte >> (place * kBits) & ((1 << kBits) - 1)) - zero) * scale;
    };
    for (; count >= kRun; count -= kRun, bytes += kRun / kPerByte, to += kRun) {
      for (int i = 0; i < kRun / kPerByte; ++i) {
#pragma GCC unroll 4
        for (int place = 0; place < kPerByte; ++place)
          to[i * kPerByte + place] = value(bytes[i], place);
      }
    }
    for (int64_t i = 0; i < count; ++i) to[i] = value(bytes[i / kPerByte], i % kPerByte);
  }
};

}  // namespace flatgrad::primitives
