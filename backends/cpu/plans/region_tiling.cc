// Chooses how a region is cut into tiles and parts, from its shapes alone.
#include <algorithm>
#include <bit>
#include <cstdlib>

#include "backends/cpu/plans/region.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

constexpr int64_t kRegisterFileBytes = 32 << 10;  // The smallest L1 cache that we meet.
constexpr int64_t kMinTileElements = 256;
constexpr int64_t kMaxTileBytes = 8 << 10;
constexpr double kPartNs = 1200;  // Well above the 40 ns that it takes to start a part.
constexpr int64_t kMaxParts = 256;
// More parts than this are not worth sums of their own, or short rows.
constexpr int64_t kEnoughParts = 8;
constexpr int64_t kLongColumns = 1024;
constexpr int64_t kTermsPerAccumulator = 32;
constexpr double kCacheBytesPerNs = 30;
constexpr int64_t kStreamingBytes = 256 << 10;  // From here on, tensors are seldom all in L2.

// Any outer axis can serve as the rows. The best is one along which a port is dense that is not
// dense along the columns, and otherwise one long enough to fill a tile.
void ChooseRowAxis(Region& region, std::vector<Ints>& strides) {
  Ints& sizes = region.sizes;
  const size_t rows = sizes.size() - 2;
  size_t best = rows;
  if (sizes[rows] * sizes.back() < kMinTileElements) {
    best = std::max_element(sizes.begin(), sizes.end() - 1) - sizes.begin();
  }
  for (const Ints& port : strides) {
    const auto* dense = std::find(port.begin(), port.end() - 1, 1);
    if (std::abs(port.back()) <= 1 || dense == port.end() - 1) continue;
    const size_t axis = dense - port.begin();
    if (sizes[axis] < 4 && sizes[axis] * sizes.back() < kMinTileElements) continue;
    best = axis;
    region.transposes = true;
  }
  std::swap(sizes[best], sizes[rows]);
  for (Ints& port : strides) std::swap(port[best], port[rows]);
}

// Cuts the axes from the outermost in, so that a thread's share is one piece of memory. A reduction
// over an axis that is cut needs accumulators for each part, which must stay few beside the
// elements that they sum.
void ChooseParts(Region& region, const std::vector<Ints>& strides) {
  const int64_t total = ElementCount(region.sizes);
  auto wanted = std::clamp<int64_t>(static_cast<int64_t>(region.cost_ns / kPartNs), 1, kMaxParts);
  const size_t last = region.sizes.size() - 1;
  region.part_sizes = region.sizes;
  for (size_t axis = 0; axis <= last && 2 * region.parts <= wanted; ++axis) {
    const bool enough = region.parts >= kEnoughParts;
    int64_t most = wanted;
    for (const Region::Reduction& reduction : region.reductions) {
      if (strides[reduction.port][axis] == 0)
        most = std::min(most, enough ? 0 : total / (kTermsPerAccumulator * reduction.count));
    }
    const bool cramped = most < std::min(wanted, kEnoughParts);
    if (most < 2 * region.parts || (cramped && axis < last && region.sizes[last] >= kLongColumns))
      continue;
    wanted = most;
    const int64_t tile_rows =
        region.transposes ? 16 : std::max<int64_t>(1, region.tile_elements / region.sizes[last]);
    const int64_t least_columns = enough ? kLongColumns : kFoldColumns;
    const int64_t multiple = axis == last ? least_columns : axis == last - 1 ? tile_rows : 1;
    // An even count, so that two threads get equal shares.
    const int64_t pieces = (wanted / region.parts) & ~int64_t{1};
    region.part_sizes[axis] = RoundUp(DivideRoundingUp(region.sizes[axis], pieces), multiple);
    region.parts *= DivideRoundingUp(region.sizes[axis], region.part_sizes[axis]);
  }
}

bool IsCutAcross(const Region& region, const Ints& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == 0 && region.part_sizes[axis] < region.sizes[axis]) return true;
  }
  return false;
}

// Sums down the columns stay in tiles, which keep to a few rows of memory.
bool IsUnbuffered(const Region& region) {
  const auto is_dense = [&](const Region::Op& op) {
    return region.ports[op.port].column_stride == 1;
  };
  const auto loads = [&](const Region::Op& op) {
    return op.kind == Region::Op::kLoad && is_dense(op);
  };
  const Region::Op& last = region.ops.back();
  if (last.port < 0 || !std::all_of(region.ops.begin(), region.ops.end() - 1, loads)) return false;
  return last.computes() ? is_dense(last) : region.ports[last.port].column_stride == 0;
}

