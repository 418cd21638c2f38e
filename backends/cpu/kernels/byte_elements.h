// The work between layers of bytes: rounding floats to them, any function of one, the sum or the
// product of two, and the greatest of a window. Signed bytes are passed as unsigned ones.
#pragma once

#include "backends/cpu/kernels/levels.h"
#include "ops/primitives/window.h"

namespace flatgrad::kernels {

// Of two bytes: (a - a_zero) * a_factor + (b - b_zero) * b_factor steps, or the product of those.
struct BytePair {
  struct Side {
    bool is_signed;
    int zero;
    float factor;
  };
  bool multiplies;
  Side a;
  Side b;
  Levels levels;
};

struct ByteRows {
  int64_t count;
  int64_t columns;
  int64_t step;  // Of the first operand and the result.
};

struct ByteElementLoops {
  // x / scale steps. A NaN gives the integer 0, as its cast does.
  void (*quantize)(const float* x, float scale, Levels levels, uint8_t* y, int64_t count);
  // In these two, y may be the first operand.
  void (*look_up)(const uint8_t* x, const uint8_t* table, uint8_t* y, ByteRows rows);
  void (*combine)(const BytePair& pair, const uint8_t* a, const uint8_t* b, int64_t b_step,
                  uint8_t* y, ByteRows rows);
  // For these pixels of y, counted through all images.
  void (*window_max)(const primitives::Window& window, int64_t channels, bool is_signed,
                     const uint8_t* x, uint8_t* y, primitives::Interval pixels);
};

const ByteElementLoops& FindByteElementLoops();

}  // namespace flatgrad::kernels
