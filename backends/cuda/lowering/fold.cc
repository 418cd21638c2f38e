// Adding what a window's taps saw back up into images.
#include "ops/primitives/fold.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/region_text.h"
#include "backends/cuda/code/windows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

constexpr char kAdd[] = R"(
const Window<3> window = $0;
const Index pixel = $1.Peel(at);
Pack<$2, 1> sum = {};
window.ForEachAcross<false>(pixel, [&](Index tap, Index place) { sum.at[0] = $3(sum.at[0], $4[(at * $5 + tap) * $6 + place]); });
return sum;)";

bool Takes(const primitives::Fold& fold, DType /*dtype*/) { return IsNarrow(fold.window); }

void Lower(const primitives::Fold& fold, Emission& emission) {
  const Layout& x = emission.input(0);
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::Substitute(kAdd, WindowText(writer, fold.window, 3),
                            writer.By(fold.window.inputs()), TypeName(x.dtype),
                            Combination(ops::ReduceOp::kSum, x.dtype), emission.Reads(writer, 0),
                            writer.Size(x.shape[1]), writer.Size(x.shape[2]));
  });
}

}  // namespace

void AddFoldLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Fold>({.takes = Takes, .lower = Lower});
}

}  // namespace flatgrad::cuda
