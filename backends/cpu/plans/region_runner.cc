#include "backends/cpu/plans/region_runner.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/pieces.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "runtime/compile/backend.h"

namespace flatgrad::cpu {
namespace {

using kernels::Block;
using kernels::Tile;
using Op = Region::Op;
using Port = Region::Port;

constexpr int64_t kAccumulatorGrain = 8192;  // About 2 us of starting or finishing.
constexpr int64_t kBandRows = 96;            // Of odd width: their ends follow while in cache.
constexpr int64_t kLeadBytes = 512;          // The least that a prefetch runs ahead.

// One tile. If its rows are not whole vectors, and are narrow or meet a loop that has no tail, it
// is `packed`: its elements follow one another in the registers, padded with copies of the last.
struct Cut {
  int64_t row;
  int64_t column;
  int64_t rows;
  int64_t columns;
  bool folded;  // The rows are consecutive pieces of one long row.
  bool packed;
  int64_t loop_rows;
  int64_t loop_columns;
  int64_t register_columns;  // From one of the loops' rows to the next.
  int64_t padding;

  // From one of the tile's own rows to the next, in a register.
  int64_t pitch() const { return packed ? columns : register_columns; }
  int64_t RowStride(const Port& port) const {
    return folded ? columns * port.column_stride : port.row_stride;
  }
  // Whether the loops can work on the port's own memory.
  bool Direct(const Port& port) const {
    return port.column_stride == 1 &&
           (!packed || (padding == 0 && (rows == 1 || port.row_stride == columns)));
  }
};

// Spares the few accumulators of a small step the divisions of a loop.
template <typename Body>
void ForAccumulators(const kernels::Workers& workers, int64_t count, int64_t parts, Body body) {
  if (count * parts <= kAccumulatorGrain) return body(0, count);
  workers.ForRanges(count, std::max<int64_t>(kAccumulatorGrain / parts, 64),
                    [&](int64_t begin, int64_t end, std::byte*) { body(begin, end); });
}

}  // namespace

// One thread's work on the blocks of one part.
class RegionRunner::Pass {
 public:
  Pass(const RegionRunner& runner, int64_t part, std::byte* thread_scratch)
      : region_(runner.region_),
        ports_(runner.ports_),
        scratch_(runner.scratch_),
        part_(part),
        registers_(thread_scratch + runner.thread_offset_),
        tiles_(reinterpret_cast<Tile*>(registers_ + region_.registers * region_.register_bytes)) {}

  // Moves every port to a place on the outer axes.
  void Seek(const int64_t* index) {
    outer_offsets_ = reinterpret_cast<int64_t*>(tiles_ + region_.registers);
    for (size_t port = 0; port < region_.ports.size(); ++port) {
      const Ints& strides = region_.ports[port].outer_strides;
      outer_offsets_[port] = 0;
      for (size_t axis = 0; axis < strides.size(); ++axis)
        outer_offsets_[port] += index[axis] * strides[axis];
    }
  }

  void RunBlock(const Block& block) const {
    if (region_.ops[0].kind == Op::kCopy) return Copy(block);
    if (region_.unbuffered && !Packs(block.columns)) {
      return RunTile(block.row, block.column, block.rows, block.columns, /*folded=*/false);
    }
    const int64_t row_end = block.row + block.rows;
    if (block.columns > std::min(kMaxTileColumns, region_.tile_elements) && !region_.transposes &&
        (block.rows == 1 || (block.columns >= region_.tile_elements && !region_.folds_rows))) {
      for (int64_t row = block.row; row < row_end; ++row) {
        RunLongRow(row, block.column, block.column + block.columns);
      }
      return;
    }
    if (!Packs(block.columns) || block.columns < kFoldColumns || block.rows == 1)
      return RunStrip(block);
    const int64_t rest = block.columns & (region_.column_multiple - 1);
    // Whole vectors run in place. What is left of the rows is packed, many rows at a time.
    for (int64_t row = block.row; row < row_end; row += kBandRows) {
      const int64_t rows = std::min(kBandRows, row_end - row);
      RunStrip({row, rows, block.column, block.columns - rest});
      RunStrip({row, rows, block.column + block.columns - rest, rest});
    }
  }

 private:
  bool Packs(int64_t columns) const {
    return (columns & (region_.column_multiple - 1)) != 0 && columns < region_.unpacked_columns;
  }

