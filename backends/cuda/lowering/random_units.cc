// Random bits, the same as the host's (base/random.h). Dropout's mask is then their epilogue.
#include "ops/primitives/random_units.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

constexpr char kDraw[] = R"(
const auto bits = [](UInt64 key, UInt64 counter) {
  UInt64 z = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
};
const UInt64* given = $0;
const UInt64 key = bits(bits(given[0], $1), $2);
const Index count = $3;
UInt64 start = at;
if ($4) start += given[1] * (given[2] - 1 < UInt64(count) && count % Index(given[2]) == 0 ? count / Index(given[2]) : count);
Pack<int, $5> units;
UNROLL for (int j = 0; j < $5; ++j) units.at[j] = bits(key, start + j) >> 40;
return units;)";

void Lower(const primitives::RandomUnits& random, Emission& emission) {
  const int64_t count = ElementCount(random.shape);
  const int width = count % 4 == 0 ? 4 : 1;
  emission.AddMap(width, [&](PieceWriter& writer) {
    return absl::Substitute(kDraw, writer.Reads(emission.Input(0), kUInt64),
                            writer.Bits(random.seed, kUInt64), writer.Bits(random.stream, kUInt64),
                            writer.Size(count), emission.input(0).size() == 3, width);
  });
}

}  // namespace

void AddRandomUnitsLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::RandomUnits>({.lower = Lower});
}

}  // namespace flatgrad::cuda
