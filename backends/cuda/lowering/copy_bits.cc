// The same bits as another dtype.
#include "ops/primitives/copy_bits.h"

#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

void Lower(const primitives::CopyBits& copy, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::StrCat("return Load<1>(", writer.Reads(emission.Input(0), copy.dtype), " + at);");
  });
}

}  // namespace

void AddCopyBitsLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::CopyBits>({.lower = Lower});
}

}  // namespace flatgrad::cuda