void FindStreams(Region& region) {
  for (const Region::Op& op : region.ops) {
    if ((op.kind != Region::Op::kLoad && !op.computes()) || op.port < 0) continue;
    const Region::Port& port = region.ports[op.port];
    if (port.column_stride == 1 && (port.row_stride != 0 || region.sizes.end()[-2] == 1)) {
      region.streams.push_back(op.port);
    }
  }
}

// A tile's ops touch memory in bursts, which the hardware's prefetchers do not get ahead of. Spread
// among the ops, prefetches let the next tile arrive while this one computes.
void AddPrefetches(Region& region) {
  std::vector<Region::Op> prefetches;
  for (const int port : region.streams) {
    const auto bytes = static_cast<uint8_t>(region.ports[port].element_bytes);
    for (int piece = 0; piece < kPrefetchPieces; ++piece) {
      prefetches.push_back(
          {.kind = Region::Op::kPrefetch, .element_bytes = bytes, .out = piece, .port = port});
    }
  }
  std::vector<Region::Op> ops;
  size_t placed = 0;
  for (size_t index = 0; index < region.ops.size(); ++index) {
    ops.push_back(region.ops[index]);
    while (placed * region.ops.size() < (index + 1) * prefetches.size())
      ops.push_back(prefetches[placed++]);
  }
  region.ops = std::move(ops);
}

}  // namespace

void ChooseTiling(Region& region, std::vector<Ints> strides, int64_t epilogue_parts) {
  const int64_t total = ElementCount(region.sizes);
  int64_t widest = 1;
  for (const Region::Op& op : region.ops) widest = std::max<int64_t>(widest, op.element_bytes);
  const auto fitting =
      static_cast<uint64_t>(kRegisterFileBytes / (widest * std::max(region.full_registers, 1)));
  region.tile_elements = std::clamp(static_cast<int64_t>(std::bit_floor(fitting)), kMinTileElements,
                                    kMaxTileBytes / widest);
  region.fold_columns = std::max(kFoldColumns, kFoldColumns * 4 / widest);
  region.column_multiple = kernels::ColumnMultiple();
  // In a register each row is whole vectors, which may double it.
  region.register_bytes =
      RoundUp(std::min(region.tile_elements, 2 * total), total > 16 ? kFoldColumns : 16) * widest;
  region.register_bytes = RoundUp(region.register_bytes, kAlignmentBytes);
  region.thread_scratch_bytes = RoundUp(
      region.registers * (region.register_bytes + static_cast<int64_t>(sizeof(kernels::Tile))) +
          std::ssize(region.ports) * static_cast<int64_t>(sizeof(int64_t)),
      kAlignmentBytes);

  int64_t bytes = 0;
  for (size_t index = 0; index < strides.size(); ++index) {
    int64_t distinct = region.ports[index].element_bytes;
    for (size_t axis = 0; axis < region.sizes.size(); ++axis) {
      if (strides[index][axis] != 0) distinct *= region.sizes[axis];
    }
    bytes += distinct;
  }
  region.cost_ns += static_cast<double>(bytes) / kCacheBytesPerNs;

  if (epilogue_parts == 0) {
    ChooseRowAxis(region, strides);
    ChooseParts(region, strides);
  } else {
    region.parts = epilogue_parts;
  }
  for (Region::Reduction& reduction : region.reductions) {
    const bool shared = epilogue_parts > 0 || IsCutAcross(region, strides[reduction.port]);
    const int64_t padded = RoundUp(reduction.count, kAlignmentBytes / kAccumulatorBytes);
    reduction.part_step = shared && region.parts > 1 ? padded : 0;
    reduction.offset_bytes = region.scratch_bytes;
    region.scratch_bytes +=
        padded * kAccumulatorBytes * (reduction.part_step > 0 ? region.parts : 1);
  }
  for (size_t index = 0; index < strides.size(); ++index) {
    Region::Port& port = region.ports[index];
    port.outer_strides = std::move(strides[index]);
    port.column_stride = port.outer_strides.back();
    port.row_stride = port.outer_strides[region.sizes.size() - 2];
    port.outer_strides.resize(region.sizes.size() - 2);
  }
  region.folds_rows = std::ranges::any_of(region.reductions, [&](const Region::Reduction& each) {
    return region.ports[each.port].row_stride == 0 && region.ports[each.port].column_stride != 0;
  });
  if (bytes >= kStreamingBytes && !region.transposes) FindStreams(region);
  region.unbuffered = IsUnbuffered(region);
  // Narrow rows waste much of a vector in every op, which soon costs more than to pack them.
  region.unpacked_columns = !std::ranges::all_of(region.ops, &Region::Op::any_width) ? INT64_MAX
                            : region.unbuffered ? region.column_multiple / 2
                                                : kFoldColumns;
  if (epilogue_parts == 0 && !region.unbuffered && !region.streams.empty())
    AddPrefetches(region);  // Else its kernel may.
}

}  // namespace flatgrad::cpu
