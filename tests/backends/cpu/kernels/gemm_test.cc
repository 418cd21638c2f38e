#include "backends/cpu/kernels/gemm.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

enum class Order { kStored, kTransposed, kPadded, kScattered, kReversed, kRepeatedRow };
constexpr int kOrderCount = 6;

// A stack of matrices in a buffer of just their extent, whose other elements are NaN.
template <typename T>
struct Operand {
  Operand(int64_t count, int64_t rows, int64_t columns, Order order, std::mt19937& random) {
    const Steps choices[kOrderCount] = {{columns, 1},      {1, rows},      {columns + 3, 1},
                                        {2, 2 * rows + 1}, {-columns, -1}, {0, 1}};
    steps = choices[static_cast<int>(order)];
    const int64_t reach =
        rows * columns == 0 ? 0 : (rows - 1) * steps.row + (columns - 1) * steps.column;
    origin = std::max<int64_t>(-reach, 0);
    matrix_step = std::abs(reach) + 1;
    buffer.assign(count * matrix_step, std::numeric_limits<T>::quiet_NaN());
    for (int64_t index = 0; index < count * rows * columns; ++index) {
      at(index / columns / rows, index / columns % rows, index % columns) =
          static_cast<T>(static_cast<int>(random() % 2001) - 1000) / 999;
    }
  }
  T& at(int64_t matrix, int64_t row, int64_t column) {
    return buffer[origin + matrix * matrix_step + row * steps.row + column * steps.column];
  }
  const T* data() const { return buffer.data() + origin; }

  std::vector<T> buffer;
  Steps steps;
  int64_t origin;
  int64_t matrix_step;
};

// Takes each block out of the result, as an epilogue may, and notes which part brought it, if
// it has parts.
template <typename T>
struct Taker final : Epilogue {
  Taker(T* result, int64_t size, int64_t width, int64_t parts)
      : c(result), n(width), taken(size), visits(size), blocks(parts) {}
  bool HasSums() const override { return !blocks.empty(); }
  void Run(int64_t part, const Block& block, std::byte* /*scratch*/) const override {
    if (HasSums()) blocks.at(part).push_back({block.row, block.rows, block.column, block.columns});
    for (int64_t row = block.row; row < block.row + block.rows; ++row) {
      for (int64_t i = row * n + block.column, end = i + block.columns; i < end; ++i) {
        ++visits.at(i);
        taken[i] = std::exchange(c[i], std::numeric_limits<T>::quiet_NaN());
      }
    }
  }

  T* c;
  int64_t n;
  mutable std::vector<T> taken;
  mutable std::vector<int> visits;
  mutable std::vector<std::vector<std::array<int64_t, 4>>> blocks;
};

struct Sizes {
  int64_t m, n, k;
  int64_t a_count = 1;  // The result has a_count x b_count matrices, one for each pair.
  int64_t b_count = 1;
};

template <typename T>
class Problem {
 public:
  Problem(Sizes sizes, Order a_order, Order b_order)
      : sizes_(sizes),
        a(sizes.a_count, sizes.m, sizes.k, a_order, random_),
        b(sizes.b_count, sizes.k, sizes.n, b_order, random_),
        name_(absl::StrCat(sizes.a_count, "x", sizes.b_count, " of ", sizes.m, "x", sizes.n, "x",
                           sizes.k, ", orders ", a_order, " ", b_order)) {}

  Gemm<T> MakeGemm(bool packed) const {
    return Gemm<T>({sizes_.m,
                    sizes_.n,
                    sizes_.k,
                    a.steps,
                    b.steps,
                    {{sizes_.a_count, a.matrix_step, 0}, {sizes_.b_count, 0, b.matrix_step}},
                    packed});
  }

