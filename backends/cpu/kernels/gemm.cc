#include "backends/cpu/kernels/gemm.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/gemm_shares.h"
#include "backends/cpu/kernels/gemm_task.h"

namespace flatgrad::kernels {
namespace {

using gemm_task::Finish;
using gemm_task::Job;
using gemm_task::Task;

constexpr int64_t kSumElements = 4096;  // Of the result, in one part of summing partial products.
// The rows of the result in each part of summing partial products.
int64_t SumRows(const GemmPlan& plan) { return DivideRoundingUp(kSumElements, plan.shape.n); }

template <typename T>
void RunSplitDepth(const Job<T>& job, T* c, T* partials, const Workers& workers,
                   const Epilogue* epilogue) {
  const GemmPlan& plan = job.plan;
  const int64_t m = plan.shape.m;
  const int64_t n = plan.shape.n;
  const int64_t step = RoundUp(m * n, kAlignmentBytes / sizeof(T));
  // Threads that the depth leaves over share the rows.
  const Cut rows = {m, plan.rows.unit,
                    std::clamp<int64_t>(workers.threads() / plan.depths.parts, 1,
                                        DivideRoundingUp(m, GemmGeometry::kLeftRows / 2))};
  workers.For(plan.depths.parts * rows.parts, [&](int64_t index, std::byte* scratch) {
    const int64_t part = index / rows.parts;
    const int64_t band = index % rows.parts;
    const Task<T> task = {job,  nullptr,          scratch, 0,
                          rows, {band, band + 1}, {0, n},  plan.depths.Part(part)};
    task.Run(part == 0 ? c : partials + (part - 1) * step, {0, 1});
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

template <typename T>
void RunShares(const Job<T>& job, T* c, const Workers& workers, const Epilogue* epilogue) {
  const GemmPlan& plan = job.plan;
  const bool has_sums = epilogue != nullptr && epilogue->HasSums();
  const GemmShares shares = ShareGemm(plan, workers.threads(), has_sums);
  const Interval depths = {0, plan.shape.k};
  workers.For(shares.tasks(), [&](int64_t index, std::byte* scratch) {
    // Rows vary more slowly than columns, so that a thread keeps the same rows from one product to
    // the next.
    const Interval columns = shares.columns.Part(index % shares.columns.parts);
    index /= shares.columns.parts;
    const int64_t band = index % shares.rows.parts;
    const Interval batches = shares.batches.Part(index / shares.rows.parts);
    if (!has_sums) {
      return Task<T>{job, epilogue, scratch, 0, shares.rows, {band, band + 1}, columns, depths}.Run(
          c, batches);
    }
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      for (int64_t strip = columns.begin; strip < columns.end; ++strip) {
        const int64_t part = (batch * plan.columns.parts + strip) * plan.rows.parts;
        const Task<T> task = {job,
                              epilogue,
                              scratch,
                              part,
                              plan.rows,
                              shares.rows.Part(band),
                              plan.columns.Part(strip),
                              depths};
        task.Run(c, plan.batches.Part(batch));
      }
    }
  });
}

}  // namespace

template <typename T>
Gemm<T>::Gemm(GemmShape shape)
    : blocks_(&FindGemmBlocks<T>()),
      plan_(PlanGemm(std::move(shape), *blocks_)),
      pairs_(plan_.shape.rounds ? FindPairBlocks() : nullptr),
      coded_(plan_.shape.b_coding ? &FindCodedLoops(*plan_.shape.b_coding) : nullptr),
      bytes_(plan_.method == GemmMethod::kByteTiles ? FindCodedByteProduct(*plan_.shape.b_coding)
                                                    : nullptr) {}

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
          .splits = partials > 0 || ShareGemm(plan_, 2, /*whole_parts=*/false).tasks() > 1};
}

template <typename T>
void Gemm<T>::Run(const T* a, const T* b, T* c, std::byte* scratch, const Workers& workers,
                  const Epilogue* epilogue) const {
  if (plan_.batches.size == 0 || plan_.shape.m == 0 || plan_.shape.n == 0) return;
  if (plan_.swapped) std::swap(a, b);
  const Job<T> job = {plan_, *blocks_, pairs_, coded_, bytes_, a, b};
  if (plan_.is_one_block) {
    return workers.For(1, [&](int64_t /*part*/, std::byte* room) {
      Task<T>{job, epilogue, room}.RunWhole(c);
    });
  }
  if (plan_.depths.parts == 1) return RunShares(job, c, workers, epilogue);
  RunSplitDepth(job, c, reinterpret_cast<T*>(scratch), workers, epilogue);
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

template <typename T>
void UnpackRight(const T* packed, int64_t k, int64_t n, T* b) {
  const GemmBlocks<T>& blocks = FindGemmBlocks<T>();
  const int64_t block_depth = PackedBlockDepth(k);
  for (int64_t row = 0; row < k; ++row) {
    const Interval depth = Piece(k, block_depth, row / block_depth);
    for (int64_t column = 0; column < n; column += blocks.panel_columns) {
      const Panels<T> rest =
          blocks.Packed(packed + blocks.PackedElements(depth.begin, n), depth.size(), n, column, 0);
      b = std::copy_n(rest.edge + (row - depth.begin) * rest.edge_row_step,
                      std::min<int64_t>(blocks.panel_columns, n - column), b);
    }
  }
}

template class Gemm<float>;
template class Gemm<double>;
template void UnpackRight(const float*, int64_t, int64_t, float*);
template void UnpackRight(const double*, int64_t, int64_t, double*);
template void PackRight(const Matrix<float>&, int64_t, int64_t, float*, const Workers&);
template void PackRight(const Matrix<double>&, int64_t, int64_t, double*, const Workers&);

}  // namespace flatgrad::kernels