  // What a row takes of a register.
  int64_t Pitch(int64_t columns) const {
    const int64_t lanes = region_.column_multiple;
    return Packs(columns) ? columns : (columns + lanes - 1) & -lanes;
  }

  void Copy(const Block& block) const {
    const Cut cut = {block.row, block.column};
    const Port& from = region_.ports[0];
    const Port& to = region_.ports[1];
    to.copy(ports_[1] + Offset(1, cut) * to.element_bytes, {to.row_stride, to.column_stride},
            ports_[0] + Offset(0, cut) * to.element_bytes, {from.row_stride, from.column_stride},
            block.rows, block.columns);
  }

  void RunStrip(const Block& block) const {
    const int64_t lanes = region_.column_multiple;
    if (block.columns <= kFoldColumns &&
        block.rows * Pitch(block.columns) <= region_.tile_elements) {
      return RunTile(block.row, block.column, block.rows, block.columns, /*folded=*/false);
    }
    const int64_t least_rows = region_.transposes ? 16 : region_.folds_rows ? 4 : 1;
    const int64_t widest = std::min(kMaxTileColumns, region_.tile_elements / least_rows);
    const int64_t width = std::min(
        block.columns,
        RoundUp(DivideRoundingUp(block.columns, DivideRoundingUp(block.columns, widest)), lanes));
    int64_t height = region_.tile_elements / Pitch(width);
    // A packed tile of whole vectors needs no padding, and so no copy of a dense port.
    const int64_t whole_rows = lanes / std::min(lanes, width & -width);
    if (Packs(width) && height > whole_rows) height &= -whole_rows;
    for (int64_t row = 0; row < block.rows; row += height) {
      for (int64_t column = 0; column < block.columns; column += width) {
        RunTile(block.row + row, block.column + column, std::min(height, block.rows - row),
                std::min(width, block.columns - column), /*folded=*/false);
      }
    }
  }

  void RunLongRow(int64_t row, int64_t column, int64_t end) const {
    const int64_t width = region_.fold_columns;
    while (end - column >= width) {
      const int64_t rows = std::min(region_.tile_elements, end - column) / width;
      RunTile(row, column, rows, width, /*folded=*/true);
      column += rows * width;
    }
    if (column < end) RunTile(row, column, 1, end - column, /*folded=*/false);
  }

  void RunTile(int64_t row, int64_t column, int64_t rows, int64_t columns, bool folded) const {
    const int64_t lanes = region_.column_multiple;
    Cut cut{row, column, rows, columns, folded, Packs(columns), rows, columns, Pitch(columns)};
    if (cut.packed) {
      const int64_t count = rows * columns;
      const int64_t padded = (count + lanes - 1) & -lanes;
      cut.loop_columns =
          count <= kMaxTileColumns ? padded : std::min(kFoldColumns, padded & -padded);
      cut.loop_rows =
          count <= kMaxTileColumns ? 1 : padded >> std::countr_zero<uint64_t>(cut.loop_columns);
      cut.register_columns = cut.loop_columns;
      cut.padding = padded - count;
    }
    for (const Op& op : region_.ops) {
      if (op.computes() && op.port < 0) [[likely]] {
        Apply(op, InRegister(op, cut), cut);
      } else if (op.computes()) {
        ComputeAndStore(op, cut);
      } else if (op.kind == Op::kLoad) {
        Load(op, cut);
      } else if (op.kind == Op::kSplat) {
        tiles_[op.out] = {const_cast<std::byte*>(region_.splats.data()) + op.port, 0};
      } else if (op.kind == Op::kReduce) {
        Reduce(op, cut);
      } else {
        Prefetch(op, cut);
      }
    }
  }

  int64_t Offset(int index, const Cut& cut) const {
    const Port& port = region_.ports[index];
    return (outer_offsets_ != nullptr ? outer_offsets_[index] : 0) + cut.row * port.row_stride +
           cut.column * port.column_stride;
  }

  std::byte* Memory(const Op& op, const Cut& cut) const {
    return ports_[op.port] + Offset(op.port, cut) * op.element_bytes;
  }

  Tile InMemory(const Op& op, const Cut& cut) const {
    const int64_t stride = cut.packed ? cut.loop_columns : cut.RowStride(region_.ports[op.port]);
    return {Memory(op, cut), stride * op.element_bytes};
  }

