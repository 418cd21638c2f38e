#include "backends/cpu/kernels/gemm.h"

#include <algorithm>
#include <utility>

namespace flatgrad::kernels {
namespace {

constexpr int64_t kSumElements = 4096;  // Of the result, in one part of summing partial products.
// Threads side by side fight over the cache lines where their columns meet, in every row. From this
// many rows each, it costs less to give each its own rows and pack b for each.
constexpr int64_t kOwnRows = 96;

// The rows of the result in each part of summing partial products.
int64_t SumRows(const GemmPlan& plan) { return DivideRoundingUp(kSumElements, plan.shape.n); }

void Finish(const GemmPlan& plan, const Epilogue& epilogue, int64_t part, const Block& block,
            std::byte* scratch) {
  if (!plan.swapped) return epilogue.Run(part, block, scratch);
  // Several rows come at once only when they are whole.
  epilogue.Run(part, {block.row * plan.shape.n + block.column, block.rows * block.columns, 0, 1},
               scratch);
}

// One thread's share of a product: some bands (parts of the rows) of one strip of columns. A block
// of b is packed once for all the bands.
template <typename T>
struct Task {
  const GemmPlan& plan;
  const GemmBlocks<T>& blocks;
  const Epilogue* epilogue;
  std::byte* scratch;
  int64_t first_part;  // That of band 0.
  Interval bands;
  Interval columns;
  Interval depths;

  void Run(const T* a, const T* b, T* c, Interval batches) const {
    const GemmShape& shape = plan.shape;
    // Small matrices go to the epilogue several at a time.
    const bool gathers = epilogue != nullptr && batches.size() > 1 && plan.rows.parts == 1 &&
                         columns.size() == shape.n && shape.n <= plan.block_columns &&
                         shape.m < plan.block_rows;
    int64_t finished = batches.begin;
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      RunMatrix(a, b, c, batch, epilogue != nullptr && !gathers);
      if (!gathers) continue;
      const int64_t rows = (batch + 1 - finished) * shape.m;
      if (rows < plan.block_rows && batch + 1 < batches.end) continue;
      Finish(plan, *epilogue, first_part, {finished * shape.m, rows, 0, shape.n}, scratch);
      finished = batch + 1;
    }
  }

  void RunMatrix(const T* a, const T* b, T* c, int64_t batch, bool finishes) const {
    const GemmShape& shape = plan.shape;
    int64_t rest = batch;
    for (size_t i = shape.batch.size(); i-- > 0;) {
      const GemmBatchAxis& axis = shape.batch[i];
      const int64_t index = i == 0 ? rest : rest % axis.count;
      if (i > 0) rest /= axis.count;
      a += index * axis.a_step;
      b += index * axis.b_step;
    }
    for (int64_t column = columns.begin; column < columns.end; column += plan.block_columns) {
      const Interval width = {column, std::min(columns.end, column + plan.block_columns)};
      int64_t k = depths.begin;
      do {  // Once for an empty depth too, which writes zeros.
        const Interval depth = {k, std::min(depths.end, k + plan.block_depth)};
        RunBlock(a, b, c, batch, width, depth, finishes && depth.end == depths.end);
        k = depth.end;
      } while (k < depths.end);
    }
  }

  void RunBlock(const T* a, const T* b, T* c, int64_t batch, Interval width, Interval depth,
                bool finishes) const {
    const GemmShape& shape = plan.shape;
    const Matrix<T> left = Matrix<T>{a, shape.a}.From(0, depth.begin);
    Panels<T> right = PrepareRight(b, width, depth);
    const int64_t first_row = batch * shape.m;
    const int64_t end_row = plan.rows.Begin(bands.end);
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      const Interval rows = plan.rows.Part(band);
      for (int64_t row = rows.begin; row < rows.end;) {
        const bool last = rows.end - row < plan.block_rows + blocks.tile_rows;
        const int64_t count = last ? rows.end - row : plan.block_rows;
        const Block block = {first_row + row, count, width.begin, width.size()};
        T* corner = c + block.row * shape.n + width.begin;
        Errands errands;
        right.errands = &errands;
        if (const int64_t rest = end_row - row - count; rest > 0) {
          AddLeftErrand(left.From(row + count, 0), std::min(plan.block_rows, rest), depth.size(),
                        errands);
        }
        if (finishes && !plan.swapped) AddEpilogueErrands(block, corner, errands);
        MultiplyRows(left.From(row, 0), right, corner, count, width.size(), depth.size(),
                     depth.begin > depths.begin);
        if (finishes) Finish(plan, *epilogue, first_part + band, block, scratch);
        row += count;
      }
    }
  }

