#include "backends/cpu/kernels/gemm_shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace flatgrad::kernels {
namespace {

// A task reads its rows of a and its columns of b whatever its other side is. On Zen 5, reading a
// row that another core wrote takes as long as multiplying it by this many columns,
constexpr double kRowCost = 64;
// and fetching or packing a column as long as multiplying this many rows by it.
constexpr double kColumnCost = 24;
constexpr int64_t kTallTask = 512;  // Rows, which hide packing b once more.

int64_t Units(const Cut& cut) { return DivideRoundingUp(cut.size, cut.unit); }

// The longest of `parts` pieces of a length that can be cut at `units` places.
double Longest(int64_t length, int64_t units, int64_t parts) {
  const auto all = static_cast<double>(units);
  return static_cast<double>(length) * std::ceil(all / static_cast<double>(parts)) / all;
}

}  // namespace

GemmShares ShareGemm(const GemmPlan& plan, int threads, bool whole_parts) {
  const GemmShape& shape = plan.shape;
  const auto uncut = [&](const Cut& cut) {
    return whole_parts ? Cut{cut.parts} : Cut{cut.size, cut.unit};
  };
  GemmShares shares = {uncut(plan.batches), uncut(plan.rows), uncut(plan.columns)};
  if (threads == 1) return shares;
  const int64_t row_units = Units(shares.rows);
  const int64_t column_units = Units(shares.columns);
  const auto most = static_cast<int64_t>(std::clamp(plan.work / kMinTaskWork, 1.0, 1e6));

  // Whole matrices share nothing, so they go first.
  shares.batches.parts = std::min({Units(shares.batches), 4 * int64_t{threads}, most});
  const int64_t batches = shares.batches.parts;
  if (batches == std::min(4 * int64_t{threads}, most)) return shares;

  // One task for each thread, in the shape that ends soonest.
  const int64_t each = std::min(threads / std::gcd(int64_t{threads}, batches), most / batches);
  double least = HUGE_VAL;
  for (int64_t rows = 1; rows <= std::min(each, row_units); rows += 1 + rows / 8) {
    const int64_t columns = std::min(each / rows, column_units);
    const double tall = Longest(shape.m, row_units, rows);
    const double wide = Longest(shape.n, column_units, columns);
    const double time = tall * wide + kRowCost * tall + kColumnCost * wide;
    if (time >= least) continue;
    least = time;
    shares.rows.parts = rows;
    shares.columns.parts = columns;
  }

  // Then more, so that a thread which is ahead can help one that is behind. Side by side they cost
  // little, since their thread has their rows of a already.
  while (shares.tasks() < 4 * int64_t{threads} && 2 * shares.tasks() <= most) {
    const bool few = threads > 2 && shares.tasks() < 2 * int64_t{threads};
    const int64_t wide = shape.n / shares.columns.parts;
    const int64_t tall = shape.m / shares.rows.parts;
    const bool by_columns = 2 * shares.columns.parts <= column_units;
    const bool by_rows = 2 * shares.rows.parts <= row_units;
    if (by_columns && (wide >= 2 * plan.block_columns || (few && (wide >= 128 || !by_rows)))) {
      shares.columns.parts *= 2;
    } else if (by_rows && (tall >= 2 * kTallTask || few)) {
      shares.rows.parts *= 2;
    } else {
      break;
    }
  }
  return shares;
}

}  // namespace flatgrad::kernels