  Tile InRegister(const Op& op, const Cut& cut) const {
    return {registers_ + op.out * region_.register_bytes, cut.register_columns * op.element_bytes};
  }

  void Load(const Op& op, const Cut& cut) const {
    const Port& port = region_.ports[op.port];
    if (cut.Direct(port)) {
      tiles_[op.out] = InMemory(op, cut);
      return;
    }
    Tile& tile = tiles_[op.out] = InRegister(op, cut);
    if (port.column_stride == 0 && port.row_stride == 0) {
      port.copy(tile.data, {0, 1}, Memory(op, cut), {0, 0}, 1, cut.loop_columns);
      tile.row_bytes = 0;
      return;
    }
    port.copy(tile.data, {cut.pitch(), 1}, Memory(op, cut),
              {cut.RowStride(port), port.column_stride}, cut.rows, cut.columns);
    if (cut.padding > 0) {
      std::byte* end = tile.data + cut.rows * cut.columns * op.element_bytes;
      port.copy(end, {0, 1}, end - op.element_bytes, {0, 0}, 1, cut.padding);
    }
  }

  // The next tile lies to the right, or at the start of the rows below if this one ends them.
  void Prefetch(const Op& op, const Cut& cut) const {
    const int64_t step = cut.RowStride(region_.ports[op.port]) * op.element_bytes;
    const int64_t bytes = cut.columns * op.element_bytes;
    int64_t ahead = std::max(bytes, kLeadBytes);
    if (cut.folded) {
      ahead = cut.rows * step;
    } else if (cut.column + cut.columns + region_.column_multiple > region_.sizes.back()) {
      ahead = cut.rows * step - cut.column * op.element_bytes;
    }
    const std::byte* next = Memory(op, cut) + ahead;
    // A few long rows are cut across, and many short ones apart.
    const bool across = cut.rows < kPrefetchPieces;
    const auto piece = [&](int64_t size, bool cuts) {
      return cuts ? kernels::Cut{size, 1, kPrefetchPieces}.Part(op.out)
                  : kernels::Interval{0, size};
    };
    const kernels::Interval rows = piece(cut.rows, !across);
    const kernels::Interval lines = piece(DivideRoundingUp(bytes, kAlignmentBytes), across);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t line = lines.begin; line < lines.end; ++line)
        __builtin_prefetch(next + row * step + line * kAlignmentBytes, 0, 2);
    }
  }

  [[gnu::always_inline]] void Apply(const Op& op, const Tile out, const Cut& cut) const {
    const auto [a, b, c, d] = op.in;
    if (op.kind == Op::kCompound) {
      const Tile tiles[] = {tiles_[a], tiles_[b], tiles_[c], tiles_[d]};
      op.compound(out, tiles, region_.numbers.data() + op.first_number, cut.loop_rows,
                  cut.loop_columns);
    } else {
      try {
        op.loop(out, tiles_[a], tiles_[b], tiles_[c], cut.loop_rows, cut.loop_columns);
      } catch (const Refusal& refusal) {
        throw runtime::LineRefusal{op.origin, refusal.status};
      }
    }
    tiles_[op.out] = out;
  }

  void ComputeAndStore(const Op& op, const Cut& cut) const {
    const Port& port = region_.ports[op.port];
    if (cut.Direct(port)) return Apply(op, InMemory(op, cut), cut);
    Apply(op, InRegister(op, cut), cut);
    port.copy(Memory(op, cut), {cut.RowStride(port), port.column_stride}, tiles_[op.out].data,
              {cut.pitch(), 1}, cut.rows, cut.columns);
  }

  void Reduce(const Op& op, const Cut& cut) const {
    const Region::Reduction& reduction = region_.reductions[op.out];
    const Port& port = region_.ports[op.port];
    const int64_t row_stride = cut.RowStride(port);
    std::byte* sums = scratch_ + reduction.offset_bytes +
                      (part_ * reduction.part_step + Offset(op.port, cut)) * kAccumulatorBytes;
    Tile tile = tiles_[op.in[0]];
    if (cut.packed) tile.row_bytes = cut.columns * op.element_bytes;
    if (port.column_stride == 0) {
      reduction.loops.fold_rows(sums, row_stride, tile, cut.rows, cut.columns);
    } else if (row_stride == 0) {
      reduction.loops.fold_columns(sums, port.column_stride, tile, cut.rows, cut.columns);
    } else if (row_stride == cut.columns * port.column_stride &&
               tile.row_bytes == cut.columns * op.element_bytes) {
      reduction.loops.fold_columns(sums, port.column_stride, tile, 1, cut.rows * cut.columns);
    } else {
      for (int64_t row = 0; row < cut.rows; ++row, tile.data += tile.row_bytes) {
        reduction.loops.fold_columns(sums + row * row_stride * kAccumulatorBytes,
                                     port.column_stride, tile, 1, cut.columns);
      }
    }
  }

  const Region& region_;
  std::byte* const* ports_;
  std::byte* scratch_;
  int64_t part_;
  std::byte* registers_;
  Tile* tiles_;  // What each register shows.
  int64_t* outer_offsets_ = nullptr;
};

