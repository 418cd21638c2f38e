// Convolutions and products of bytes, less their zero points, with exact sums in int32. A product
// is a convolution whose window has one tap. Immutable and thread-safe; a run allocates nothing.
//
// The sums are exact, so the work is cut by the count of threads, and no bit depends on that.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/levels.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/workers.h"

namespace flatgrad::kernels {

struct ByteCell;
struct ByteMatrices;

// What one instruction set offers; byte_loops.h has the rest.
struct ByteLoops {
  int64_t lanes;
  int64_t step_depth;  // The terms that one step adds to a lane, from 4 bytes of gathered x.
  bool takes_signed;   // Of x.

  // `weights` and `zeros` point at the panel's first column.
  void (*pack)(const ByteMatrices& matrices, const uint8_t* weights, const uint8_t* zeros,
               int64_t columns, std::byte* panel);
  void (*multiply)(ByteCell& cell);
  void (*depthwise)(ByteCell& cell);

  // So that a row of a panel's results is one vector of bytes.
  int64_t panel_columns() const { return 4 * lanes; }
};

// The loops for this CPU. Without `dots`, those for one that lacks the dot product of bytes.
const ByteLoops& FindByteLoops(bool dots = true);

// Weights as a stack of matrices [count, depth, columns], with a zero point for each column.
// Strides are in elements.
struct ByteMatrices {
  int64_t count;
  int64_t depth;
  int64_t columns;
  bool is_signed = false;
  std::array<int64_t, 3> strides = {};
  std::array<int64_t, 2> zero_strides = {};

  int64_t PackedBytes(const ByteLoops& loops) const;
  void Pack(const ByteLoops& loops, const uint8_t* weights, const uint8_t* zeros, std::byte* packed,
            const Workers& workers) const;
  void Unpack(const ByteLoops& loops, const std::byte* packed, uint8_t* dense) const;
};

struct ByteShape {
  // Each group has a matrix [taps * in_channels, out_channels]. A depthwise layer has one matrix
  // [taps, groups], in which each row of the window is padded to PaddedTaps with the zero point.
  primitives::ConvShape conv;
  bool stacked = false;  // Each image has a matrix of its own, and there is one group.
  bool is_signed = false;
  // The result is the sums, or with `scales` the floats (sums + bias) * factors + shifts, or with
  // `levels` too the bytes that those round to.
  bool scales = false;
  std::optional<Levels> levels;

  bool IsDepthwise() const {
    return conv.groups > 1 && conv.in_channels == 1 && conv.out_channels == 1;
  }
  int64_t PaddedTaps(const ByteLoops& loops) const;
  int64_t result_bytes() const { return levels ? 1 : 4; }  // Of an element.
  int64_t filters() const { return conv.groups * conv.out_channels; }
};

struct ByteOperands {
  struct PerFilter {
    const float* data;
    bool shared = false;  // One number serves them all.
  };
  static constexpr float kOne = 1;
  static constexpr float kZero = -0.0F;  // Adding it changes no bit.

  const uint8_t* x;  // Dense and channels-last, as the result is.
  uint8_t zero;      // Of x.
  const std::byte* packed;
  std::byte* y;
  const int32_t* bias = nullptr;  // For each filter, if there is one.
  PerFilter factors = {&kOne, true};
  PerFilter shifts = {&kZero, true};
};

// The result is computed in *cells*: a block of rows by one panel of the packed weights.
class ByteLayer {
 public:
  ByteLayer(const ByteShape& layer_shape, const ByteLoops& layer_loops);

  Needs needs() const;
  void Run(const ByteOperands& operands, const Workers& workers, const Epilogue* epilogue) const;

  // The rest is for the loops.
  const ByteShape shape;
  const ByteLoops& loops;
  const ByteMatrices matrices;
  const uint8_t flip;     // Gives x the sign that the loops take.
  int64_t left_step = 0;  // In bytes, between the gathered windows of two rows.
  bool in_place = false;  // The rows of x serve as they are.
  // A window that lies within the image is runs of `run_bytes`, this far from its first tap.
  std::vector<int64_t> run_offsets;
  int64_t run_bytes = 0;
  int64_t strip = 0;  // Depthwise: the outputs along a line that are worked on together.

 private:
  struct Division {
    Cut rows;   // Of one matrix.
    Cut cells;  // Into the threads' parts.
  };
  Division Divide(int threads) const;
  void RunCells(const ByteOperands& operands, const Division& division, int64_t part,
                std::byte* scratch, const Epilogue* epilogue) const;

  int64_t panels_;
  int64_t most_rows_;  // Of a cell.
  int64_t scratch_bytes_;
};

}  // namespace flatgrad::kernels