  // The next rows of a, whose pieces are too short for the hardware to see them coming.
  void AddLeftErrand(const Matrix<T>& a, int64_t rows, int64_t depth, Errands& errands) const {
    if (a.steps.column == 1) {
      errands.Add(FootprintOf(a.data, depth, a.steps.row), rows);
    } else if (plan.packs_left) {
      errands.Add(FootprintOf(a.data, rows, a.steps.column), depth);
    }
  }

  // All that the epilogue will want but the product's own result.
  void AddEpilogueErrands(const Block& block, const T* corner, Errands& errands) const {
    Footprint footprints[Epilogue::kMaxFootprints];
    const int count = epilogue->Footprints(block, footprints);
    for (int i = 0; i < count; ++i) {
      if (footprints[i].data == reinterpret_cast<const std::byte*>(corner)) continue;
      errands.Add(footprints[i], block.rows);
    }
  }

  T* room() const { return reinterpret_cast<T*>(scratch); }

  // `matrix` with a column step of 1.
  Matrix<T> Gathered(const Matrix<T>& matrix, int64_t rows, int64_t depth) const {
    if (matrix.steps.column == 1) return matrix;
    T* to = room();
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t row = 0; row < rows; ++row) to[row * depth + k] = *matrix.From(row, k).data;
    }
    return {to, {depth, 1}};
  }

  // For dot products, each column of b is a panel of its own.
  Panels<T> PrepareRight(const T* b, Interval width, Interval depth) const {
    const GemmShape& shape = plan.shape;
    if (plan.method == GemmMethod::kPrepacked) {
      return blocks.Packed(b + blocks.PackedElements(depth.begin, shape.n), depth.size(), shape.n)
          .From(0, width.begin / blocks.panel_columns);
    }
    const Matrix<T> block = Matrix<T>{b, shape.b}.From(depth.begin, width.begin);
    if (plan.method == GemmMethod::kPack) {
      return blocks.pack(block, depth.size(), width.size(), room());
    }
    if (plan.method == GemmMethod::kInPlace) {
      return blocks.pack_edge(block, depth.size(), width.size(), room());
    }
    const Matrix<T> gathered = Gathered(block.Transposed(), width.size(), depth.size());
    return {gathered.data, 1, gathered.steps.row, nullptr, 0};
  }

  void MultiplyRows(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t rows, int64_t width,
                    int64_t depth, bool accumulate) const {
    const int64_t n = plan.shape.n;
    if (plan.method == GemmMethod::kRowDots) {
      blocks.dots(Gathered(a, rows, depth), {b.data, {b.panel_step, 1}}, c, {n, 1}, rows, width,
                  depth, accumulate);
    } else if (plan.method == GemmMethod::kColumnDots) {
      blocks.dots({b.data, {b.panel_step, 1}}, a, c, {1, n}, width, rows, depth, accumulate);
    } else if (plan.packs_left) {
      blocks.multiply_packing_left(a, b, c, n, rows, width, depth, accumulate,
                                   room() + plan.right_room);
    } else {
      blocks.multiply(a, b, c, n, rows, width, depth, accumulate);
    }
  }
};

// How many tasks share the bands of a strip. This alone depends on the threads, and changes neither
// a sum nor what an epilogue sees. Each task packs b again, so there are only as many as keep the
// threads evenly busy, and more, for slack, only while they are tall enough to hide the packing.
int64_t BandGroups(const GemmPlan& plan, int threads) {
  if (threads == 1) return 1;
  const int64_t strips = plan.batches.parts * plan.columns.parts;
  const int64_t tall = plan.method == GemmMethod::kPack ? 512 : 64;
  // With b packed already, rows are also the way to equal shares where columns give none.
  const bool lopsided =
      plan.method == GemmMethod::kPrepacked && plan.shape.n % (threads * plan.columns.unit) != 0;
  const int64_t own_rows = lopsided ? kOwnRows / 3 : kOwnRows;
  int64_t groups = 1;
  for (; groups < plan.rows.parts; groups *= 2) {
    const int64_t tasks = strips * groups;
    const bool even = tasks % threads == 0;
    if (groups < threads && plan.shape.m / groups >= 2 * own_rows) continue;
    if (tasks >= 4 * int64_t{threads} || (even && plan.shape.m / groups < 2 * tall)) break;
  }
  return groups;
}

