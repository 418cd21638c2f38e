#include "backends/cpu/kernels/gemm_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

namespace flatgrad::kernels {
namespace {

// The figures come from timing products of the shapes that training and inference have.
constexpr int64_t kMaxBlockDepth = 416;      // A tile's six rows of a stay in the L1 cache.
constexpr int64_t kDotBlockDepth = 4096;     // Bounds the length of one chain of rounded sums.
constexpr int64_t kSmallBytes = 16 << 10;    // Half of the L1 cache: not worth packing.
constexpr int64_t kFewRows = 6;              // One tile, which reads b only once anyway.
constexpr int64_t kStreamedDepth = 8;        // Rows of b read side by side, one for each L1 way.
constexpr int64_t kMaxDotRows = 24;          // Past this, packing always wins.
constexpr int64_t kEpilogueElements = 8192;  // In a block that an epilogue gets.
constexpr double kMinPartWork = 400'000;  // Multiply-adds: about 10 us, against 1 us for a split.
constexpr int64_t kPackedLeftColumns = 256;
// Up to this many rows, the speed of memory matters. Weights then come in small blocks, each
// fetched during the one before, and are decoded into the L1 cache: half as fast again for 16 rows.
constexpr int64_t kStreamingRows = 64;
constexpr int64_t kL1Columns = 64;
constexpr int64_t kL1Depth = 96;
// So many rows stay in the L2 cache, and narrow blocks leave less to wait for at first: 1.5%
// faster.
constexpr int64_t kCachedRows = 256;
constexpr int64_t kByteDepth = 1024;  // A panel of 4-bit codes then fills the L1 cache.
constexpr int64_t kMaxParts = 64;
constexpr int64_t kMinRoundedSide = 16;  // Below it, rounding an operand costs what it saves.
constexpr int64_t kMinPartDepth = 512;   // Summing the partial products then costs about 1%.

void MergeBatchAxes(GemmShape& shape) {
  std::vector<GemmBatchAxis> merged;
  for (GemmBatchAxis axis : shape.batch) {
    if (axis.count == 1) continue;
    if (shape.b_is_laid_out()) axis.b_step = 0;
    if (!merged.empty() && merged.back().a_step == axis.count * axis.a_step &&
        merged.back().b_step == axis.count * axis.b_step) {
      axis.count *= merged.back().count;
      merged.pop_back();
    }
    merged.push_back(axis);
  }
  if (!merged.empty() && merged.back().b_step == 0) {
    if (shape.m == 1) shape.a.row = merged.back().a_step;
    if (merged.back().a_step == shape.m * shape.a.row) {
      shape.m *= merged.back().count;
      merged.pop_back();
    }
  }
  shape.batch = std::move(merged);
}

// Returns whether it swapped the operands.
bool Normalise(GemmShape& shape) {
  MergeBatchAxes(shape);
  // A step along an axis of one element is free, and 1 suits every method.
  if (shape.n == 1) shape.b.column = 1;
  if (shape.k == 1) shape.a.column = shape.b.row = 1;
  // Vectors should run along the adjacent elements of the large operand.
  if (shape.n != 1 || shape.m == 1 || shape.b_is_laid_out() || shape.a.row != 1) return false;
  if (shape.a.column == 1 && shape.k > 1) return false;
  shape = {1,
           shape.m,
           shape.k,
           {shape.b.column, shape.b.row},
           {shape.a.column, shape.a.row},
           std::move(shape.batch)};
  for (GemmBatchAxis& axis : shape.batch) std::swap(axis.a_step, axis.b_step);
  return true;
}

bool IsSmall(int64_t count, int64_t step, const GemmGeometry& geometry) {
  return std::abs(step) <= kSmallBytes / geometry.element_bytes / std::max<int64_t>(count, 1);
}

// Compares cycles for each step of depth, on a core that does two vector multiply-adds in one.
GemmMethod ChooseMethod(const GemmShape& shape, const GemmGeometry& geometry) {
  if (shape.b_packed) return GemmMethod::kPrepacked;
  if (shape.b_coding) {
    if (shape.b_transposed) return GemmMethod::kPack;
    if (shape.rounds_to_bytes && shape.a.column == 1 &&
        FindCodedByteProduct(*shape.b_coding) != nullptr) {
      return GemmMethod::kByteTiles;
    }
    return shape.m <= CodedLoops::kMaxRows ? GemmMethod::kDecodeTiles : GemmMethod::kPack;
  }
  const bool in_place =
      shape.b.column == 1 && (shape.m <= kFewRows || IsSmall(shape.k, shape.b.row, geometry));
  GemmMethod best = in_place ? GemmMethod::kInPlace : GemmMethod::kPack;
  if (shape.k < geometry.lanes) return best;

  const auto m = static_cast<double>(shape.m);
  const auto n = static_cast<double>(shape.n);
  const auto vectors = static_cast<double>(DivideRoundingUp(shape.n, geometry.lanes));
  const double packing = in_place ? 0 : 0.3 * vectors * geometry.lanes;
  double least = std::max({m * vectors / 2, 0.7 * m, 4.0}) + packing;
  const double dots = m * n * (0.6 / geometry.lanes + 4.0 / static_cast<double>(shape.k));
  // The few rows or columns are gathered first, unless they already run along the depth.
  if (shape.b.row == 1 && shape.m <= std::min(shape.n, kMaxDotRows)) {
    const double cycles = dots + (shape.a.column == 1 ? 0 : m);
    if (cycles < least) best = GemmMethod::kRowDots;
    least = std::min(least, cycles);
  }
  if (shape.a.column == 1 && shape.n <= kMaxDotRows && dots + (shape.b.row == 1 ? 0 : n) < least) {
    best = GemmMethod::kColumnDots;
  }
  return best;
}

int64_t PowerOfTwoWithin(int64_t limit) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(limit, 1))));
}

