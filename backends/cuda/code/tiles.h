// Chooses the tiles of a product that kernels/tiles.cu computes, and writes the code around it.
#pragma once

#include "backends/cuda/code/emission.h"

namespace flatgrad::cuda {

// The type in which a tile sums: float32 for 16-bit floats, and one with no sign for integers.
DType SummedAs(DType dtype);

class Tiles {
 public:
  struct Job {
    DType sums;
    int64_t matrices;
    int64_t rows;
    int64_t columns;
    int64_t depth;
    int read_cycles = 1;  // Of a lane, for each element of an operand.
    bool may_split = true;
  };

  explicit Tiles(const Job& job);

  int64_t blocks() const { return job_.matrices * row_tiles_ * column_tiles_ * parts_; }
  double serial_ns() const;

  // Declares `tiling` and `tile`. The depth may be less than the job's.
  std::string Start(PieceWriter& writer, int64_t depth) const;
  // Calls finish(row, column, sums), for operands named `left` and `right`.
  std::string Multiply(int width, absl::string_view finish) const;

  // Adds the steps that give a primitive's first result. `operands` declares `left`, `right`, and
  // the function place(row, column), which finds the first of `width` neighbours in that result.
  void AddTo(Emission& emission, int width,
             absl::FunctionRef<std::string(PieceWriter&)> operands) const;

 private:
  void Arrange(int rows, int columns);
  void AddSumOfParts(Emission& emission, Place parts) const;

  Job job_;
  int rows_ = 0;  // Of a tile.
  int columns_ = 0;
  int slab_ = 0;
  int64_t row_tiles_ = 0;
  int64_t column_tiles_ = 0;
  int64_t parts_ = 1;
  int64_t part_depth_ = 0;
};

// The operand of a tile whose elements lie at `first` + line * line_stride + step * step_stride.
// `first` is `place`, moved by multiples of `other_strides`.
struct MatrixText {
  Place place;
  DType dtype;
  int64_t lines, line_stride;
  int64_t steps, step_stride;
  Ints other_strides;

  std::string Write(PieceWriter& writer) const;  // With coordinates i0, i1, ... for those.
};

}  // namespace flatgrad::cuda