void RegionRunner::Start(const kernels::Workers& workers) const {
  for (const Region::Reduction& reduction : region_.reductions) {
    const int64_t count = std::max(reduction.count, reduction.part_step * region_.parts);
    ForAccumulators(workers, count, 1, [&](int64_t begin, int64_t end) {
      reduction.loops.start(scratch_ + reduction.offset_bytes + begin * kAccumulatorBytes,
                            end - begin);
    });
  }
}

void RegionRunner::Finish(const kernels::Workers& workers) const {
  for (const Region::Reduction& reduction : region_.reductions) {
    const int64_t parts = reduction.part_step > 0 ? region_.parts : 1;
    ForAccumulators(workers, reduction.count, parts, [&](int64_t begin, int64_t end) {
      reduction.loops.finish(
          ports_[reduction.port] + begin * region_.ports[reduction.port].element_bytes,
          scratch_ + reduction.offset_bytes + begin * kAccumulatorBytes, end - begin, parts,
          reduction.part_step);
    });
  }
}

void RegionRunner::Run(int64_t part, const Block& block, std::byte* thread_scratch) const {
  Pass(*this, part, thread_scratch).RunBlock(block);
}

int RegionRunner::Footprints(const Block& block, kernels::Footprint* footprints) const {
  const int count = std::min(static_cast<int>(region_.streams.size()), kMaxFootprints);
  for (int index = 0; index < count; ++index) {
    const Port& port = region_.ports[region_.streams[index]];
    const int64_t row_bytes = port.row_stride * port.element_bytes;
    footprints[index] = {
        ports_[region_.streams[index]] + block.row * row_bytes + block.column * port.element_bytes,
        block.columns * port.element_bytes, row_bytes};
  }
  return count;
}

void RegionRunner::RunParts(const kernels::Workers& workers) const {
  workers.For(region_.parts, [&](int64_t part, std::byte* scratch) { RunPart(part, scratch); });
}

void RegionRunner::RunPart(int64_t part, std::byte* thread_scratch) const {
  // Every axis but the two of a plain matrix has a size of at least 2.
  constexpr size_t kMaxAxes = 50;
  int64_t begin[kMaxAxes];
  int64_t end[kMaxAxes];
  const size_t rank = region_.sizes.size();
  for (int64_t axis = std::ssize(region_.sizes), rest = part; axis-- > 0;) {
    const int64_t size = region_.sizes[axis];
    const int64_t length = region_.part_sizes[axis];
    begin[axis] = 0;
    if (length < size) {
      const int64_t pieces = DivideRoundingUp(size, length);
      begin[axis] = rest % pieces * length;
      rest /= pieces;
    }
    end[axis] = std::min(size, begin[axis] + length);
  }
  const size_t outer = rank - 2;
  const Block block{begin[outer], end[outer] - begin[outer], begin[outer + 1],
                    end[outer + 1] - begin[outer + 1]};
  Pass pass(*this, part, thread_scratch);
  if (outer == 0) return pass.RunBlock(block);

  int64_t index[kMaxAxes];
  std::copy_n(begin, outer, index);
  while (index[0] < end[0]) {
    pass.Seek(index);
    pass.RunBlock(block);
    size_t axis = outer - 1;
    for (; ++index[axis] == end[axis] && axis > 0; --axis) index[axis] = begin[axis];
  }
}

}  // namespace flatgrad::cpu
