#include "backends/cpu/kernels/order.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/order_keys.h"
#include "base/memory.h"
#include "ops/primitives/order.h"

namespace flatgrad::kernels {
namespace {

// This many elements take some microseconds in each of these loops, against about one for a split.
constexpr int64_t kPartElements = int64_t{1} << 14;
constexpr int64_t kBatchKeys = 512;  // Held on the stack at a time.

// With no branch, which would go either way by chance.
int64_t Choose(bool first, int64_t a, int64_t b) { return b ^ ((a ^ b) & -int64_t{first}); }

// Finds the least key of each line.
class ExtremeFinder {
 public:
  ExtremeFinder(const Lines& lines, bool largest, bool last)
      : lines_(lines),
        order_{lines.dtype, largest, /*nan_first=*/true},
        loops_(FindKeyLoops(lines.dtype)),
        bytes_(SizeOf(lines.dtype)),
        last_(last) {}

  void InRows(const std::byte* x, int64_t rows, int64_t* positions) const {
    constexpr int64_t kShortRow = 20;  // Elements. Up to here, scalar comparisons are faster.
    const int64_t size = lines_.size;
    if (size > kShortRow) {
      for (int64_t row = 0; row < rows; ++row) positions[row] = InRow(x + row * size * bytes_);
      return;
    }
    int64_t keys[kBatchKeys];
    for (int64_t first = 0; first < rows; first += kBatchKeys / size) {
      const int64_t count = std::min(kBatchKeys / size, rows - first);
      loops_.convert(order_, x + first * size * bytes_, count * size, keys);
      const int64_t start = last_ ? size - 1 : 0;
      const int64_t step = last_ ? -1 : 1;
      for (int64_t row = 0; row < count; ++row) {
        const int64_t* const own = keys + row * size;
        int64_t best = start;
        int64_t least = own[start];
        for (int64_t i = 1, at = start + step; i < size; ++i, at += step) {
          best = Choose(own[at] < least, at, best);
          least = std::min(least, own[at]);
        }
        positions[first + row] = best;
      }
    }
  }

  // At most kBatchKeys of them.
  void InColumns(const std::byte* x, int64_t columns, int64_t* positions) const {
    constexpr int64_t kRows = 24;  // Read side by side. Prefetchers follow about 32 streams.
    int64_t least[kBatchKeys];
    int64_t keys[kBatchKeys];
    int64_t places[kBatchKeys];
    for (int64_t row = 0; row < lines_.size; row += kRows) {
      loops_.least_of_columns(order_, x + row * lines_.inner * bytes_, lines_.inner,
                              std::min(kRows, lines_.size - row), columns, last_,
                              row == 0 ? least : keys, row == 0 ? positions : places);
      for (int64_t i = 0; i < columns && row > 0; ++i) {
        positions[i] = Choose(Beats(keys[i], least[i]), row + places[i], positions[i]);
        least[i] = std::min(least[i], keys[i]);
      }
    }
  }

 private:
  bool Beats(int64_t later, int64_t earlier) const {
    return last_ ? later <= earlier : later < earlier;
  }

  // Only the stretch that holds the least key is read again.
  int64_t InRow(const std::byte* x) const {
    constexpr int64_t kStretch = 2048;  // Elements.
    int64_t least = 0;
    int64_t start = 0;
    for (int64_t at = 0; at < lines_.size; at += kStretch) {
      const int64_t key =
          loops_.least(order_, x + at * bytes_, std::min(kStretch, lines_.size - at));
      if (at == 0 || Beats(key, least)) std::tie(least, start) = std::pair(key, at);
    }
    const int64_t end = std::min(start + kStretch, lines_.size);
    const auto next = [&](int64_t at) {
      return at + loops_.find(order_, x + at * bytes_, end - at, least);
    };
    int64_t found = next(start);
    for (int64_t later = found; last_ && later < end; later = next(later + 1)) found = later;
    return found;
  }

  const Lines lines_;
  const KeyOrder order_;
  const KeyLoops& loops_;
  const int64_t bytes_;
  const bool last_;
};

struct Candidate {
  int64_t key;
  int64_t position;