  void Run(const Gemm<T>& gemm, int threads, T* c, const Epilogue* epilogue) const {
    const auto scratch = AllocateAligned(gemm.needs().scratch_bytes);
    const auto thread_scratch = AllocateAligned(threads * gemm.needs().thread_scratch_bytes);
    const Workers workers(threads, thread_scratch.get(), gemm.needs().thread_scratch_bytes);
    const auto run = [&] {
      if (!gemm.plan().shape.b_packed)
        return gemm.Run(a.data(), b.data(), c, scratch.get(), workers, epilogue);
      std::vector<T> packed(FindGemmBlocks<T>().PackedElements(sizes_.k, sizes_.n));
      PackRight<T>({b.data(), b.steps}, sizes_.k, sizes_.n, packed.data(), workers);
      gemm.Run(a.data(), packed.data(), c, scratch.get(), workers, epilogue);
      std::vector<T> unpacked(sizes_.k * sizes_.n);
      UnpackRight(packed.data(), sizes_.k, sizes_.n, unpacked.data());
      for (int64_t i = 0; i < std::ssize(unpacked); ++i) {
        const T given = b.data()[i / sizes_.n * b.steps.row + i % sizes_.n * b.steps.column];
        if (unpacked[i] != given && !std::isnan(given)) FAIL() << "unpacked element " << i;
      }
    };
    if (threads == 1) return run();
    const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
    tbb::task_arena(threads).execute(run);
  }

  // Compares every target, with b packed and not, against plain sums in double.
  void ExpectRight(std::set<GemmMethod>* methods = nullptr) {
    SCOPED_TRACE(name_);
    SolvePlainly();
    ForEachTarget([&] {
      for (const bool packed : {false, true}) {
        if (packed && sizes_.b_count != 1) continue;
        const Gemm<T> gemm = MakeGemm(packed);
        if (methods != nullptr) methods->insert(gemm.plan().method);
        std::vector<T> c(size() + 2 * kGuard, kUntouched);
        Run(gemm, 1, c.data() + kGuard, nullptr);
        ExpectNear(c);
      }
    });
  }

  void ExpectTheSameOnAnyThreads(bool packed) const {
    SCOPED_TRACE(name_);
    const Gemm<T> gemm = MakeGemm(packed && sizes_.b_count == 1);
    std::vector<T> alone(size());
    Run(gemm, 1, alone.data(), nullptr);
    std::vector<T> c(size());
    decltype(Taker<T>::blocks) first_blocks;
    for (const auto& [threads, sums] :
         {std::pair(1, true), {3, true}, {8, true}, {2, false}, {7, false}, {64, false}}) {
      const Taker<T> taker(c.data(), size(), sizes_.n, sums ? gemm.needs().epilogue_parts : 0);
      Run(gemm, threads, c.data(), &taker);
      if (threads == 1) first_blocks = taker.blocks;
      EXPECT_TRUE(!sums || taker.blocks == first_blocks) << threads;
      EXPECT_EQ(std::ranges::count(taker.visits, 1), size()) << threads;
      EXPECT_EQ(std::memcmp(taker.taken.data(), alone.data(), size() * sizeof(T)), 0) << threads;
    }
  }

 private:
  static constexpr int64_t kGuard = 17;
  static constexpr T kUntouched = 12345;

  int64_t size() const { return sizes_.a_count * sizes_.b_count * sizes_.m * sizes_.n; }

  void SolvePlainly() {
    // Rounding errors add up like a random walk, each at most epsilon of the sum of sizes.
    const double unit = std::numeric_limits<T>::epsilon() * (2 + std::sqrt(sizes_.k));
    for (int64_t index = 0; index < size(); ++index) {
      const int64_t matrix = index / sizes_.n / sizes_.m;
      double sum = 0;
      double magnitude = 0;
      const T* x = a.data() + matrix / sizes_.b_count * a.matrix_step;
      const T* y = b.data() + matrix % sizes_.b_count * b.matrix_step;
      x += index / sizes_.n % sizes_.m * a.steps.row;
      y += index % sizes_.n * b.steps.column;
      for (int64_t k = 0; k < sizes_.k; ++k) {
        const double term = static_cast<double>(x[k * a.steps.column]) * y[k * b.steps.row];
        sum += term;
        magnitude += term < 0 ? -term : term;
      }
      expected_.push_back(sum);
      tolerances_.push_back(unit * magnitude);
    }
  }

  void ExpectNear(const std::vector<T>& c) const {
    for (int64_t i = 0; i < kGuard; ++i)
      ASSERT_TRUE(c[i] == kUntouched && c.rbegin()[i] == kUntouched);
    for (int64_t i = 0; i < size(); ++i) {
      const double found = c[kGuard + i];
      const bool right = std::isfinite(expected_[i])
                             ? std::abs(found - expected_[i]) <= tolerances_[i]
                         : std::isnan(expected_[i]) ? std::isnan(found)
                                                    : found == expected_[i];
      if (!right) FAIL() << "element " << i << " is " << found << ", not " << expected_[i];
    }
  }

