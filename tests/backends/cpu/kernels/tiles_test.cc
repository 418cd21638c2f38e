// Reductions and copies of tiles.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <type_traits>
#include <vector>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/reduce.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

using enum ReduceOp;

template <typename T>
std::byte* BytesOf(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <typename T>
T Fold(ReduceOp op, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  if (op == kSum) return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  if (op == kProduct) return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  if (std::isnan(b)) return b;
  return op == kMaximum ? std::max(a, b) : std::min(a, b);
}

enum class Keep { kRows, kColumns, kNothing };

// Element (r, c) belongs to result r, c or 0. The data are chosen so that any order is exact.
template <typename T>
void ExpectFold(ReduceOp op, DType dtype, Keep keep, int64_t rows, int64_t columns, int64_t step) {
  const int64_t pitch = columns + 2;
  const int64_t count = keep == Keep::kRows ? rows : keep == Keep::kColumns ? columns : 1;
  std::mt19937 random(rows * columns);
  std::vector<T> data(rows * pitch, 99);
  std::vector<T> want(count);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      const int draw = static_cast<int>(random() % 80);
      T value = static_cast<T>(op == kProduct ? (r + c < 3 ? 2 : draw % 2 * 2 - 1) : draw - 70);
      if (std::is_floating_point_v<T> && step == 2 && r == 1 && c == columns - 1) {
        value = std::numeric_limits<T>::quiet_NaN();
      }
      data[r * pitch + c] = value;
      const int64_t at = keep == Keep::kRows ? r : keep == Keep::kColumns ? c : 0;
      const bool first = keep == Keep::kRows ? c == 0 : r == 0 && c == at;
      want[at] = first ? value : Fold(op, want[at], value);
    }
  }
  const ReduceLoops loops = FindReduceLoops(op, dtype);
  const int64_t slots = count * step;
  std::vector<uint64_t> accumulators(2 * slots + 1, 77);
  loops.start(BytesOf(accumulators), 2 * slots);
  const auto fold = keep == Keep::kColumns ? loops.fold_columns : loops.fold_rows;
  for (int64_t part = 0; part < 2; ++part) {
    fold(BytesOf(accumulators) + 8 * slots * part, keep == Keep::kNothing ? 0 : step,
         {BytesOf(data), pitch * static_cast<int64_t>(sizeof(T))}, rows, columns);
  }
  std::vector<T> got(slots + 1, 77);
  loops.finish(BytesOf(got), BytesOf(accumulators), slots, 2, slots);
  EXPECT_EQ(accumulators.back(), 77U);
  EXPECT_EQ(got.back(), T{77});
  for (int64_t i = 0; i < count; ++i) {
    const T twice = Fold(op, want[i], want[i]);
    ASSERT_TRUE(got[i * step] == twice || (std::isnan(got[i * step]) && std::isnan(twice)))
        << NameOf(dtype) << " op " << static_cast<int>(op) << ", " << rows << " x " << columns;
  }
}

TEST(ReduceLoops, FoldRowsColumnsAndWholeTilesAndKeepANaN) {
  const std::pair<int, int> sizes[] = {{1, 1}, {3, 7}, {2, 16}, {5, 83}, {70, 19}, {2, 4200}};
  ForEachTarget([&] {
    for (const ReduceOp op : {kSum, kProduct, kMaximum, kMinimum}) {
      for (const Keep keep : {Keep::kRows, Keep::kColumns, Keep::kNothing}) {
        for (const auto& [rows, columns] : sizes) {
          for (const int64_t step : {1, 2}) {
            ExpectFold<float>(op, kFloat32, keep, rows, columns, step);
            ExpectFold<double>(op, kFloat64, keep, rows, columns, step);
            ExpectFold<int64_t>(op, kInt64, keep, rows, columns, step);
            ExpectFold<uint64_t>(op, kUInt64, keep, rows, columns, step);
          }
        }
      }
    }
  });
}

TEST(ReduceLoops, ALongFloat32SumStaysAccurate) {
  std::vector<float> tenths(1 << 20, 0.1F);
  ForEachTarget([&] {
    const ReduceLoops loops = FindReduceLoops(kSum, kFloat32);
    std::vector<double> sums(2, 0);
    loops.fold_rows(BytesOf(sums), 0, {BytesOf(tenths), 0}, 1, 1 << 20);
    loops.fold_columns(BytesOf(sums) + 8, 1, {BytesOf(tenths), 4}, 1 << 20, 1);
    for (const double sum : sums) EXPECT_NEAR(sum / (1 << 20), 0.1F, 1e-7);
  });
}