// Counts are powers of two, which the usual numbers of threads share evenly.
void CutIntoParts(GemmPlan& plan, const GemmGeometry& geometry) {
  const GemmShape& shape = plan.shape;
  int64_t batches = 1;
  for (const GemmBatchAxis& axis : shape.batch) batches *= axis.count;
  plan.batches = {batches};
  plan.rows = {shape.m, geometry.tile_rows};
  // Half of a wide panel still fills the FMA pipes.
  const bool tiles = plan.method != GemmMethod::kDecodeTiles && plan.method != GemmMethod::kRowDots;
  plan.columns = {shape.n, tiles ? std::max(geometry.panel_columns / 2, 16) : 16};
  plan.depths = {shape.k, shape.b_packed ? PackedBlockDepth(shape.k) : 16};

  // A thin product is bound by memory, and takes as long as one with 8 rows or columns.
  const auto padded = [](int64_t size) { return static_cast<double>(size) + 7; };
  plan.work = static_cast<double>(batches) * padded(shape.k) *
              std::max(padded(shape.m) * static_cast<double>(shape.n),
                       padded(shape.n) * static_cast<double>(shape.m));
  int64_t parts =
      PowerOfTwoWithin(static_cast<int64_t>(std::min<double>(plan.work / kMinPartWork, kMaxParts)));
  if (parts == 1) return;
  const int64_t side = std::max(shape.m, shape.n);
  if (batches == 1 && side <= 256 && shape.k >= 4 * std::max(side, kMinPartDepth)) {
    plan.depths.parts = std::min(parts, PowerOfTwoWithin(shape.k / kMinPartDepth));
    return;
  }
  plan.batches.parts = std::min(batches, parts);
  parts = PowerOfTwoWithin(parts / plan.batches.parts);
  // Parts side by side each read all of a; parts above one another each pack all of b. So columns
  // are cut first, down to a width that keeps the reading of a cheap. Streamed rows stay long.
  const bool streams = plan.method == GemmMethod::kInPlace && shape.m <= kFewRows;
  const int64_t width = streams ? 1024 : shape.m > 256 ? 256 : shape.m > 48 ? 128 : 64;
  plan.columns.parts = std::min(parts, PowerOfTwoWithin(shape.n / width));
  if (plan.columns.parts == 1 && shape.n >= shape.m && shape.n >= 2 * plan.columns.unit) {
    plan.columns.parts = 2;
  }
  plan.columns.parts = std::min(plan.columns.parts, parts);
  plan.rows.parts = std::min(parts / plan.columns.parts, PowerOfTwoWithin(shape.m / 32));
}

