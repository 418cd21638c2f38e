// Weights that are quantised in blocks, as floats.
#include "ops/primitives/unblock.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

constexpr char kDecode[] = R"(
const Index place = $0.Peel(at), factor = at * $1 + $2.Into(place);
const int code = $3[at * $4 + place / (8 / $5)] >> place % (8 / $5) * $5 & ((1 << $5) - 1);
return {(code - $6[factor]) * $7[factor]};)";

void Lower(const primitives::Unblock& unblock, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::Substitute(kDecode, writer.By(unblock.length),
                            writer.Size(emission.input(1).shape[1]),
                            writer.By(std::min(unblock.block, unblock.length)),
                            emission.Reads(writer, 0), writer.Size(emission.input(0).shape[1]),
                            unblock.bits, emission.Reads(writer, 2), emission.Reads(writer, 1));
  });
}

}  // namespace

void AddUnblockLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Unblock>({.lower = Lower});
}

}  // namespace flatgrad::cuda
