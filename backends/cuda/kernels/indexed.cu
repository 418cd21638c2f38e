// Reading and writing at listed positions (ops/primitives/indexed.h), and work along lines
// (lines.h).

// An index that is out of range raises the flag, and counts as 0.
DEVICE Index Resolve(Int64 index, Index size, int* flag) {
  if (index >= -Int64{size} && index < size) return index < 0 ? index + size : index;
  *flag = 1;
  return 0;
}

// A table is [batch, outer, size, inner], and its indices [batch, 1, count, spread], where `spread`
// is `inner` or 1.
struct Indexing {
  Divisor outer, size, count, inner, spread;

  template <int kWidth, typename T>
  DEVICE Pack<T, kWidth> Take(Index at, const T* table, const Int64* indices, int* flag) const {
    const Index within = inner.Peel(at);
    const Index which = count.Peel(at);
    const Index listed =
        (outer.Into(at) * count.value + which) * spread.value + (spread.value > 1 ? within : 0);
    return Load<kWidth>(
        table +
        ((at * size.value + Resolve(indices[listed], size.value, flag)) * inner.value + within));
  }

  // Updates that meet in one place must be combined in their order, with no atomics. So each gets a
  // key, of its place and then its position in the list, and the keys are sorted.
  DEVICE UInt64 FirstKey(Index batch, Index index, Index within) const {
    return ((UInt64(batch) * size.value + index) * spread.value + within) * count.value;
  }
  DEVICE UInt64 KeyOf(Index listed, const Int64* indices, int* flag) const {
    const Index index = Resolve(indices[listed], size.value, flag);
    const Index within = spread.Peel(listed);
    const Index which = count.Peel(listed);
    return FirstKey(listed, index, within) + which;
  }

  // Sorts each block's keys by counting the smaller ones.
  DEVICE void SortRuns(Index block, Index total, const Int64* indices, UInt64* keys,
                       int* flag) const {
    const Index first = block * kThreads;
    const int length = Least<Index>(total - first, kThreads);
    UInt64* const run = Shared<UInt64>();
    if (threadIdx.x < length) run[threadIdx.x] = KeyOf(first + threadIdx.x, indices, flag);
    __syncthreads();
    if (threadIdx.x >= length) return;
    const UInt64 own = run[threadIdx.x];
    int rank = 0;
    _Pragma("unroll 8") for (int other = 0; other < length; ++other) rank += run[other] < own;
    keys[first + rank] = own;
  }

  DEVICE static Index CountBelow(const UInt64* keys, Index length, UInt64 key) {
    Index low = 0;
    while (length > 0) {
      const Index half = length / 2;
      const bool below = keys[low + half] < key;
      low += below ? half + 1 : 0;
      length = below ? length - half - 1 : half;
    }
    return low;
  }

  // Merges each four sorted runs of 2^shift keys into one.
  DEVICE static void Merge(Index at, Index total, int shift, const UInt64* from, UInt64* to) {
    const Int64 run = Int64{1} << shift;
    const Index first = at & ~(4 * run - 1);
    Index place = first;
    UNROLL for (int which = 0; which < 4; ++which) {
      const Int64 start = first + which * run;
      if (start < total) place += CountBelow(from + start, Least(total - start, run), from[at]);
    }
    to[place] = from[at];
  }

  // With no table, it starts from zeros.
  template <int kWidth, typename T, typename Combine>
  DEVICE Pack<T, kWidth> Put(Index at, const T* table, const T* updates, const UInt64* keys,
                             const Combine& combine) const {
    Pack<T, kWidth> held = {};
    if (table != nullptr) held = Load<kWidth>(table + at);
    const Index within = inner.Peel(at);
    const Index index = size.Peel(at);
    const Index batch = outer.Into(at);
    const Index length = count.value * spread.value;
    const UInt64* const own = keys + batch * length;
    const UInt64 first = FirstKey(batch, index, spread.value > 1 ? within : 0);
    Index next = CountBelow(own, length, first);
    if (next == length || own[next] - first >= count.value) return held;
    const Index end = CountBelow(own, length, first + count.value);
    _Pragma("unroll 4") for (; next < end; ++next) {
      const Index which = own[next] - first;
      const Pack<T, kWidth> update =
          Load<kWidth>(updates + ((at * count.value + which) * inner.value + within));
      UNROLL for (int j = 0; j < kWidth; ++j) held.at[j] = combine(held.at[j], update.at[j]);
    }
    return held;
  }
};

// One line of an array [lines / inner, size, inner], which kLanes threads share. A line past the
// last is empty.
template <int kLanes>
struct Line {
  DEVICE Line(Index block, Index lines, Index all, const Divisor& inner)
      : index(block * (kThreads / kLanes) + threadIdx.x / kLanes),
        size(index < lines ? all : 0),
        stride(inner.value) {
    Index outer = index;
    const Index within = inner.Peel(outer);
    first = outer * size * stride + within;
  }

  // Only sums may have several lanes. Each then takes a stretch, and starts from the total of those
  // before it.
  template <typename Wide, typename T, typename Step>
  DEVICE void Scan(const T* x, T* y, bool reverse, const Step& step) const {
    const int lane = threadIdx.x % kLanes;
    const Index stretch = (size + kLanes - 1) / kLanes;
    const Index begin = Least(lane * stretch, size), end = Least(begin + stretch, size);
    const auto place = [&](Index i) { return first + (reverse ? size - 1 - i : i) * stride; };
    Wide total = 0;
    if constexpr (kLanes > 1) {
      Wide own = -Wide(0);
      for (Index i = begin; i < end; ++i) own += x[place(i)];
      Wide* const totals = Shared<Wide>() + (threadIdx.x - lane);
      totals[lane] = own;
      __syncthreads();
      total = totals[0];
      for (int other = 1; other < lane; ++other) total += totals[other];
    }
    for (Index i = begin; i < end; ++i) {
      const Index at = place(i);
      total = i == 0 ? Wide(x[at]) : step(total, Wide(x[at]), at);
      y[at] = static_cast<T>(total);
    }
  }

  // `better` is kMaximum or kMinimum, in which a NaN wins.
  template <typename T, typename Stored, typename Better, typename Finish>
  DEVICE void FindExtreme(const Stored* x, bool last, const Better& better,
                          const Finish& finish) const {
    const int lane = threadIdx.x % kLanes;
    T best = size > 0 ? Cast<T>(x[first]) : T();
    for (Index i = lane; i < size; i += kLanes) best = better(best, Cast<T>(x[first + i * stride]));
    best = Fold<1, kLanes>(best, better);
    const auto sooner = [&](Index a, Index b) { return last ? Most(a, b) : Least(a, b); };
    Index found = last ? 0 : size;
    for (Index i = lane; i < size; i += kLanes) {
      const T value = Cast<T>(x[first + i * stride]);
      if (value == best || value != value) found = sooner(found, i);
    }
    found = Fold<1, kLanes>(found, sooner);
    if (size > 0 && lane == 0) finish(index, Pack<Int64, 1>{found});
  }

  Index index, size, stride, first;
};