void ChooseBlocks(GemmPlan& plan, const GemmGeometry& geometry) {
  const GemmShape& shape = plan.shape;
  const int64_t part_depth = RoundUp(DivideRoundingUp(shape.k, plan.depths.parts), 16);
  const int64_t per_element = shape.rounds ? 2 : 1;  // Steps of depth.
  int64_t max_columns = 2048;
  switch (plan.method) {
    case GemmMethod::kPack:
    case GemmMethod::kPrepacked:
      plan.block_depth = shape.b_packed ? PackedBlockDepth(shape.k)
                                        : EvenLength(part_depth, per_element * kMaxBlockDepth, 16);
      // A transposed a is packed again for each block of columns, so those are kept wide.
      if (!shape.b_packed && shape.a.column != 1 && shape.n > kPackedLeftColumns / 2) {
        const int64_t limit = per_element * geometry.block_elements / kPackedLeftColumns;
        plan.block_depth = std::min(plan.block_depth, EvenLength(part_depth, limit, 16));
      }
      max_columns =
          std::min<int64_t>(per_element * geometry.block_elements / plan.block_depth, 512);
      if (shape.b_is_laid_out() && !shape.rounds && shape.m <= kCachedRows) {
        max_columns = std::min(max_columns, 2 * kL1Columns);
      }
      if (shape.b_is_laid_out() && shape.m <= kStreamingRows) {
        if (shape.b_coding) plan.block_depth = EvenLength(part_depth, per_element * kL1Depth, 16);
        max_columns = kL1Columns;
      }
      break;
    case GemmMethod::kInPlace: {
      const int64_t row_bytes =
          std::max<int64_t>(std::abs(shape.b.row), 1) * geometry.element_bytes;
      plan.block_depth = std::clamp(kSmallBytes / row_bytes, kStreamedDepth, kMaxBlockDepth);
      // The rows of the result are revisited for every few rows of b, and must stay in L1.
      if (shape.k > plan.block_depth) max_columns /= PowerOfTwoWithin(std::min(shape.m, kFewRows));
      break;
    }
    case GemmMethod::kByteTiles:
      // One tile of rows reads each code once, and best in long runs. Blocks are wide, since each
      // rounds its rows again.
      plan.block_depth = EvenLength(part_depth, shape.m <= kFewRows ? kDotBlockDepth : kByteDepth,
                                    std::min<int64_t>(shape.b_coding->block, 128));
      break;
    case GemmMethod::kRowDots:
    case GemmMethod::kColumnDots:
    case GemmMethod::kDecodeTiles:
      plan.block_depth = EvenLength(part_depth, kDotBlockDepth, 16);
      break;
  }
  const int64_t unit = std::max(geometry.panel_columns, 16);
  plan.block_columns = std::max(max_columns / unit, int64_t{1}) * unit;
}

void ReserveRoom(GemmPlan& plan, const GemmGeometry& geometry) {
  const GemmShape& shape = plan.shape;
  const int64_t depth =
      std::min(plan.block_depth, shape.b_coding ? RoundUp(shape.k, Coding::kRowUnit) : shape.k);
  switch (plan.method) {
    case GemmMethod::kPack:
      plan.right_room = geometry.PackedElements(shape.rounds ? PairsIn(depth) : depth,
                                                std::min(plan.block_columns, shape.n));
      break;
    case GemmMethod::kDecodeTiles:
      plan.right_room = depth * shape.m;
      break;
    case GemmMethod::kByteTiles:
      plan.left_room = GemmGeometry::LeftElements(depth);
      break;
    case GemmMethod::kPrepacked:
      break;
    case GemmMethod::kInPlace:
      if (shape.n % geometry.lanes != 0) plan.right_room = depth * geometry.panel_columns;
      break;
    case GemmMethod::kRowDots:
      if (shape.a.column != 1) plan.right_room = depth * shape.m;
      break;
    case GemmMethod::kColumnDots:
      if (shape.b.row != 1) plan.right_room = depth * shape.n;
      break;
  }
  plan.right_room = RoundUp(plan.right_room, kAlignmentBytes / geometry.element_bytes);
  // Read in place, a transposed a takes a cache line for each step of depth.
  plan.packs_left = plan.method != GemmMethod::kRowDots && !shape.rounds && shape.a.row == 1 &&
                    shape.a.column != 1 && shape.m >= geometry.tile_rows &&
                    !IsSmall(depth, shape.a.column, geometry);
  if (plan.packs_left) plan.left_room = GemmGeometry::LeftElements(depth);
  if (shape.rounds) plan.left_room = PairBlocks::LeftElements(GemmGeometry::kLeftRows, depth);
}

}  // namespace

int64_t PackedBlockDepth(int64_t k) { return EvenLength(k, kMaxBlockDepth, 16); }

GemmPlan PlanGemm(GemmShape shape, const GemmGeometry& geometry) {
  GemmPlan plan;
  plan.swapped = Normalise(shape);
  plan.method = ChooseMethod(shape, geometry);
  shape.rounds &= plan.method != GemmMethod::kByteTiles && !shape.b_packed && !shape.b_transposed &&
                  FindPairBlocks() != nullptr &&
                  std::min({shape.m, shape.n, shape.k}) >= kMinRoundedSide;
  if (shape.rounds) plan.method = GemmMethod::kPack;
  plan.shape = std::move(shape);
  CutIntoParts(plan, geometry);
  ChooseBlocks(plan, geometry);
  ReserveRoom(plan, geometry);
  plan.is_one_block = plan.work < 2 * kMinTaskWork && plan.batches.size == 1 &&
                      plan.shape.k <= plan.block_depth && plan.shape.n <= plan.block_columns;
  return plan;
}

int64_t BlockRows(int64_t columns) {
  constexpr int64_t kRows = GemmGeometry::kLeftRows;
  return kRows * std::max<int64_t>(kEpilogueElements / kRows / columns, 1);
}

}  // namespace flatgrad::kernels