TEST(ReduceLoops, AnExtremeKeepsANaNAnywhereAndMakesNoneOfOppositeInfinities) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  ForEachTarget([&] {
    for (const ReduceOp op : {kMaximum, kMinimum}) {
      const auto extreme = [&](std::vector<float> terms) {
        std::vector<double> result = {0};
        FindReduceLoops(op, kFloat32).fold_rows(BytesOf(result), 0, {BytesOf(terms), 256}, 3, 64);
        return result[0];
      };
      for (int at = 0; at < 192; at += 13) {
        std::vector<float> terms(192, -kInfinity);
        terms[at] = kInfinity;
        EXPECT_EQ(extreme(terms), op == kMaximum ? kInfinity : -kInfinity);
        terms[at] = std::numeric_limits<float>::quiet_NaN();
        EXPECT_TRUE(std::isnan(extreme(terms)));
      }
    }
  });
}

TEST(ReduceLoops, AProductOfHugeAndTinyTermsInTurnDoesNotOverflow) {
  std::vector<float> terms(256, 0x1p100F);
  for (size_t i = 1; i < terms.size(); i += 2) terms[i] = 0x1p-100F;
  ForEachTarget([&] {
    std::vector<double> product = {3};
    FindReduceLoops(kProduct, kFloat32).fold_rows(BytesOf(product), 0, {BytesOf(terms), 0}, 1, 256);
    EXPECT_EQ(product[0], 3);
  });
}

// The buffer of a layout, with a margin on each side.
struct Buffer {
  Buffer(Steps steps, int64_t rows, int64_t columns, int64_t size) {
    const int64_t down = (rows - 1) * steps.row;
    const int64_t across = (columns - 1) * steps.column;
    origin = (4 - std::min<int64_t>(down, 0) - std::min<int64_t>(across, 0)) * size;
    bytes.resize((std::abs(down) + std::abs(across) + 9) * size);
  }
  std::vector<std::byte> bytes;
  int64_t origin;
};

void ExpectCopy(int size, Steps to_steps, Steps from_steps, int64_t rows, int64_t columns) {
  Buffer from(from_steps, rows, columns, size);
  for (size_t i = 0; i < from.bytes.size(); ++i) from.bytes[i] = std::byte(1 + i % 251);
  Buffer got(to_steps, rows, columns, size);
  Buffer want = got;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(&want.bytes[want.origin + (r * to_steps.row + c * to_steps.column) * size],
                  &from.bytes[from.origin + (r * from_steps.row + c * from_steps.column) * size],
                  size);
    }
  }
  FindCopyLoop(size)(&got.bytes[got.origin], to_steps, &from.bytes[from.origin], from_steps, rows,
                     columns);
  EXPECT_TRUE(got.bytes == want.bytes)
      << rows << " x " << columns << " of " << size << " bytes, from steps " << from_steps.row
      << ", " << from_steps.column << " to " << to_steps.row << ", " << to_steps.column;
}

TEST(CopyLoops, CopyBetweenAnyLayoutsAndTouchNothingElse) {
  const std::pair<int64_t, int64_t> sizes[] = {{1, 1},  {1, 9},   {9, 1},   {5, 2},   {7, 3},
                                               {4, 5},  {16, 16}, {19, 35}, {67, 17}, {2, 300},
                                               {3, 37}, {37, 2},  {37, 3},  {16, 4}};
  ForEachTarget([&] {
    for (const int size : {1, 2, 4, 8}) {
      for (const auto& [rows, columns] : sizes) {
        const std::vector<Steps> targets = {
            {columns, 1}, {columns + 3, 1}, {1, rows + 1}, {-columns, 1}, {2 * columns, -2}};
        std::vector<Steps> sources = {{0, 1},    {1, 0},        {0, 0},          {1, -rows},
                                      {1, rows}, {columns, -1}, {2 * columns, 2}};
        sources.insert(sources.end(), targets.begin(), targets.end());
        for (const Steps to : targets) {
          for (const Steps from : sources) ExpectCopy(size, to, from, rows, columns);
        }
      }
    }
  });
}

}  // namespace
}  // namespace flatgrad::kernels
