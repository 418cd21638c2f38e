// Sorting and searching, against the primitives' reference loops.
#include "backends/cpu/kernels/order.h"

#include <cmath>
#include <random>

#include "ops/primitives/interpret.h"
#include "ops/primitives/order.h"
#include "tests/backends/cpu/kernels/targets.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

constexpr DType kDTypes[] = {kBool,   kInt8,    kUInt8,    kInt16,   kUInt32, kInt64,
                             kUInt64, kFloat16, kBFloat16, kFloat32, kFloat64};

// With many ties and each dtype's limits, and in floats with both zeros and NaNs of both signs.
Tensor Awkward(const TensorType& type) {
  constexpr double kRare[] = {-0.0, HUGE_VAL, -HUGE_VAL, NAN, -NAN, 1e9};
  std::mt19937 random(type.size());
  Tensor x = Tensor::Uninitialized(type);
  for (int64_t i = 0; i < x.size(); ++i) {
    const uint64_t draw = random() % (4 * std::size(kRare) + type.shape[2] * 3);
    x.Set(i, draw < std::size(kRare) ? kRare[draw] : static_cast<double>(random() % 401) / 2 - 100);
  }
  return x;
}

std::vector<int64_t> Expected(auto primitive, const std::vector<Tensor>& inputs) {
  const Tensor y =
      ops::Interpret({.form = ops::Form::kPrimitive, .primitive = ops::Primitive::Of(primitive)},
                     inputs, primitive.Infer(ops::TypesOf(inputs)))[0];
  return {y.data<int64_t>(), y.data<int64_t>() + y.size()};
}

// Calls kernel(found, workers) on every target, and then on several counts of threads.
void ExpectEverywhere(const std::vector<int64_t>& expected, int64_t scratch_bytes, bool on_threads,
                      absl::FunctionRef<void(int64_t*, const Workers&)> kernel) {
  const auto check = [&](const Workers& workers) {
    std::vector<int64_t> found(expected.size(), -1);
    kernel(found.data(), workers);
    EXPECT_EQ(found, expected);
  };
  const auto scratch = AllocateAligned(scratch_bytes);
  ForEachTarget([&] { check(Workers(1, scratch.get(), scratch_bytes)); });
  if (on_threads) ForEachThreadCount(scratch_bytes, check);
}

TEST(Order, FindsTheFirstAndTheLastExtremeOfAnyDType) {
  for (const DType dtype : kDTypes) {
    for (const Shape& shape :
         {Shape{1, 90, 7, 1}, {1, 9, 67, 1}, {1, 2, 4200, 1}, {1, 2, 53, 3}, {1, 1, 26, 530}}) {
      const Tensor x = Awkward({dtype, shape});
      for (const int way : {0, 1, 2, 3}) {
        SCOPED_TRACE(absl::StrCat(ToString(x.type()), " in way ", way));
        const primitives::FindExtreme find = {way / 2 == 1, way % 2 == 1};
        ExpectEverywhere(
            Expected(find, {x}), 0, dtype == kFloat32, [&](int64_t* to, auto& workers) {
              FindExtreme(Lines::Of(x.type()), find.largest, find.last, x.data(), to, workers);
            });
      }
    }
  }
}

TEST(Order, RanksAsAStableSortDoes) {
  for (const DType dtype : kDTypes) {
    for (const Shape& shape : {Shape{1, 3, 40, 1}, {1, 1, 1000, 1}, {1, 2, 70, 19}}) {
      const Tensor x = Awkward({dtype, shape});
      const Lines lines = Lines::Of(x.type());
      for (const primitives::Rank rank :
           {primitives::Rank{1, true}, {30, false}, {9, true}, {lines.size, true}}) {
        SCOPED_TRACE(absl::StrCat(ToString(x.type()), ", the best ", rank.count));
        ExpectEverywhere(Expected(rank, {x}), RankScratchBytes(lines, rank.count),
                         dtype == kFloat32, [&](int64_t* to, auto& workers) {
                           Rank(lines, rank.count, rank.largest, x.data(), to, workers);
                         });
      }
    }
  }
}

TEST(Order, BisectsRowsOfAnyLength) {
  for (const int64_t size : {1, 2, 7, 64, 301}) {
    Tensor sorted = Awkward({kFloat32, {1, 3, size, 1}}).Reshaped({3, size});
    for (int row = 0; row < 3; ++row) {
      float* const first = sorted.mutable_data<float>() + row * size;
      std::sort(first, first + size, primitives::IsBelow<float>);
    }
    const Tensor x = Awkward({kFloat32, {3, 700, 1, 1}}).Reshaped({3, 700});
    ExpectEverywhere(Expected(primitives::Bisect(), {sorted, x}), 0, true,
                     [&](int64_t* to, auto& workers) {
                       Bisect({kFloat32, 3, size, 1}, sorted.data(), x.data(), 700, to, workers);
                     });
  }
}

}  // namespace
}  // namespace flatgrad::kernels
