#include "backends/cpu/kernels/lines.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <type_traits>

#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

// This many elements take some microseconds in each of these loops, against about one for a split.
constexpr int64_t kPartElements = int64_t{1} << 14;
constexpr int64_t kScanColumns = 256;  // Their running values stay in the first-level cache.

// Scans `columns` adjacent lines. `step` leads from one element of a line to the next.
template <ScanOp kOp, typename T>
void ScanColumns(const T* x, const T* factors, T* y, int64_t size, int64_t step, int64_t columns) {
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const auto next = [&](Wide before, int64_t at) -> Wide {
    if constexpr (kOp == ScanOp::kSum) return before + x[at];
    if constexpr (kOp == ScanOp::kProduct) return before * x[at];
    return before * factors[at] + x[at];
  };
  if (columns == 1) {
    Wide running = y[0] = x[0];
    for (int64_t i = 1; i < size; ++i) {
      running = next(running, i * step);
      y[i * step] = static_cast<T>(running);
    }
    return;
  }
  Wide running[kScanColumns];
  for (int64_t column = 0; column < columns; ++column) running[column] = y[column] = x[column];
  for (int64_t i = 1; i < size; ++i) {
    for (int64_t column = 0; column < columns; ++column) {
      running[column] = next(running[column], i * step + column);
      y[i * step + column] = static_cast<T>(running[column]);
    }
  }
}

template <typename T>
void ScanAs(const Lines& lines, ScanOp op, bool reverse, const std::byte* x,
            const std::byte* factors, std::byte* y, const Workers& workers) {
  const auto scan = op == ScanOp::kSum       ? &ScanColumns<ScanOp::kSum, T>
                    : op == ScanOp::kProduct ? &ScanColumns<ScanOp::kProduct, T>
                                             : &ScanColumns<ScanOp::kAffine, T>;
  const int64_t blocks = DivideRoundingUp(lines.inner, kScanColumns);
  const int64_t grain =
      DivideRoundingUp(kPartElements, lines.size * std::min(lines.inner, kScanColumns));
  workers.ForRanges(lines.outer * blocks, grain, [&](int64_t begin, int64_t end, std::byte*) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t column = part % blocks * kScanColumns;
      const int64_t row = part / blocks * lines.size + (reverse ? lines.size - 1 : 0);
      const int64_t first = row * lines.inner + column;
      scan(reinterpret_cast<const T*>(x) + first,
           reinterpret_cast<const T*>(op == ScanOp::kAffine ? factors : x) + first,
           reinterpret_cast<T*>(y) + first, lines.size, reverse ? -lines.inner : lines.inner,
           std::min(kScanColumns, lines.inner - column));
    }
  });
}

struct Candidate {
  uint64_t key;
  int64_t position;

  bool operator<(const Candidate& other) const {
    return key != other.key ? key < other.key : position < other.position;
  }
};

// A number that sorts as `value` does.
template <typename T>
uint64_t KeyOf(T value) {
  constexpr uint64_t kSignBit = uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    if (value != value) return std::numeric_limits<uint64_t>::max();
    const auto bits = std::bit_cast<int64_t>(static_cast<double>(value) + 0.0);  // -0 becomes 0.
    return static_cast<uint64_t>(bits) ^ (static_cast<uint64_t>(bits >> 63) | kSignBit);
  } else {
    return static_cast<uint64_t>(value) ^ (std::is_signed_v<T> ? kSignBit : 0);
  }
}

int64_t CandidateRoom(const Lines& lines, int64_t count) {
  return std::min(lines.size, 2 * count + 16);
}

// Moves the best `count` candidates to the front, and returns the worst key among them.
uint64_t KeepBest(Candidate* candidates, int64_t held, int64_t count) {
  std::nth_element(candidates, candidates + count - 1, candidates + held);
  return candidates[count - 1].key;
}

// Gathers candidates that include the best `count`, and returns their number. Whenever the room is
// full it is thinned out, which raises the bar, so most elements cost one comparison.
template <typename T>
int64_t Shortlist(const Lines& lines, const std::byte* line, int64_t count, uint64_t flip,
                  Candidate* candidates) {
  const T* const x = reinterpret_cast<const T*>(line);
  const auto [dtype, outer, size, inner] = lines;
  const int64_t room = CandidateRoom(lines, count);
  for (int64_t at = 0; at < room; ++at) candidates[at] = {KeyOf(x[at * inner]) ^ flip, at};
  for (int64_t at = room, held = room;;) {
    if (at == size) return held;
    const uint64_t bar = KeepBest(candidates, held, count);
    for (held = count; at < size && held < room; ++at) {
      const uint64_t key = KeyOf(x[at * inner]) ^ flip;
      if (key < bar) candidates[held++] = {key, at};
    }
  }
}

