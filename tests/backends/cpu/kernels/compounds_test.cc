#include "backends/cpu/kernels/compounds.h"

#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kRows = 24;
constexpr int64_t kPitch = 64;
constexpr float kGuard = 77;

using Values = std::vector<float>;  // Bools take the first bytes of each row.

Tile TileOf(Values& values) {
  return {reinterpret_cast<std::byte*>(values.data()), kPitch * sizeof(float)};
}

// By the loops of the single ops.
Values OneByOne(const Term*& next, const std::vector<Values>& tiles, const float* numbers) {
  const auto [kind, code] = *next++;
  if (kind == Term::kTile) return tiles[code];
  Values out(kRows * kPitch, kind == Term::kNumber ? numbers[code] : 0);
  if (kind == Term::kNumber) return out;
  const ElementOp op{code};
  const int arity = op < ElementOp::kAdd ? 1 : op < ElementOp::kSelect ? 2 : 3;
  Values in[3];
  for (int i = 0; i < arity; ++i) in[i] = OneByOne(next, tiles, numbers);
  FindElementLoop(op, kFloat32)(TileOf(out), TileOf(in[0]), TileOf(in[1]), TileOf(in[2]), kRows,
                                kPitch);
  return out;
}

TEST(Compounds, GiveTheBitsOfTheirOpsOneByOneAndTouchNothingElse) {
  constexpr float kNumbers[kMaxCompoundNumbers] = {0, 6, 3, 0.17F, 0.33F, 0.5F};
  constexpr float kEdges[] = {0, -0.0F, 3, -3, 6, INFINITY, -INFINITY, NAN, -100, 1e-40F};
  std::mt19937 random(1);
  std::vector<Values> tiles(kMaxCompoundTiles, Values(kRows * kPitch));
  for (Values& tile : tiles) {
    for (float& value : tile) {
      value = random() % 3 == 0 ? kEdges[random() % std::size(kEdges)]
                                : std::normal_distribution<float>(0, 3)(random);
    }
  }
  const Tile in[] = {TileOf(tiles[0]), TileOf(tiles[1]), TileOf(tiles[2]), TileOf(tiles[3])};
  ForEachTarget([&] {
    for (const Compound& compound : Compounds()) {
      const Term* next = compound.formula.data();
      const Values want = OneByOne(next, tiles, kNumbers);
      ASSERT_EQ(next, compound.formula.end());
      for (const int64_t columns : {3, 32, 59}) {
        Values got(kRows * kPitch, kGuard);
        compound.loop(TileOf(got), in, kNumbers, kRows, columns);
        for (int64_t i = 0; i < kRows * kPitch; ++i) {
          const float right = i % kPitch < columns ? want[i] : kGuard;
          ASSERT_TRUE(std::isnan(right)
                          ? std::isnan(got[i])
                          : std::bit_cast<uint32_t>(got[i]) == std::bit_cast<uint32_t>(right))
              << "compound " << &compound - Compounds().data() << " at " << i;
        }
      }
    }
  });
}

}  // namespace
}  // namespace flatgrad::kernels
