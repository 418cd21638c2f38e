#include "backends/cpu/kernels/indexed.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

#include "base/memory.h"
#include "base/random.h"
#include "base/refusal.h"

namespace flatgrad::kernels {
namespace {

// Moving this much takes a few microseconds, against about one for a split.
constexpr int64_t kPartBytes = int64_t{1} << 16;

// So many equal float32 terms, added one by one, are off by about 4e-5 of their sum.
constexpr int64_t kMostPlainTerms = 4096;
// One update in so many ends a partial sum (AddInParts), which costs some 50 ns.
constexpr int64_t kUpdatesPerPart = 1024;

using primitives::Resolve;

// Takes some rows, which count through all the [size, inner] slabs. A unit is what one index
// chooses; kUnit is its size in bytes where that is small, so that the copy is one instruction, and
// else 0.
template <int64_t kUnit>
void TakeRows(const Indexing& indexing, const std::byte* table, const int64_t* all_indices,
              int64_t begin, int64_t end, std::byte* taken) {
  const auto [dtype, batch, outer, size, count, inner, index_per_element] = indexing;
  const int64_t unit = kUnit > 0 ? kUnit : inner * SizeOf(dtype);
  const int64_t row_units = index_per_element ? inner : 1;
  const std::byte* slab = table + begin / count * size * row_units * unit;
  const int64_t* shared = all_indices + begin / count / outer * count * row_units;
  int64_t sharers =
      outer - begin / count % outer;  // The slabs that these indices are yet to serve.
  taken += begin * row_units * unit;
  for (int64_t first = begin % count, left = end - begin; left > 0; first = 0) {
    const int64_t rows = std::min(count - first, left);
    const int64_t* indices = shared + first * row_units;
    if (index_per_element) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < inner; ++column, taken += unit) {
          std::memcpy(taken, slab + (Resolve(*indices++, size) * inner + column) * unit, unit);
        }
      }
    } else {
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row) {
        std::memcpy(taken + row * unit, slab + Resolve(indices[row], size) * unit, unit);
      }
      taken += rows * unit;
    }
    left -= rows;
    slab += size * row_units * unit;
    if (--sharers == 0) std::tie(shared, sharers) = std::pair(shared + count * row_units, outer);
  }
}

auto* FindTakeRows(const Indexing& indexing) {
  switch (SizeOf(indexing.dtype) * (indexing.index_per_element ? 1 : indexing.inner)) {
    case 1:
      return &TakeRows<1>;
    case 2:
      return &TakeRows<2>;
    case 4:
      return &TakeRows<4>;
    case 8:
      return &TakeRows<8>;
    default:
      return &TakeRows<0>;
  }
}

// The part of one slab that a thread owns. Every update to an element is applied by its owner, in
// order, so the way the slab is cut cannot change a sum.
struct Block {
  int64_t first_row;
  int64_t end_row;
  int64_t first_column;
  int64_t end_column;
};

template <Combine kCombine, typename T>
inline void Update(std::byte* to, const std::byte* from, int64_t count) {
  if constexpr (kCombine == Combine::kReplace) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    T* __restrict const held = reinterpret_cast<T*>(to);
    const T* __restrict const update = reinterpret_cast<const T*>(from);
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (kCombine == Combine::kAdd) {
        held[i] += update[i];
      } else if constexpr (kCombine == Combine::kMultiply) {
        held[i] *= update[i];
      } else {
        // The test for NaN comes apart, so that the other choice needs no branch.
        const T extreme = kCombine == Combine::kMaximum ? std::max(held[i], update[i])
                                                        : std::min(held[i], update[i]);
        held[i] = update[i] != update[i] ? update[i] : extreme;
      }
    }
  }
}

template <Combine kCombine, typename T>
void PutBlock(const Indexing& indexing, const Block& block, const int64_t* indices,
              const std::byte* updates, std::byte* slab) {
  const auto [dtype, batch, outer, size, count, inner, index_per_element] = indexing;
  const auto [first_row, end_row, first_column, end_column] = block;
  constexpr int64_t kBytes = sizeof(T);
  if (inner == 1 && end_row - first_row == size) {
    for (int64_t row = 0; row < count; ++row) {
      Update<kCombine, T>(slab + Resolve(indices[row], size) * kBytes, updates + row * kBytes, 1);
    }
    return;
  }
  for (int64_t row = 0; row < count; ++row, updates += inner * kBytes) {
    if (index_per_element) {
      for (int64_t column = first_column; column < end_column; ++column) {
        const int64_t target = Resolve(indices[row * inner + column], size) * inner + column;
        Update<kCombine, T>(slab + target * kBytes, updates + column * kBytes, 1);
      }
      continue;
    }
    const int64_t target = Resolve(indices[row], size);
    if (target < first_row || target >= end_row) continue;
    if (inner == 1) {
      Update<kCombine, T>(slab + target * kBytes, updates, 1);
    } else {
      Update<kCombine, T>(slab + target * inner * kBytes, updates, inner);
    }
  }
}

