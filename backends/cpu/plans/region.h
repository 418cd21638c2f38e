// A fused region, ready to run: element-wise work and reductions over one iteration space, done
// tile by tile so that intermediate values live in a few registers of L1 size. Internal.
#pragma once

#include <array>
#include <vector>

#include "backends/cpu/kernels/compounds.h"
#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/reduce.h"
#include "graph/shape.h"

namespace flatgrad::cpu {

// No tile is wider, so one row of this many elements can stand for a scalar.
inline constexpr int64_t kMaxTileColumns = 512;
// A long run of elements is folded into rows of this width, or of as many bytes as floats take.
inline constexpr int64_t kFoldColumns = 64;
inline constexpr int64_t kAccumulatorBytes = 8;  // Of a reduction, as kernels/reduce.h says.

// A long burst of prefetches would stall, so those for one port of one tile come in pieces.
inline constexpr int kPrefetchPieces = 4;

struct Region {
  // A tensor in memory, as the iteration space walks over it.
  struct Port {
    int64_t row_stride;  // In elements, as all strides.
    int64_t column_stride;
    int element_bytes;
    kernels::CopyLoop copy;
    Ints outer_strides;
  };

  struct Op {
    static constexpr int kNone = -1;
    enum Kind : uint8_t {
      kLoad,      // Register `out` shows `port`, in place if it can.
      kSplat,     // Register `out` shows the row at `splats[port]`.
      kCompute,   // out = loop(in...), written to `port` if there is one.
      kCompound,  // The same by `compound`.
      kReduce,    // Folds register `in[0]` into `reductions[out]`.
      kPrefetch,  // Asks for piece `out` of what `port` will show in a later tile.
      kCopy,      // From port 0 to port 1. It is the region's only op.
    };

    bool computes() const { return kind == kCompute || kind == kCompound; }
    absl::Span<const int> operands() const { return {in.data(), arity}; }

    Kind kind = kLoad;
    uint8_t element_bytes = 0;
    uint8_t arity = 0;
    bool any_width = true;  // Its rows need not be whole vectors.
    int32_t out = kNone;
    std::array<int, kernels::kMaxCompoundTiles> in = {};
    int32_t port = kNone;
    union {
      int32_t origin = -1;   // Of a kCompute, which may refuse.
      int32_t first_number;  // Of a kCompound, among `numbers`.
    };
    union {
      kernels::ElementLoop loop = nullptr;
      kernels::CompoundLoop compound;
    };
  };

  struct Reduction {
    kernels::ReduceLoops loops;
    int port;              // Its strides serve for the accumulators as well.
    int64_t count;         // Of results.
    int64_t offset_bytes;  // Of its accumulators in the shared scratch.
    int64_t part_step;     // Between the accumulators of parts, or 0 if parts never share a result.
  };

  bool empty() const { return ops.empty(); }

  Ints sizes;  // At least two: any outer axes, then rows and columns.
  std::vector<Port> ports;
  std::vector<Op> ops;
  std::vector<Reduction> reductions;
  std::vector<std::byte> splats;
  std::vector<float> numbers;
  std::vector<int> origins;  // The node of each line that it does.
  std::vector<int> streams;  // The ports that are worth prefetching.

  int registers = 0;
  int full_registers = 0;  // Those of them that show more than one row.
  int64_t register_bytes = 0;
  int64_t tile_elements = 0;
  int64_t fold_columns = 0;
  int column_multiple = 0;
  // Rows from this width on run where they lie, though they are not whole vectors.
  int64_t unpacked_columns = 0;
  bool unbuffered = false;  // Its one loop works on the ports' own memory, so a tile has no limit.
  bool transposes = false;  // Some port runs along the rows, so tiles should be square.
  bool folds_rows = false;  // Some reduction runs down the columns, so tiles should be tall.

  // Parts are boxes of this size, in the order of the axes. They depend on shapes alone, and so do
  // the sums.
  Ints part_sizes;
  int64_t parts = 1;

  int64_t scratch_bytes = 0;
  int64_t thread_scratch_bytes = 0;
  double cost_ns = 0;  // A rough time on one core.
};

// Completes a region that has its ops and registers. `strides` holds each port's on every axis.
// `epilogue_parts` is 0 unless a kernel decides the blocks.
void ChooseTiling(Region& region, std::vector<Ints> strides, int64_t epilogue_parts);

}  // namespace flatgrad::cpu
