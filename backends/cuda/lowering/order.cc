// The position of each line's largest or smallest element.
#include "ops/primitives/order.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/region_text.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

void Lower(const primitives::FindExtreme& find, Emission& emission) {
  const auto lines = primitives::Lines::Of(emission.input(0));
  const DType compared = IsHalf(lines.dtype) ? kFloat32 : lines.dtype;
  const int64_t count = lines.outer * lines.inner;
  const bool is_crowded = lines.inner > 1 && count >= kBlocksThatFill * kThreads;
  AddLines(emission, lines, is_crowded ? 1 : LanesFor(count, lines.size), [&](PieceWriter& writer) {
    return absl::Substitute(
        "FindExtreme<$0>($1, $2, $3, $4)", TypeName(compared), emission.Reads(writer, 0), find.last,
        Combination(find.largest ? ops::ReduceOp::kMaximum : ops::ReduceOp::kMinimum, compared),
        emission.Finish(writer, 1));
  });
}

}  // namespace

void AddOrderLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::FindExtreme>({.lower = Lower});
}

}  // namespace flatgrad::cuda
