// Gathers the rows of each group, and hands them to the plain product. Only a run knows how many
// they are, so products are planned for a ladder of counts, and the rows are padded with zeros.
#include <numeric>

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"
#include "ops/primitives/grouped_product.h"

namespace flatgrad::cpu {
namespace {

using primitives::GroupedProduct;

template <typename T>
class Ladder {
 public:
  Ladder(const GroupedProduct& product, const KernelSpec& spec)
      : outer_(product.form == GroupedProduct::kOuter),
        groups_(product.groups),
        rows_(spec.inputs[0].shape[0]),
        k_(spec.inputs[0].shape[1]),
        n_(product.Columns(spec.input_types())) {
    const bool flips = product.form == GroupedProduct::kTransposed;
    const kernels::Steps right = flips ? kernels::Steps{1, k_} : kernels::Steps{n_, 1};
    // The padding is an eighth at most.
    for (int64_t count = 0; count < rows_;) {
      count = std::min(count + 1 + count / 8, rows_);
      counts_.push_back(count);
      products_.emplace_back(outer_ ? kernels::GemmShape{k_, n_, count, {1, k_}, right}
                                    : kernels::GemmShape{count, n_, k_, {k_, 1}, right});
    }
  }

  kernels::Needs needs() const {
    kernels::Needs most;
    for (const auto& product : products_) {
      const kernels::Needs each = product.needs();
      most.scratch_bytes = std::max(most.scratch_bytes, each.scratch_bytes);
      most.thread_scratch_bytes = std::max(most.thread_scratch_bytes, each.thread_scratch_bytes);
      most.splits |= each.splits;
    }
    most.scratch_bytes += OrderBytes() + RowBytes(k_) + RowBytes(n_);
    return most;
  }

  void operator()(const KernelCall& call) const {
    int64_t* const order = reinterpret_cast<int64_t*>(call.scratch);
    T* const left = reinterpret_cast<T*>(call.scratch + OrderBytes());
    T* const right = left + RowBytes(k_) / sizeof(T);
    std::byte* const rest = call.scratch + OrderBytes() + RowBytes(k_) + RowBytes(n_);
    const int64_t* group_of = call.input<int64_t>(2);
    std::iota(order, order + rows_, 0);
    std::sort(order, order + rows_, [&](int64_t a, int64_t b) {
      return std::pair(group_of[a], a) < std::pair(group_of[b], b);
    });
    T* const result = call.output<T>(0);
    const auto in_group = [&](int64_t group) {
      return std::ranges::equal_range(order, order + rows_, group, {},
                                      [&](int64_t row) { return group_of[row]; });
    };
    if (!outer_ && (group_of[order[0]] < 0 || group_of[order[rows_ - 1]] >= groups_))
      std::fill_n(result, rows_ * n_, 0);
    for (int64_t group = 0; group < groups_; ++group) {
      const auto rows = in_group(group);
      if (rows.empty()) {
        if (outer_) std::fill_n(result + group * k_ * n_, k_ * n_, 0);
        continue;
      }
      const auto rung = std::ranges::lower_bound(counts_, std::ssize(rows)) - counts_.begin();
      const auto gather = [&](int input, int64_t width, T* to) {
        T* const end = to + counts_[rung] * width;
        for (const int64_t row : rows)
          to = std::copy_n(call.input<T>(input) + row * width, width, to);
        std::fill(to, end, 0);
      };
      gather(0, k_, left);
      if (outer_) {
        gather(1, n_, right);
        products_[rung].Run(left, right, result + group * k_ * n_, rest, call.workers);
        continue;
      }
      products_[rung].Run(left, call.input<T>(1) + group * k_ * n_, right, rest, call.workers);
      for (int64_t i = 0; i < std::ssize(rows); ++i)
        std::copy_n(right + i * n_, n_, result + rows[i] * n_);
    }
  }

 private:
  int64_t OrderBytes() const { return RoundUp(rows_ * int64_t{sizeof(int64_t)}, kAlignmentBytes); }
  int64_t RowBytes(int64_t width) const {
    return RoundUp(rows_ * width * int64_t{sizeof(T)}, kAlignmentBytes);
  }

  bool outer_;
  int64_t groups_, rows_, k_, n_;
  std::vector<int64_t> counts_;
  std::vector<kernels::Gemm<T>> products_;
};

Kernel LowerGroups(const GroupedProduct& product, const KernelSpec& spec) {
  return primitives::VisitFloat(spec.inputs[0].dtype, [&]<typename T>(T) {
    const Ladder<T> ladder(product, spec);
    return Kernel{ladder, ladder.needs()};
  });
}

}  // namespace

void AddGroupedProductLowerings(Lowerings& lowerings) {
  lowerings.Add<GroupedProduct>({.lower = LowerGroups});
}

}  // namespace flatgrad::cpu