template <typename T>
void RunSplitDepth(const GemmPlan& plan, const GemmBlocks<T>& blocks, const T* a, const T* b, T* c,
                   T* partials, const Workers& workers, const Epilogue* epilogue) {
  const int64_t m = plan.shape.m;
  const int64_t n = plan.shape.n;
  const int64_t step = RoundUp(m * n, kAlignmentBytes / sizeof(T));
  workers.For(plan.depths.parts, [&](int64_t part, std::byte* scratch) {
    const Task<T> task = {plan, blocks, nullptr, scratch,
                          0,    {0, 1}, {0, n},  plan.depths.Part(part)};
    task.Run(a, b, part == 0 ? c : partials + (part - 1) * step, {0, 1});
  });
  const int64_t grain = SumRows(plan);
  workers.ForRanges(m, grain, [&](int64_t begin, int64_t end, std::byte* scratch) {
    for (int64_t part = 1; part < plan.depths.parts; ++part) {
      const T* partial = partials + (part - 1) * step;
      for (int64_t i = begin * n; i < end * n; ++i) c[i] += partial[i];
    }
    if (epilogue != nullptr)
      Finish(plan, *epilogue, begin / grain, {begin, end - begin, 0, n}, scratch);
  });
}

}  // namespace

template <typename T>
Gemm<T>::Gemm(GemmShape shape)
    : blocks_(&FindGemmBlocks<T>()), plan_(PlanGemm(std::move(shape), *blocks_)) {}

template <typename T>
Needs Gemm<T>::needs() const {
  const GemmShape& shape = plan_.shape;
  const int64_t partials = plan_.depths.parts - 1;
  const int64_t parts = partials > 0 ? DivideRoundingUp(shape.m, SumRows(plan_))
                                     : plan_.batches.parts * plan_.columns.parts * plan_.rows.parts;
  const int64_t room = plan_.right_room + plan_.left_room;
  return {.scratch_bytes = partials * RoundUp(shape.m * shape.n * sizeof(T), kAlignmentBytes),
          .thread_scratch_bytes = RoundUp(room * sizeof(T), kAlignmentBytes),
          .epilogue_parts = parts,
          .splits = parts > 1 || partials > 0};
}

template <typename T>
void Gemm<T>::Run(const T* a, const T* b, T* c, std::byte* scratch, const Workers& workers,
                  const Epilogue* epilogue) const {
  const GemmPlan& plan = plan_;
  if (plan.batches.size == 0 || plan.shape.m == 0 || plan.shape.n == 0) return;
  if (plan.swapped) std::swap(a, b);
  if (plan.depths.parts > 1) {
    return RunSplitDepth(plan, *blocks_, a, b, c, reinterpret_cast<T*>(scratch), workers, epilogue);
  }
  const int64_t groups = BandGroups(plan, workers.threads());
  const int64_t strips = plan.batches.parts * plan.columns.parts;
  workers.For(strips * groups, [&](int64_t index, std::byte* thread_scratch) {
    // Rows vary slowest, so that a thread keeps the same rows from one product to the next.
    const int64_t group = index / strips;
    const int64_t strip = index % strips;
    const int64_t bands = plan.rows.parts / groups;
    const Task<T> task = {plan,
                          *blocks_,
                          epilogue,
                          thread_scratch,
                          strip * plan.rows.parts,
                          {group * bands, (group + 1) * bands},
                          plan.columns.Part(strip % plan.columns.parts),
                          {0, plan.shape.k}};
    task.Run(a, b, c, plan.batches.Part(strip / plan.columns.parts));
  });
}

template <typename T>
void PackRight(const Matrix<T>& b, int64_t k, int64_t n, T* packed, const Workers& workers) {
  const GemmBlocks<T>& blocks = FindGemmBlocks<T>();
  const int64_t block_depth = PackedBlockDepth(k);
  const int64_t block_columns = 256;  // Whole panels on every target.
  const int64_t strips = DivideRoundingUp(n, block_columns);
  workers.For(DivideRoundingUp(k, block_depth) * strips, [&](int64_t part, std::byte* /*scratch*/) {
    const int64_t row = part / strips * block_depth;
    const int64_t column = part % strips * block_columns;
    const int64_t depth = std::min(block_depth, k - row);
    blocks.pack(b.From(row, column), depth, std::min(block_columns, n - column),
                packed + blocks.PackedElements(row, n) + column * depth);
  });
}

template class Gemm<float>;
template class Gemm<double>;
template void PackRight(const Matrix<float>&, int64_t, int64_t, float*, const Workers&);
template void PackRight(const Matrix<double>&, int64_t, int64_t, double*, const Workers&);

}  // namespace flatgrad::kernels
