// Running sums and products.
#include "ops/primitives/scan.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using primitives::ScanOp;

void Lower(const primitives::Scan& scan, Emission& emission) {
  constexpr int64_t kLeastStretch = 16;
  const auto lines = primitives::Lines::Of(emission.input(0));
  const int lanes =
      scan.op == ScanOp::kSum ? LanesFor(lines.outer * lines.inner, lines.size / kLeastStretch) : 1;
  AddLines(emission, lines, lanes, [&](PieceWriter& writer) {
    const std::string step =
        scan.op == ScanOp::kSum ? "total + x"
        : scan.op == ScanOp::kProduct
            ? "total * x"
            : absl::Substitute("total * $0[at] + x", emission.Reads(writer, 1));
    return absl::Substitute("Scan<$0>($1, $2, $3, [&]($0 total, $0 x, Index at) { return $4; })",
                            IsFloat(lines.dtype) ? "double" : "UInt64", emission.Reads(writer, 0),
                            writer.Writes(emission.Output(0), lines.dtype), scan.reverse, step);
  });
}

}  // namespace

void AddScanLowerings(Lowerings& lowerings) { lowerings.Add<primitives::Scan>({.lower = Lower}); }

}  // namespace flatgrad::cuda
