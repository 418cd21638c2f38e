#include "backends/cpu/kernels/byte_layer.h"

#include "backends/cpu/kernels/byte_loops.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kMaxWindowBytes = 256 << 10;  // A cell's gathered windows stay in L2.
constexpr int64_t kMaxLinesBytes = 24 << 10;    // A strip's interleaved lines stay in L1.
constexpr int64_t kMaxStrip = 64;
// A depthwise cell interleaves the lines above its first again, so it should be tall. These many
// rows of sums still fit L2 beside what an epilogue reads.
constexpr int64_t kDepthwiseRows = 1024;
// With fewer rows to a thread, reading all of the weights costs more than sharing the rows.
constexpr int64_t kMinOwnRows = 48;
constexpr int kThreadsForSums = 16;  // An epilogue with sums needs parts that never change.

ByteMatrices MatricesOf(const ByteShape& shape, const ByteLoops& loops) {
  const primitives::ConvShape& conv = shape.conv;
  const auto& [depth, height, width] = conv.window.axes;
  if (shape.IsDepthwise())
    return {1, depth.kernel * height.kernel * shape.PaddedTaps(loops), conv.groups};
  return {shape.stacked ? conv.batch : conv.groups, conv.window.taps() * conv.in_channels,
          conv.out_channels};
}

int64_t MatrixBytes(const ByteMatrices& matrices, const ByteLoops& loops) {
  return RoundUp(matrices.columns, loops.lanes) * PackedColumnBytes(matrices.depth);
}

// Where a panel starts.
int64_t PackedOffset(const ByteMatrices& matrices, const ByteLoops& loops, int64_t matrix,
                     int64_t column) {
  return matrix * MatrixBytes(matrices, loops) + column * PackedColumnBytes(matrices.depth);
}

bool IsPointwise(const primitives::WindowAxis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
}

size_t ListWanted(const ByteCell& cell, const Epilogue* epilogue, Footprint* wanted) {
  const ByteShape& shape = cell.layer.shape;
  const int64_t size = shape.result_bytes();
  if (shape.filters() * size < kAlignmentBytes) return 0;  // The hardware's prefetcher keeps up.
  wanted[0] = {cell.operands.y + (cell.block.row * shape.filters() + cell.block.column) * size,
               cell.block.columns * size, shape.filters() * size};
  const int others = epilogue != nullptr ? epilogue->Footprints(cell.block, wanted + 1) : 0;
  const auto is_result = [&](const Footprint& other) { return other.data == wanted[0].data; };
  return std::remove_if(wanted + 1, wanted + 1 + others, is_result) - wanted;
}

}  // namespace

int64_t ByteMatrices::PackedBytes(const ByteLoops& loops) const {
  return count * MatrixBytes(*this, loops);
}

void ByteMatrices::Pack(const ByteLoops& loops, const uint8_t* weights, const uint8_t* zeros,
                        std::byte* packed, const Workers& workers) const {
  const int64_t panels = DivideRoundingUp(columns, loops.panel_columns());
  workers.For(count * panels, [&](int64_t part, std::byte* /*scratch*/) {
    const int64_t matrix = part / panels;
    const Interval piece = Piece(columns, loops.panel_columns(), part % panels);
    loops.pack(*this, weights + matrix * strides[0] + piece.begin * strides[2],
               zeros + matrix * zero_strides[0] + piece.begin * zero_strides[1], piece.size(),
               packed + PackedOffset(*this, loops, matrix, piece.begin));
  });
}

void ByteMatrices::Unpack(const ByteLoops& loops, const std::byte* packed, uint8_t* dense) const {
  const int64_t step = loops.step_depth;
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    for (int64_t first = 0; first < columns; first += loops.panel_columns()) {
      const int64_t length = std::min(loops.panel_columns(), columns - first);
      const int64_t width = RoundUp(length, loops.lanes);
      const std::byte* panel =
          packed + PackedOffset(*this, loops, matrix, first) + width * PackedColumnBytes(0);
      for (int64_t k = 0; k < depth; ++k) {
        const std::byte* from = panel + k / step * step * width + k % step;
        uint8_t* to = dense + (matrix * depth + k) * columns + first;
        for (int64_t i = 0; i < length; ++i)
          to[i] = static_cast<uint8_t>(from[i * step]) ^ (is_signed ? 0 : kSignBit);
      }
    }
  }
}

int64_t ByteShape::PaddedTaps(const ByteLoops& loops) const {
  return RoundUp(conv.window.axes.back().kernel, loops.step_depth);
}