bool AddsInParts(const Indexing& indexing, Combine combine) {
  return combine == Combine::kAdd && indexing.dtype == kFloat32 && indexing.count > kMostPlainTerms;
}

// Of a row that is set aside, with its indices.
int64_t PartBytes(const Indexing& indexing) {
  const int64_t indices = indexing.index_per_element ? indexing.inner : 1;
  return SizeOf(kInt64) * (indices + DivideRoundingUp(indexing.inner, 2));
}

// A float32 sum of a million terms drifts by 1%, as each is rounded to the large total's last
// digit. So after one update in each stretch, the row that it went to is set aside and starts again
// from zero. However often an index repeats, its sums then have about kUpdatesPerPart terms. The
// rows set aside are a shorter list of updates, which is added in the same way. The place in a
// stretch is random, so that no period in the indices avoids it, and follows from the count alone.
void AddInParts(Indexing indexing, const Block& block, const int64_t* indices,
                const std::byte* updates, std::byte* slab, std::byte* scratch) {
  const int64_t inner = indexing.inner;
  const int64_t row_indices = indexing.index_per_element ? inner : 1;
  const int64_t width = inner / row_indices;  // Of what one index chooses.
  const int64_t row_bytes = inner * SizeOf(kFloat32);
  auto* const sums = reinterpret_cast<float*>(slab);
  const auto add = [&](int64_t first, int64_t end) {
    Indexing some = indexing;
    some.count = end - first;
    PutBlock<Combine::kAdd, float>(some, block, indices + first * row_indices,
                                   updates + first * row_bytes, slab);
  };
  while (indexing.count > kMostPlainTerms) {
    const int64_t parts = indexing.count / kUpdatesPerPart;
    auto* const part_indices = reinterpret_cast<int64_t*>(scratch);
    auto* const part_sums = reinterpret_cast<float*>(part_indices + parts * row_indices);
    int64_t done = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const auto place = static_cast<int64_t>(RandomBits(parts, part) % kUpdatesPerPart);
      const int64_t last = part * kUpdatesPerPart + place;
      add(std::exchange(done, last + 1), last + 1);
      for (int64_t column = block.first_column; column < block.end_column; column += width) {
        const int64_t row = Resolve(indices[last * row_indices + column], indexing.size);
        part_indices[part * row_indices + column] = row;
        if (row < block.first_row || row >= block.end_row) continue;
        float* const sum = sums + row * inner + column;
        std::copy_n(sum, width, part_sums + part * inner + column);
        std::fill_n(sum, width, -0.0F);  // Adding to this changes nothing, not even a zero's sign.
      }
    }
    add(done, indexing.count);
    indexing.count = parts;
    indices = part_indices;
    updates = reinterpret_cast<const std::byte*>(part_sums);
    scratch += parts * PartBytes(indexing);
  }
  add(0, indexing.count);
}

template <Combine kCombine>
auto* FindArithmeticPut(DType dtype) {
  if (dtype == kFloat32) return &PutBlock<kCombine, float>;
  if (dtype == kFloat64) return &PutBlock<kCombine, double>;
  FLATGRAD_CHECK(dtype == kInt64 || dtype == kUInt64);
  constexpr bool kWraps = kCombine == Combine::kAdd || kCombine == Combine::kMultiply;
  using Signed = std::conditional_t<kWraps, uint64_t, int64_t>;
  return dtype == kInt64 ? &PutBlock<kCombine, Signed> : &PutBlock<kCombine, uint64_t>;
}

auto* FindPutBlock(Combine combine, DType dtype) {
  using enum Combine;
  if (combine == kAdd) return FindArithmeticPut<kAdd>(dtype);
  if (combine == kMultiply) return FindArithmeticPut<kMultiply>(dtype);
  if (combine == kMaximum) return FindArithmeticPut<kMaximum>(dtype);
  if (combine == kMinimum) return FindArithmeticPut<kMinimum>(dtype);
  switch (SizeOf(dtype)) {
    case 1:
      return &PutBlock<kReplace, uint8_t>;
    case 2:
      return &PutBlock<kReplace, uint16_t>;
    case 4:
      return &PutBlock<kReplace, uint32_t>;
    default:
      return &PutBlock<kReplace, uint64_t>;
  }
}

void InitializeBlock(const Indexing& indexing, const Block& block, const std::byte* initial,
                     std::byte* slab) {
  const int64_t element_bytes = SizeOf(indexing.dtype);
  const int64_t columns = block.end_column - block.first_column;
  const int64_t rows_at_once = columns == indexing.inner ? block.end_row - block.first_row : 1;
  const int64_t bytes = rows_at_once * columns * element_bytes;
  for (int64_t row = block.first_row; row < block.end_row; row += rows_at_once) {
    const int64_t offset = (row * indexing.inner + block.first_column) * element_bytes;
    if (initial != nullptr) {
      std::memcpy(slab + offset, initial + offset, bytes);
    } else {
      std::memset(slab + offset, 0, bytes);
    }
  }
}

