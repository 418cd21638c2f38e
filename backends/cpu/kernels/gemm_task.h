// One thread's piece of a matrix product: the loops over its blocks. Only gemm.cc includes this.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/gemm_plan.h"

namespace flatgrad::kernels::gemm_task {

// The rows during which the next block of weights is fetched. That gains 3 to 12% at 128 rows.
inline constexpr int64_t kFetchingRows = 144;

inline void Finish(const GemmPlan& plan, const Epilogue& epilogue, int64_t part, const Block& block,
                   std::byte* scratch) {
  if (!plan.swapped) return epilogue.Run(part, block, scratch);
  // Several rows come at once only when they are whole.
  epilogue.Run(part, {block.row * plan.shape.n + block.column, block.rows * block.columns, 0, 1},
               scratch);
}

// What all the tasks of one run have in common.
template <typename T>
struct Job {
  const GemmPlan& plan;
  const GemmBlocks<T>& blocks;
  const PairBlocks* pairs;
  const CodedLoops* coded;
  CodedByteProduct bytes;
  const T* a;
  const T* b;
};

// A piece of a product: some bands (parts of the rows) of one strip of columns. A block of b is
// packed once for all the bands.
template <typename T>
struct Task {
  static constexpr bool kIsFloat = std::is_same_v<T, float>;

  const Job<T>& job;
  const Epilogue* epilogue;
  std::byte* scratch;
  int64_t first_part;  // That of band 0.
  Cut rows;
  Interval bands;
  Interval columns;
  Interval depths;
  const GemmPlan& plan = job.plan;
  const GemmBlocks<T>& blocks = job.blocks;

  // For a product that is one block, where the loops below would take as long as its sums.
  void RunWhole(T* c) const {
    const GemmShape& shape = plan.shape;
    const Block of_b = {0, shape.k, 0, shape.n};
    MultiplyRows({job.a, shape.a}, job.b, of_b, PrepareRight(job.b, of_b), c, shape.m, false);
    if (epilogue != nullptr) Finish(plan, *epilogue, 0, {0, shape.m, 0, shape.n}, scratch);
  }

  void Run(T* c, Interval batches) const {
    const GemmShape& shape = plan.shape;
    // Small matrices go to the epilogue several at a time.
    const bool gathers = epilogue != nullptr && batches.size() > 1 && rows.parts == 1 &&
                         columns.size() == shape.n && shape.n <= plan.block_columns &&
                         shape.m < BlockRows(shape.n);
    int64_t finished = batches.begin;
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      RunMatrix(c, batch, epilogue != nullptr && !gathers);
      if (!gathers) continue;
      const int64_t count = (batch + 1 - finished) * shape.m;
      if (count < BlockRows(shape.n) && batch + 1 < batches.end) continue;
      Finish(plan, *epilogue, first_part, {finished * shape.m, count, 0, shape.n}, scratch);
      finished = batch + 1;
    }
  }

  void RunMatrix(T* c, int64_t batch, bool finishes) const {
    const GemmShape& shape = plan.shape;
    const T* a = job.a;
    const T* b = job.b;
    int64_t rest = batch;
    for (size_t i = shape.batch.size(); i-- > 0;) {
      const GemmBatchAxis& axis = shape.batch[i];
      const int64_t index = i == 0 ? rest : rest % axis.count;
      if (i > 0) rest /= axis.count;
      a += index * axis.a_step;
      b += index * axis.b_step;
    }
    const int64_t length = columns.size() <= plan.block_columns
                               ? plan.block_columns
                               : EvenLength(columns.size(), plan.block_columns, Unit());
    for (Interval width = Width(columns.begin, length); width.size() > 0;) {
      const Interval next_width = Width(width.end, length);
      int64_t k = depths.begin;
      do {  // Once for an empty depth too, which writes zeros.
        const Interval depth = Depth(k);
        k = depth.end;
        const Block next =
            k < depths.end ? BlockOf(Depth(k), width) : BlockOf(Depth(depths.begin), next_width);
        RunBlock(a, b, c, batch, BlockOf(depth, width), next, finishes && k == depths.end);
      } while (k < depths.end);
      width = next_width;
    }
  }