  std::mt19937 random_{7};
  Sizes sizes_;

 public:
  Operand<T> a;
  Operand<T> b;

 private:
  std::string name_;
  std::vector<double> expected_;
  std::vector<double> tolerances_;
};

constexpr Order kPlainOrders[] = {Order::kStored, Order::kTransposed};

// Each needs several blocks or parts along some axis.
constexpr Sizes kLargeSizes[] = {
    {103, 70, 430},    {7, 1100, 420},     {301, 530, 9},      {1, 2500, 300}, {2500, 1, 300},
    {3, 5, 40000},     {20, 33, 2100},     {1, 1, 70000},      {4, 700, 300},  {700, 3, 300},
    {3, 4, 5, 60, 70}, {50, 40, 90, 3, 3}, {300, 1, 70, 6, 5}, {5, 9, 0}};

template <typename T>
class GemmTest : public testing::Test {};
using FloatTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(GemmTest, FloatTypes);

TYPED_TEST(GemmTest, MatchesPlainSumsForRandomSizesAndStrides) {
  std::mt19937 random(1);
  const auto size = [&] { return static_cast<int64_t>(random() % (3U << random() % 6)); };
  const auto order = [&] {
    return static_cast<Order>(random() % (random() % 2 ? 2 : kOrderCount));
  };
  std::set<GemmMethod> methods;
  for (int i = 0; i < 400; ++i) {
    const Sizes sizes = {size(), size(), 2 * size() + i % 2, 1 + (i % 3 == 0), 1 + (i % 5 == 0)};
    const Order a_order = order();
    Problem<TypeParam>(sizes, a_order, order()).ExpectRight(&methods);
  }
  EXPECT_EQ(methods.size(), 5);
}

TYPED_TEST(GemmTest, MatchesPlainSumsAcrossBlocks) {
  for (const Sizes& sizes : kLargeSizes) {
    for (const Order a : kPlainOrders) {
      for (const Order b : kPlainOrders) Problem<TypeParam>(sizes, a, b).ExpectRight();
    }
  }
}

TYPED_TEST(GemmTest, SpreadsInfinityAndNanOnlyAlongTheirRowAndColumn) {
  using Limits = std::numeric_limits<TypeParam>;
  for (const Sizes& sizes : {Sizes{13, 21, 37}, Sizes{2, 21, 137}, Sizes{21, 2, 137}}) {
    for (const Order a : kPlainOrders) {
      for (const Order b : kPlainOrders) {
        Problem<TypeParam> problem(sizes, a, b);
        problem.a.at(0, 0, sizes.k - 2) = Limits::infinity();
        problem.b.at(0, sizes.k - 2, 1) = 0;
        problem.b.at(0, sizes.k - 3, sizes.n - 1) =
            sizes.m == 13 ? Limits::quiet_NaN() : -Limits::infinity();
        problem.ExpectRight();
      }
    }
  }
}

TEST(Gemm, GivesTheSameBitsAndEpilogueBlocksOnAnyThreads) {
  for (const Order order : kPlainOrders) {
    for (const Sizes& sizes : kLargeSizes)
      Problem<float>(sizes, order, order).ExpectTheSameOnAnyThreads(false);
    Problem<float>({400, 600, 450}, order, order)
        .ExpectTheSameOnAnyThreads(order == Order::kStored);
    Problem<float>({1, 1000, 450}, order, order).ExpectTheSameOnAnyThreads(true);
  }
}

TEST(Gemm, SplitsTheDepthOfASmallResult) {
  EXPECT_GT(Gemm<float>({16, 16, 100000, {100000, 1}, {16, 1}}).plan().depths.parts, 1);
}

TEST(Gemm, MakesRowsOfABatchThatMeetsOneMatrix) {
  const Gemm<float> gemm({4, 8, 16, {16, 1}, {8, 1}, {{2, 192, 0}, {3, 64, 0}}});
  EXPECT_EQ(gemm.plan().shape.m, 24);
  EXPECT_TRUE(gemm.plan().shape.batch.empty());
}

}  // namespace
}  // namespace flatgrad::kernels
