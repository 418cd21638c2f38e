// A block computes one tile of a product, whose operands are functions of a line and a step along
// the depth. So it serves matrices, convolutions and the steps of a recurrence alike.
//
// Each thread sums 4 x 4 elements. A small tile leaves threads over, and these share out its depth,
// so that a small product still fills the GPU and waits for memory only a few times.

struct Tiling {
  Divisor column_tiles;
  Divisor row_tiles;
  Divisor matrices;
  Index rows;
  Index columns;
  Index depth;
  Index part_depth;  // Blocks share out a depth that is far larger than the result.
};

struct Tile {
  DEVICE Tile(const Tiling& tiling, Index block) {
    across = tiling.column_tiles.Peel(block);
    down = tiling.row_tiles.Peel(block);
    matrix = tiling.matrices.Peel(block);
    part = block;
  }

  Index across, down, matrix, part;
};

// An operand. Neighbouring threads read neighbouring steps if kAlongDepth, and else lines.
template <bool kDeep, int kCount, typename Function>
struct Operand {
  static constexpr bool kAlongDepth = kDeep;
  static constexpr int kWidth = kCount;
  Function read;  // (line, step) -> a Pack of kWidth along that direction.
};

template <bool kAlongDepth, int kWidth, typename Function>
DEVICE Operand<kAlongDepth, kWidth, Function> OperandOf(Function read) {
  return {read};
}

template <bool kAlongDepth, int kWidth, typename Stored>
DEVICE auto Matrix(const Stored* first, Index line_stride, Index step_stride) {
  return OperandOf<kAlongDepth, kWidth>([=](Index line, Index step) {
    if constexpr (kWidth == 1) return Load<1>(first + (line * line_stride + step * step_stride));
    if constexpr (kWidth > 1) {
      return Load<kWidth>(first +
                          (kAlongDepth ? line * line_stride + step : line + step * step_stride));
    }
  });
}

// kDepth steps of kLines lines, on their way through registers to shared memory.
template <typename T, int kLines, int kDepth, typename Source>
struct Slab {
  static constexpr int kWidth = Source::kWidth;
  static constexpr int kPitch = kLines + 4;  // With it, no two lanes of a warp write to one bank.
  static constexpr int kPacks = kLines * kDepth / kWidth;
  static constexpr int kLoads = (kPacks + kThreads - 1) / kThreads;

  // Along the depth, lanes read runs of 8 steps, which for floats is one sector of memory.
  DEVICE static bool Locate(int load, int& line, int& step) {
    const unsigned pack = threadIdx.x + load * kThreads;
    constexpr unsigned kRun = Source::kAlongDepth ? 8 / kWidth : kLines / kWidth;
    line = Source::kAlongDepth ? pack / kRun % kLines : pack % kRun * kWidth;
    step = Source::kAlongDepth ? pack % kRun * kWidth + pack / (kRun * kLines) * 8 : pack / kRun;
    return kPacks % kThreads == 0 || pack < kPacks;
  }

  DEVICE void Fetch(const Source& source, Index first_line, Index lines, Index first, Index end) {
    UNROLL for (int load = 0; load < kLoads; ++load) {
      int line, step;
      held[load] = {};
      if (Locate(load, line, step) && first_line + line < lines && first + step < end) {
        const auto pack = source.read(first_line + line, first + step);
        UNROLL for (int j = 0; j < kWidth; ++j) held[load].at[j] = Cast<T>(pack.at[j]);
      }
    }
  }

  DEVICE void Put(T* shared) const {
    UNROLL for (int load = 0; load < kLoads; ++load) {
      int line, step;
      if (!Locate(load, line, step)) continue;
      if constexpr (Source::kAlongDepth) Scatter(shared + step * kPitch + line, kPitch, held[load]);
      if constexpr (!Source::kAlongDepth) Store(shared + step * kPitch + line, held[load]);
    }
  }

  Pack<T, kWidth> held[kLoads];
};

template <typename T>
DEVICE T MultiplyAdd(T a, T b, T sum) {
  if constexpr (kIsFloat<T>) return fma(a, b, sum);
  if constexpr (!kIsFloat<T>) return a * b + sum;
}

// Calls finish(row, column, sums) for each kWidth neighbours in a row of the tile. T is a float, or
// has no sign so that it wraps.
template <typename T, int kRows, int kColumns, int kDepth, int kWidth, typename Left,
          typename Right, typename Finish>
DEVICE void MultiplyTile(const Tiling& tiling, const Tile& tile, const Left& left,
                         const Right& right, const Finish& finish) {
  constexpr int kTeam = kRows * kColumns / 16;
  constexpr int kTeams = kThreads / kTeam;
  const int team = threadIdx.x / kTeam;
  const int row = threadIdx.x % kTeam / (kColumns / 4) * 4;
  const int column = threadIdx.x % (kColumns / 4) * 4;
  const Index first_row = tile.down * kRows;
  const Index first_column = tile.across * kColumns;
  const Index begin = tile.part * tiling.part_depth;
  const Index end = begin + Least(tiling.depth - begin, tiling.part_depth);

  Slab<T, kRows, kDepth, Left> a;
  Slab<T, kColumns, kDepth, Right> b;
  T* const shared_a = Shared<T>();
  T* const shared_b = shared_a + kDepth * a.kPitch;
  Pack<T, 4> sums[4] = {};
  // A slab is fetched while the one before it is multiplied.
  for (Index first = begin;; first += kDepth) {
    if (first < end) {
      a.Fetch(left, first_row, tiling.rows, first, end);
      b.Fetch(right, first_column, tiling.columns, first, end);
    }
    if (first > begin) {
      UNROLL for (int step = 0; step < kDepth; step += kTeams) {
        const Pack<T, 4> x = Load<4>(shared_a + (step + team) * a.kPitch + row);
        const Pack<T, 4> y = Load<4>(shared_b + (step + team) * b.kPitch + column);
        UNROLL for (int i = 0; i < 4; ++i) {
          UNROLL for (int j = 0; j < 4; ++j) sums[i].at[j] =
              MultiplyAdd(x.at[i], y.at[j], sums[i].at[j]);
        }
      }
      __syncthreads();
    }
    if (first >= end) break;
    a.Put(shared_a);
    b.Put(shared_b);
    __syncthreads();
  }

  T* const all = Shared<T>();
  UNROLL for (int i = 0; i < 4; ++i)
      Store(all + (team * kRows + row + i) * kColumns + column, sums[i]);
  __syncthreads();
  _Pragma("unroll 1") for (int at = threadIdx.x * kWidth; at < kRows * kColumns;
                           at += kThreads * kWidth) {
    const Index i = first_row + at / kColumns;
    const Index j = first_column + at % kColumns;
    if (i >= tiling.rows || j >= tiling.columns) continue;
    Pack<T, kWidth> total = Load<kWidth>(all + at);
    _Pragma("unroll 8") for (int other = 1; other < kTeams; ++other) {
      const Pack<T, kWidth> part = Load<kWidth>(all + other * kRows * kColumns + at);
      UNROLL for (int k = 0; k < kWidth; ++k) total.at[k] += part.at[k];
    }
    finish(i, j, total);
  }
}

template <typename To, typename From, int kWidth>
DEVICE Pack<To, kWidth> CastEach(const Pack<From, kWidth>& pack) {
  Pack<To, kWidth> result;
  UNROLL for (int j = 0; j < kWidth; ++j) result.at[j] = Cast<To>(pack.at[j]);
  return result;
}