// Into how many blocks each slab is cut, where there are too few slabs for the threads.
int64_t BlocksPerSlab(const Indexing& indexing, int64_t slab_bytes, int threads) {
  const int64_t wanted =
      std::min(DivideRoundingUp(threads, indexing.batch * indexing.outer), slab_bytes / kPartBytes);
  const int64_t row_bytes = indexing.inner * SizeOf(indexing.dtype);
  if (indexing.index_per_element) {
    return std::max<int64_t>(1, std::min(wanted, row_bytes / kAlignmentBytes));
  }
  // Every owner of rows reads all the indices, which pays only if they are the smaller job.
  const bool pays = row_bytes >= kAlignmentBytes || indexing.size > 16 * indexing.count;
  return pays ? std::clamp<int64_t>(wanted, 1, indexing.size) : 1;
}

Block BlockOf(const Indexing& indexing, int64_t block, int64_t blocks) {
  const int64_t extent = indexing.index_per_element ? indexing.inner : indexing.size;
  const int64_t first = extent * block / blocks;
  const int64_t end = extent * (block + 1) / blocks;
  return indexing.index_per_element ? Block{0, indexing.size, first, end}
                                    : Block{first, end, 0, indexing.inner};
}

}  // namespace

void Take(const Indexing& indexing, const std::byte* table, const int64_t* indices,
          std::byte* taken, const Workers& workers) {
  const auto take_rows = FindTakeRows(indexing);
  const int64_t row_bytes = indexing.inner * SizeOf(indexing.dtype);
  workers.ForRanges(indexing.batch * indexing.outer * indexing.count,
                    DivideRoundingUp(kPartBytes, row_bytes),
                    [&](int64_t begin, int64_t end, std::byte*) {
                      take_rows(indexing, table, indices, begin, end, taken);
                    });
}

void Put(const Indexing& indexing, Combine combine, const std::byte* initial,
         const int64_t* indices, const std::byte* updates, std::byte* table,
         const Workers& workers) {
  const auto put_block = FindPutBlock(combine, indexing.dtype);
  const int64_t row_bytes = indexing.inner * SizeOf(indexing.dtype);
  const int64_t batch_indices = indexing.count * (indexing.index_per_element ? indexing.inner : 1);
  const int64_t slab_bytes = (indexing.size + indexing.count) * row_bytes;
  const int64_t blocks = BlocksPerSlab(indexing, slab_bytes, workers.threads());
  const Block whole = BlockOf(indexing, 0, 1);
  workers.ForRanges(
      indexing.batch * indexing.outer * blocks, DivideRoundingUp(kPartBytes, slab_bytes),
      [&](int64_t begin, int64_t end, std::byte* scratch) {
        for (int64_t part = begin; part < end; ++part) {
          // Many small slabs would spend their time on these divisions.
          const int64_t slab = blocks == 1 ? part : part / blocks;
          const int64_t offset = slab * indexing.size * row_bytes;
          const Block block = blocks == 1 ? whole : BlockOf(indexing, part % blocks, blocks);
          if (initial != table) {
            InitializeBlock(indexing, block, initial != nullptr ? initial + offset : nullptr,
                            table + offset);
          }
          const int64_t* slab_indices = indices + slab / indexing.outer * batch_indices;
          const std::byte* slab_updates = updates + slab * indexing.count * row_bytes;
          if (AddsInParts(indexing, combine)) {
            AddInParts(indexing, block, slab_indices, slab_updates, table + offset, scratch);
          } else {
            put_block(indexing, block, slab_indices, slab_updates, table + offset);
          }
        }
      });
}

int64_t PutScratchBytes(const Indexing& indexing, Combine combine) {
  if (!AddsInParts(indexing, combine)) return 0;
  const int64_t parts = indexing.count / (kUpdatesPerPart - 1);  // Of all rounds together.
  return RoundUp(parts * PartBytes(indexing), kAlignmentBytes);
}

void FindTrue(const bool* mask, int64_t size, int64_t* positions, int64_t count,
              const Workers& workers) {
  constexpr int64_t kMaxParts = 64;
  const int64_t parts = std::clamp<int64_t>(size / kPartBytes, 1, kMaxParts);
  const auto start = [&](int64_t part) { return size * part / parts; };
  std::array<int64_t, kMaxParts + 1> before{};
  workers.For(parts, [&](int64_t part, std::byte*) {
    before[part + 1] = std::count(mask + start(part), mask + start(part + 1), true);
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  workers.For(parts, [&](int64_t part, std::byte*) {
    const int64_t end = std::min(before[part + 1], count);
    // Each position is written, and kept by moving on, so there is no branch to mispredict.
    for (int64_t found = before[part], at = start(part); found < end; ++at) {
      positions[found] = at;
      found += static_cast<int64_t>(mask[at]);
    }
  });
  std::fill(positions + std::min(before[parts], count), positions + count, 0);
}

}  // namespace flatgrad::kernels