ByteLayer::ByteLayer(const ByteShape& layer_shape, const ByteLoops& layer_loops)
    : shape(layer_shape),
      loops(layer_loops),
      matrices(MatricesOf(shape, loops)),
      flip(shape.is_signed == loops.takes_signed ? 0 : kSignBit),
      panels_(DivideRoundingUp(matrices.columns, loops.panel_columns())) {
  const primitives::ConvShape& conv = shape.conv;
  const auto& [depth, height, width] = conv.window.axes;
  if (shape.IsDepthwise()) {
    const int64_t steps = matrices.depth / loops.step_depth;
    const int64_t pixel_bytes = loops.panel_columns() * int64_t{sizeof(int32_t)};
    strip = EvenLength(width.output, std::min(kMaxStrip, kMaxLinesBytes / (steps * pixel_bytes)),
                       kStripUnit);
    most_rows_ = kDepthwiseRows;
    // The sums, the lines, and for each step a pointer and a tag.
    scratch_bytes_ = (1 + steps) * strip * pixel_bytes + 2 * steps * int64_t{sizeof(int64_t)};
    return;
  }
  const int64_t element_bytes = 4 / loops.step_depth;
  in_place = flip == 0 && element_bytes == 1 && matrices.depth % 4 == 0 &&
             std::ranges::all_of(conv.window.axes, IsPointwise);
  left_step = in_place ? conv.groups * conv.in_channels
                       : RoundUp(matrices.depth * element_bytes, kAlignmentBytes);
  const int64_t joined_taps = conv.groups == 1 && width.dilation == 1 ? width.kernel : 1;
  run_bytes = joined_taps * conv.in_channels;
  const bool fits = std::ranges::all_of(conv.window.axes, [](const primitives::WindowAxis& axis) {
    return axis.reach() <= axis.input;
  });
  for (int64_t tap = 0; fits && tap < conv.window.taps(); tap += joined_taps) {
    const int64_t line = tap / width.kernel / height.kernel * depth.dilation * height.input +
                         tap / width.kernel % height.kernel * height.dilation;
    run_offsets.push_back((line * width.input + tap % width.kernel * width.dilation) * conv.groups *
                          conv.in_channels);
  }
  const int64_t cell_columns =
      std::min(RoundUp(matrices.columns, loops.lanes), loops.panel_columns());
  most_rows_ = std::min({kMaxCellRows, kMaxCellSums / cell_columns,
                         kMaxWindowBytes / (matrices.depth * element_bytes)});
  most_rows_ = std::max<int64_t>(most_rows_ / kByteRows, 1) * kByteRows;
  const int64_t rows = std::min(most_rows_, conv.batch * conv.window.outputs());
  // Gathering writes whole vectors, past the last window's end.
  scratch_bytes_ = kWindowsOffset + (in_place ? 0 : rows * left_step + 2 * kAlignmentBytes);
}

ByteLayer::Division ByteLayer::Divide(int threads) const {
  const primitives::ConvShape& conv = shape.conv;
  const int64_t line = conv.window.axes.back().output;
  Cut rows = {(shape.stacked ? 1 : conv.batch) * conv.window.outputs(), kByteRows};
  if (shape.IsDepthwise()) rows.unit = 2 * line <= most_rows_ ? line : kStripUnit;
  const int64_t units = DivideRoundingUp(rows.size, rows.unit);
  // Each thread should have a few cells, of two units at least.
  const int64_t wanted = threads == 1 ? 1 : DivideRoundingUp(4 * threads, matrices.count * panels_);
  rows.parts =
      std::max(DivideRoundingUp(units, most_rows_ / rows.unit), std::min(wanted, units / 2));
  // A thread that has the same rows in each layer finds them in its own cache.
  if (matrices.count == 1 && rows.size >= kMinOwnRows * threads)
    rows.parts = std::min(RoundUp(rows.parts, threads), units);
  // Parts that share a block of rows each gather its windows, so there are then few.
  const int64_t blocks = matrices.count * rows.parts;
  const int64_t cells = blocks * panels_;
  const int64_t each =
      in_place || shape.IsDepthwise() ? 4 : std::clamp<int64_t>(blocks / threads, 2, 4);
  return {rows, {cells, 1, threads == 1 ? 1 : std::min(cells, threads * each)}};
}

Needs ByteLayer::needs() const {
  const int64_t parts = Divide(kThreadsForSums).cells.parts;
  return {.thread_scratch_bytes = scratch_bytes_, .epilogue_parts = parts, .splits = parts > 1};
}

void ByteLayer::Run(const ByteOperands& operands, const Workers& workers,
                    const Epilogue* epilogue) const {
  const Division division =
      Divide(epilogue != nullptr && epilogue->HasSums() ? kThreadsForSums : workers.threads());
  workers.For(division.cells.parts, [&](int64_t part, std::byte* scratch) {
    RunCells(operands, division, part, scratch, epilogue);
  });
}

// Cells are in the order of the result: by image, block of rows, group and panel.
void ByteLayer::RunCells(const ByteOperands& operands, const Division& division, int64_t part,
                         std::byte* scratch, const Epilogue* epilogue) const {
  const int64_t groups = shape.stacked ? 1 : matrices.count;
  const auto compute = shape.IsDepthwise() ? loops.depthwise : loops.multiply;
  const Interval cells = division.cells.Part(part);
  for (int64_t index = cells.begin; index < cells.end;) {
    const int64_t block = index / panels_ / groups;
    const int64_t image = block / division.rows.parts;
    const Interval rows = division.rows.Part(block % division.rows.parts);
    ByteCell cell = {*this, operands, nullptr, {}, index / panels_ % groups, scratch};
    Block finished = {};
    for (int64_t panel = index % panels_; panel < panels_ && index < cells.end; ++panel, ++index) {
      const Interval columns = Piece(matrices.columns, loops.panel_columns(), panel);
      cell.panel =
          operands.packed + PackedOffset(matrices, loops, image + cell.group, columns.begin);
      cell.block = {image * division.rows.size + rows.begin, rows.size(),
                    cell.group * matrices.columns + columns.begin, columns.size()};
      Footprint wanted[1 + Epilogue::kMaxFootprints];
      cell.wanted = {wanted, ListWanted(cell, epilogue, wanted)};
      compute(cell);
      if (finished.columns == 0) finished = {cell.block.row, rows.size(), cell.block.column, 0};
      finished.columns += columns.size();
      // One panel of bytes is too narrow for an epilogue.
      if (epilogue != nullptr && (!shape.levels || panel + 1 == panels_ || index + 1 == cells.end))
        epilogue->Run(part, std::exchange(finished, {}), scratch);
    }
  }
}

}  // namespace flatgrad::kernels