  int64_t Unit() const { return std::max(blocks.panel_columns, 16); }
  static Block BlockOf(Interval depth, Interval width) {
    return {depth.begin, depth.size(), width.begin, width.size()};
  }
  Interval Depth(int64_t k) const { return {k, std::min(depths.end, k + plan.block_depth)}; }
  // The rest of a packed panel is a block of its own.
  Interval Width(int64_t column, int64_t length) const {
    const int64_t inside = plan.shape.b_packed ? column & (blocks.panel_columns - 1) : 0;
    return {column,
            std::min(columns.end, column + (inside > 0 ? blocks.panel_columns - inside : length))};
  }

  // For one block of b, while the `next` one is fetched.
  void RunBlock(const T* a, const T* b, T* c, int64_t batch, const Block& of_b, const Block& next,
                bool finishes) const {
    const GemmShape& shape = plan.shape;
    const Matrix<T> left = Matrix<T>{a, shape.a}.From(0, of_b.row);
    const int64_t depth = of_b.rows;
    const bool accumulate = of_b.row > depths.begin;
    Panels<T> right = PrepareRight(b, of_b);
    const int64_t first_row = batch * shape.m;
    const Interval all = {rows.Begin(bands.begin), rows.Begin(bands.end)};
    const int64_t block_rows =
        all.size() <= GemmGeometry::kLeftRows ? all.size() : BlockRows(of_b.columns);
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      const Interval own = rows.Part(band);
      for (int64_t row = own.begin; row < own.end;) {
        const bool last = own.end - row < block_rows + blocks.tile_rows;
        const int64_t count = last ? own.end - row : block_rows;
        const Block block = {first_row + row, count, of_b.column, of_b.columns};
        T* corner = c + block.row * shape.n + block.column;
        Errands errands;
        right.errands = &errands;
        const int64_t rest = all.end - row - count;
        AddRightErrand(b, next, count, rest, all.size(), errands);
        if (rest > 0) {
          AddLeftErrand(left.From(row + count, 0), std::min(block_rows, rest), depth, errands);
        }
        if (finishes && !plan.swapped) AddEpilogueErrands(block, corner, errands);
        MultiplyRows(left.From(row, 0), b, of_b, right, corner, count, accumulate);
        if (finishes) Finish(plan, *epilogue, first_part + band, block, scratch);
        row += count;
      }
    }
  }

  // The memory of a block of b, as runs of bytes, and their count. That is 0 if b is used in place.
  std::pair<Footprint, int64_t> RunsOf(const T* b, const Block& block) const {
    const GemmShape& shape = plan.shape;
    if (shape.b_coding) {
      const CodedBlock coded = Coded(b, block);
      return {coded.Strips(), DivideRoundingUp(coded.block.columns, Coding::kStripColumns)};
    }
    if (shape.b_packed) {
      const T* first = b + blocks.PackedElements(block.row, shape.n) + block.column * block.rows;
      return {FootprintOf(first, block.rows * blocks.lanes, block.rows * blocks.lanes),
              DivideRoundingUp(block.columns, blocks.lanes)};
    }
    if (plan.method != GemmMethod::kPack) return {};
    const T* corner = Matrix<T>{b, shape.b}.From(block.row, block.column).data;
    if (shape.b.column == 1) return {FootprintOf(corner, block.columns, shape.b.row), block.rows};
    return {FootprintOf(corner, block.rows, shape.b.column), shape.b.row == 1 ? block.columns : 0};
  }

  // Weights come from memory. The last rows of a block fetch the next block, each their share:
  // here `count` rows, after which `rest` of `all` are left.
  void AddRightErrand(const T* b, const Block& next, int64_t count, int64_t rest, int64_t all,
                      Errands& errands) const {
    const int64_t span = std::min(kFetchingRows, all);
    if (next.columns == 0 || rest >= span || all < blocks.tile_rows) return;
    auto [runs, run_count] = RunsOf(b, next);
    const int64_t begin = run_count * std::max<int64_t>(span - rest - count, 0) / span;
    runs.data += begin * runs.row_bytes;
    errands.Add(runs, run_count * (span - rest) / span - begin);
  }

  // The next rows of a, whose pieces are too short for the hardware to see them coming.
  void AddLeftErrand(const Matrix<T>& a, int64_t count, int64_t depth, Errands& errands) const {
    if (a.steps.column == 1) {
      errands.Add(FootprintOf(a.data, depth, a.steps.row), count);
    } else if (plan.packs_left || (plan.shape.rounds && a.steps.row == 1)) {
      errands.Add(FootprintOf(a.data, count, a.steps.column), depth);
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

  // `matrix` with a column step of 1, and with zeros up to a whole `unit` of depth.
  Matrix<T> Gathered(const Matrix<T>& matrix, int64_t count, int64_t depth,
                     int64_t unit = 1) const {
    if (matrix.steps.column == 1 && (depth & (unit - 1)) == 0) return matrix;
    const int64_t step = RoundUp(depth, unit);
    T* to = room();
    for (int64_t k = 0; k < step; ++k) {
      for (int64_t row = 0; row < count; ++row) {
        to[row * step + k] = k < depth ? *matrix.From(row, k).data : 0;
      }
    }
    return {to, {step, 1}};
  }

  CodedBlock Coded(const T* b, const Block& block) const {
    return {*plan.shape.b_coding, reinterpret_cast<const std::byte*>(b),
            plan.shape.b_transposed ? Block{block.column, block.columns, block.row, block.rows}
                                    : block};
  }

  // For dot products, each column of b is a panel of its own.
  Panels<T> PrepareRight(const T* b, const Block& of_b) const {
    const GemmShape& shape = plan.shape;
    const auto [row, depth, column, width] = of_b;
    if (plan.method == GemmMethod::kPrepacked) {
      return blocks.Packed(b + blocks.PackedElements(row, shape.n), depth, shape.n, column, width);
    }
    const Matrix<T> block = Matrix<T>{b, shape.b}.From(row, column);
    if constexpr (kIsFloat) {
      if (plan.method == GemmMethod::kDecodeTiles || job.bytes != nullptr) return {};
      if (const CodedLoops* coded = job.coded) {
        const auto decode = shape.b_transposed ? coded->decode_transposed
                            : shape.rounds     ? coded->decode_pairs
                                               : coded->decode;
        return decode(Coded(b, of_b), room());
      }
      if (shape.rounds) return job.pairs->pack(block, depth, width, room());
    }
    if (plan.method == GemmMethod::kPack) return blocks.pack(block, depth, width, room());
    if (plan.method == GemmMethod::kInPlace) return blocks.pack_edge(block, depth, width, room());
    const Matrix<T> gathered = Gathered(block.Transposed(), width, depth);
    return {gathered.data, 1, gathered.steps.row, nullptr, 0};
  }

  void MultiplyRows(const Matrix<T>& a, const T* b, const Block& of_b, const Panels<T>& panels,
                    T* c, int64_t count, bool accumulate) const {
    const int64_t n = plan.shape.n;
    const int64_t depth = of_b.rows;
    const int64_t width = of_b.columns;
    T* left_room = room() + plan.right_room;
    if constexpr (kIsFloat) {
      if (plan.method == GemmMethod::kDecodeTiles) {
        return job.coded->multiply(Gathered(a, count, depth, Coding::kRowUnit), count,
                                   Coded(b, of_b), c, n, accumulate);
      }
      if (job.bytes != nullptr) {
        return ForLeftRows(count, [&](int64_t row, int64_t some) {
          job.bytes(a.From(row, 0), some, Coded(b, of_b), c + row * n, n, accumulate, left_room);
        });
      }
      if (plan.shape.rounds) {
        return ForLeftRows(count, [&](int64_t row, int64_t some) {
          job.pairs->multiply(job.pairs->round_left(a.From(row, 0), some, depth, left_room), panels,
                              c + row * n, n, some, width, PairsIn(depth), accumulate);
        });
      }
    }
    const Matrix<T> lines = {panels.data, {panels.panel_step, 1}};
    if (plan.method == GemmMethod::kRowDots) {
      blocks.dots(Gathered(a, count, depth), lines, c, {n, 1}, count, width, depth, accumulate);
    } else if (plan.method == GemmMethod::kColumnDots) {
      blocks.dots(lines, a, c, {1, n}, width, count, depth, accumulate);
    } else if (plan.packs_left) {
      blocks.multiply_packing_left(a, panels, c, n, count, width, depth, accumulate, left_room);
    } else {
      blocks.multiply(a, panels, c, n, count, width, depth, accumulate);
    }
  }
};

}  // namespace flatgrad::kernels::gemm_task
