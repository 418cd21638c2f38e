// Reading flat images between their pixels.
#include "ops/primitives/bilinear.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

constexpr char kRead[] = R"(
const Index height = $0, width = $1, place = $2.Peel(at), point = $3.Into(at) * $2.value + place;
const $4 y = $5[point], x = $6[point];
Pack<$4, 1> sum = {};
UNROLL for (int corner = 0; corner < 4; ++corner) {
  const $4 row = floor(y) + corner / 2, column = floor(x) + corner % 2;
  if (!(row >= 0 && row < height && column >= 0 && column < width)) continue;
  sum.at[0] += (1 - fabs(y - row)) * (1 - fabs(x - column)) * $7[(at * height + Index(row)) * width + Index(column)];
}
return sum;)";

void Lower(const primitives::Bilinear& /*bilinear*/, Emission& emission) {
  const Layout& images = emission.input(0);
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::Substitute(kRead, writer.Size(images.shape[2]), writer.Size(images.shape[3]),
                            writer.By(emission.input(1).shape[1]), writer.By(images.shape[1]),
                            TypeName(images.dtype), emission.Reads(writer, 1),
                            emission.Reads(writer, 2), emission.Reads(writer, 0));
  });
}

}  // namespace

void AddBilinearLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Bilinear>({.takes = TakesWideFloats, .lower = Lower});
}

}  // namespace flatgrad::cuda