// Rows `first` to `end` of the product of `matrix` with one [size, inner] slab.
template <typename T>
void ResampleRows(const SparseMatrix& matrix, int64_t first, int64_t end, int64_t inner,
                  const T* __restrict x, T* __restrict y) {
  const int64_t* const starts = matrix.starts.data();
  const int64_t* const columns = matrix.columns.data();
  const double* const weights = matrix.weights.data();
  for (int64_t row = first; row < end; ++row, y += inner) {
    if (inner == 1) {
      T sum = 0;
      for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
        sum += static_cast<T>(weights[entry]) * x[columns[entry]];
      }
      *y = sum;
      continue;
    }
    std::fill_n(y, inner, T{0});
    for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
      const T weight = static_cast<T>(weights[entry]);
      const T* const source = x + columns[entry] * inner;
      for (int64_t i = 0; i < inner; ++i) y[i] += weight * source[i];
    }
  }
}

template <typename T>
void ResampleAs(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
                const Workers& workers) {
  const int64_t rows = matrix.rows();
  const int64_t row_cost = (std::ssize(matrix.columns) / rows + 1) * lines.inner;
  workers.ForRanges(lines.outer * rows, DivideRoundingUp(kPartElements, row_cost),
                    [&](int64_t row, int64_t end, std::byte*) {
                      for (int64_t slab = row / rows; row < end; ++slab) {
                        const int64_t first = row - slab * rows;
                        const int64_t count = std::min(rows - first, end - row);
                        ResampleRows(
                            matrix, first, first + count, lines.inner,
                            reinterpret_cast<const T*>(x) + slab * lines.size * lines.inner,
                            reinterpret_cast<T*>(y) + row * lines.inner);
                        row += count;
                      }
                    });
}

}  // namespace

void Scan(const Lines& lines, ScanOp op, bool reverse, const std::byte* x, const std::byte* factors,
          std::byte* y, const Workers& workers) {
  const auto scan = lines.dtype == kFloat32   ? &ScanAs<float>
                    : lines.dtype == kFloat64 ? &ScanAs<double>
                                              : &ScanAs<uint64_t>;
  scan(lines, op, reverse, x, factors, y, workers);
}

int64_t RankScratchBytes(const Lines& lines, int64_t count) {
  return RoundUp(CandidateRoom(lines, count) * int64_t{sizeof(Candidate)}, kAlignmentBytes);
}

void Rank(const Lines& lines, int64_t count, bool largest, const std::byte* x, int64_t* positions,
          const Workers& workers) {
  const auto shortlist = lines.dtype == kFloat32   ? &Shortlist<float>
                         : lines.dtype == kFloat64 ? &Shortlist<double>
                         : lines.dtype == kInt64   ? &Shortlist<int64_t>
                                                   : &Shortlist<uint64_t>;
  const auto rank_lines = [&](int64_t begin, int64_t end, std::byte* scratch) {
    auto* const candidates = reinterpret_cast<Candidate*>(scratch);
    for (int64_t line = begin; line < end; ++line) {
      const int64_t slab = line / lines.inner;
      const int64_t column = line % lines.inner;
      const std::byte* first = x + (slab * lines.size * lines.inner + column) * SizeOf(lines.dtype);
      const int64_t held = shortlist(lines, first, count, largest ? ~uint64_t{0} : 0, candidates);
      if (held > count) KeepBest(candidates, held, count);
      std::sort(candidates, candidates + count);
      for (int64_t place = 0; place < count; ++place) {
        positions[(slab * count + place) * lines.inner + column] = candidates[place].position;
      }
    }
  };
  workers.ForRanges(lines.outer * lines.inner, DivideRoundingUp(kPartElements / 4, lines.size),
                    rank_lines);
}

void Resample(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
              const Workers& workers) {
  (lines.dtype == kFloat32 ? ResampleAs<float> : ResampleAs<double>)(lines, matrix, x, y, workers);
}

}  // namespace flatgrad::kernels