  bool operator<(const Candidate& other) const {
    return static_cast<bool>((key < other.key) |
                             ((key == other.key) & (position < other.position)));
  }
};

// A pass for each byte in which the keys differ, from the lowest on. Returns whichever of the two
// arrays then holds them.
Candidate* SortByBytes(Candidate* from, Candidate* to, int64_t count) {
  const auto [low, high] = std::ranges::minmax(absl::MakeSpan(from, count), {}, &Candidate::key);
  const auto above_least = [least = static_cast<uint64_t>(low.key)](const Candidate& each) {
    return static_cast<uint64_t>(each.key) - least;
  };
  for (int shift = 0; shift < 64 && above_least(high) >> shift != 0; shift += 8) {
    const auto digit = [&](const Candidate& each) { return above_least(each) >> shift & 0xFF; };
    std::array<int64_t, 256> places{};
    for (int64_t i = 0; i < count; ++i) ++places[digit(from[i])];
    if (places[0] == count) continue;
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (int64_t i = 0; i < count; ++i) to[places[digit(from[i])]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

// Each element that enters a heap costs about as much as sorting 16.
bool SortsAll(int64_t size, int64_t count) { return count > 16 && count > size / 32; }

int64_t CandidatesFor(const Lines& lines, int64_t count) {
  return SortsAll(lines.size, count) ? 2 * lines.size : count;
}

class Ranker {
 public:
  Ranker(const Lines& lines, int64_t count, bool largest)
      : size_(lines.size),
        count_(count),
        order_{lines.dtype, largest, /*nan_first=*/largest},
        loops_(FindKeyLoops(lines.dtype)),
        bytes_(SizeOf(lines.dtype)) {}

  // The best of a dense line, in order, somewhere in `room`.
  const Candidate* Best(const std::byte* x, Candidate* room) const {
    constexpr int64_t kFewestByBytes = 64;  // Elements. Fewer do not pay for 256 counters a pass.
    if (size_ <= kShortLine && count_ <= kFewBest && bytes_ <= 4) return Sift(x, room);
    if (!SortsAll(size_, count_)) return Shortlist(x, room);
    Enter(x, size_, room);
    if (size_ >= kFewestByBytes) return SortByBytes(room, room + size_, size_);
    std::sort(room, room + size_);
    return room;
  }

 private:
  // Up to so many elements, sifting them all is faster than a heap's mispredicted branches.
  static constexpr int64_t kShortLine = 128;
  static constexpr int64_t kFewBest = 16;

  // A narrow key and its position are one number, and each pass carries the least of those to the
  // front.
  const Candidate* Sift(const std::byte* x, Candidate* best) const {
    int64_t keys[kShortLine];
    loops_.convert(order_, x, size_, keys);
    for (int64_t i = 0; i < size_; ++i) keys[i] = keys[i] * kShortLine + i;
    for (int64_t place = 0; place < count_; ++place) {
      int64_t least = keys[place];
      for (int64_t i = place + 1; i < size_; ++i) {
        const int64_t key = keys[i];
        const int64_t lesser = std::min(least, key);
        keys[i] = key ^ least ^ lesser;
        least = lesser;
      }
      best[place].position = least & (kShortLine - 1);
    }
    return best;
  }

  void Enter(const std::byte* x, int64_t count, Candidate* candidates) const {
    int64_t keys[kBatchKeys];
    for (int64_t first = 0; first < count; first += kBatchKeys) {
      const int64_t some = std::min(kBatchKeys, count - first);
      loops_.convert(order_, x + first * bytes_, some, keys);
      for (int64_t i = 0; i < some; ++i) candidates[first + i] = {keys[i], first + i};
    }
  }

  // The heap's top is the worst so far, and the vector loop skips all that do not beat it.
  const Candidate* Shortlist(const std::byte* x, Candidate* heap) const {
    Enter(x, count_, heap);
    std::make_heap(heap, heap + count_);
    for (int64_t at = count_; heap->key > std::numeric_limits<int64_t>::min(); ++at) {
      at += loops_.find(order_, x + at * bytes_, size_ - at, heap->key - 1);
      if (at == size_) break;
      std::pop_heap(heap, heap + count_);
      heap[count_ - 1].position = at;
      loops_.convert(order_, x + at * bytes_, 1, &heap[count_ - 1].key);
      std::push_heap(heap, heap + count_);
    }
    std::sort_heap(heap, heap + count_);
    return heap;
  }

  const int64_t size_;
  const int64_t count_;
  const KeyOrder order_;
  const KeyLoops& loops_;
  const int64_t bytes_;
};

// Adjacent lines that are made dense together: a cache line's worth, if they are short enough to
// stay in the L2 cache.
int64_t LinesAtOnce(const Lines& lines) {
  constexpr int64_t kCachedBytes = int64_t{1} << 18;
  const int64_t bytes = SizeOf(lines.dtype);
  return std::clamp<int64_t>(kCachedBytes / (lines.size * bytes), 1,
                             std::min(lines.inner, kAlignmentBytes / bytes));
}

// Several searches take each step together, so that their loads overlap.
template <typename T>
void BisectRow(const T* sorted, int64_t size, const T* x, int64_t count, int64_t* places) {
  constexpr int64_t kAtOnce = 32;
  std::fill_n(places, count, 0);
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const int64_t end = std::min(first + kAtOnce, count);
    for (int64_t open = size + 1; open > 1; open -= open / 2) {  // So many answers are left.
      const int64_t half = open / 2;
      for (int64_t i = first; i < end; ++i) {
        places[i] += half & -int64_t{!primitives::IsBelow(x[i], sorted[places[i] + half - 1])};
      }
    }
  }
}

}  // namespace

void FindExtreme(const Lines& lines, bool largest, bool last, const std::byte* x,
                 int64_t* positions, const Workers& workers) {
  const ExtremeFinder finder(lines, largest, last);
  const int64_t bytes = SizeOf(lines.dtype);
  const int64_t blocks = DivideRoundingUp(lines.inner, kBatchKeys);
  const auto find = [&](int64_t begin, int64_t end, std::byte*) {
    if (lines.inner == 1) {
      return finder.InRows(x + begin * lines.size * bytes, end - begin, positions + begin);
    }
    for (int64_t part = begin; part < end; ++part) {
      const int64_t slab = part / blocks;
      const int64_t column = part % blocks * kBatchKeys;
      finder.InColumns(x + (slab * lines.size * lines.inner + column) * bytes,
                       std::min(kBatchKeys, lines.inner - column),
                       positions + slab * lines.inner + column);
    }
  };
  workers.ForRanges(
      lines.outer * blocks,
      DivideRoundingUp(2 * kPartElements, lines.size * std::min(lines.inner, kBatchKeys)), find);
}

int64_t RankScratchBytes(const Lines& lines, int64_t count) {
  const int64_t dense = lines.inner == 1 ? 0 : LinesAtOnce(lines) * lines.size;
  return RoundUp(
      CandidatesFor(lines, count) * int64_t{sizeof(Candidate)} + dense * SizeOf(lines.dtype),
      kAlignmentBytes);
}

void Rank(const Lines& lines, int64_t count, bool largest, const std::byte* x, int64_t* positions,
          const Workers& workers) {
  const Ranker ranker(lines, count, largest);
  const int bytes = SizeOf(lines.dtype);
  const CopyLoop copy = FindCopyLoop(bytes);
  const int64_t at_once = LinesAtOnce(lines);
  const int64_t blocks = DivideRoundingUp(lines.inner, at_once);
  const auto rank_lines = [&](int64_t begin, int64_t end, std::byte* scratch) {
    auto* const room = reinterpret_cast<Candidate*>(scratch);
    auto* const dense = reinterpret_cast<std::byte*>(room + CandidatesFor(lines, count));
    for (int64_t part = begin; part < end; ++part) {
      const int64_t slab = part / blocks;
      const int64_t first = part % blocks * at_once;
      const int64_t columns = std::min(at_once, lines.inner - first);
      const std::byte* line = x + (slab * lines.size * lines.inner + first) * bytes;
      if (lines.inner > 1) {
        copy(dense, {lines.size, 1}, line, {1, lines.inner}, columns, lines.size);
        line = dense;
      }
      for (int64_t column = first; column < first + columns; ++column, line += lines.size * bytes) {
        const Candidate* const best = ranker.Best(line, room);
        for (int64_t place = 0; place < count; ++place) {
          positions[(slab * count + place) * lines.inner + column] = best[place].position;
        }
      }
    }
  };
  workers.ForRanges(lines.outer * blocks, DivideRoundingUp(kPartElements / 4, lines.size * at_once),
                    rank_lines);
}

void Bisect(const Lines& rows, const std::byte* sorted, const std::byte* x, int64_t count,
            int64_t* places, const Workers& workers) {
  primitives::VisitWide(rows.dtype, [&]<typename T>(T) {
    workers.ForRanges(rows.outer * count, kPartElements / 16,
                      [&](int64_t at, int64_t end, std::byte*) {
                        for (int64_t row = at / count; at < end; at = ++row * count) {
                          BisectRow(reinterpret_cast<const T*>(sorted) + row * rows.size, rows.size,
                                    reinterpret_cast<const T*>(x) + at,
                                    std::min(end, (row + 1) * count) - at, places + at);
                        }
                      });
  });
}

}  // namespace flatgrad::kernels
