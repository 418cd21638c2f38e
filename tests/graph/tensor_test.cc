#include "graph/tensor.h"

#include <cmath>

#include "base/memory.h"
#include "base/os.h"
#include "graph/scalar.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

TEST(DType, PromotesAsPyTorchDoes) {
  constexpr DType kCases[][3] = {{kBool, kUInt8, kUInt8},         {kInt8, kUInt8, kInt16},
                                 {kInt32, kUInt8, kInt32},        {kInt16, kInt64, kInt64},
                                 {kInt64, kFloat16, kFloat16},    {kBool, kBFloat16, kBFloat16},
                                 {kFloat16, kBFloat16, kFloat32}, {kBFloat16, kFloat64, kFloat64}};
  for (const auto& [a, b, expected] : kCases) {
    EXPECT_EQ(NameOf(Promote(a, b)), NameOf(expected));
    EXPECT_EQ(NameOf(Promote(b, a)), NameOf(expected));
  }
}

TEST(DType, MeetsAWideUnsignedTypeInASignedOneThatHoldsIt) {
  EXPECT_EQ(Promote(kInt8, kUInt16), kInt32);
  EXPECT_EQ(Promote(kInt32, kUInt32), kInt64);
  EXPECT_EQ(Promote(kUInt8, kUInt64), kUInt64);
}

TEST(DType, HasANameAndASizeThatMatchItsCppType) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    EXPECT_EQ(DTypeNamed(NameOf(dtype)), dtype);
    EXPECT_EQ(VisitDType(dtype, [](auto zero) { return sizeof zero; }), SizeOf(dtype));
  }
  EXPECT_FALSE(DTypeNamed("float"));
}

// Walks every finite value: its worth by IEEE 754's formula, and the rounding on either side of the
// midpoint to the next one.
template <typename Half>
void ExpectExactConversions(int mantissa_bits, int bias) {
  const auto worth = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  const int infinity = (2 * bias + 1) << mantissa_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const double value = worth(bits);
    const double midpoint = (value + worth(bits + 1)) / 2;
    ASSERT_EQ(Half{static_cast<uint16_t>(bits)}.ToFloat(), value);
    ASSERT_EQ(Half::From(value).bits, bits);
    ASSERT_EQ(Half::From(-value).bits, bits | 0x8000);
    ASSERT_EQ(Half::From(std::nextafter(midpoint, 0)).bits, bits);
    ASSERT_EQ(Half::From(midpoint).bits, bits + bits % 2);
    ASSERT_EQ(Half::From(std::nextafter(midpoint, HUGE_VAL)).bits, bits + 1);
  }
  EXPECT_EQ(Half::From(1e300).ToFloat(), HUGE_VALF);
  EXPECT_EQ(Half::From(-HUGE_VAL).ToFloat(), -HUGE_VALF);
  EXPECT_EQ(Half::From(1e-300).bits, 0);
  EXPECT_TRUE(std::isnan(Half::From(std::nan("")).ToFloat()));
}

TEST(Float16, ConvertsEveryValueAndRoundsTiesToEven) { ExpectExactConversions<Float16>(10, 15); }
TEST(BFloat16, ConvertsEveryValueAndRoundsTiesToEven) { ExpectExactConversions<BFloat16>(7, 127); }

TEST(Shape, BroadcastsFromTheRight) {
  EXPECT_EQ(BroadcastShapes({4, 1}, {2, 1, 3}), (Shape{2, 4, 3}));
  EXPECT_EQ(BroadcastShapes({1}, {0}), Shape{0});
  EXPECT_EQ(BroadcastShapes({}, {5}), Shape{5});
  EXPECT_FALSE(BroadcastShapes({32, 10}, {32}));
  EXPECT_FALSE(BroadcastShapes({0}, {2}));
}

TEST(Shape, RefusesSizesThatCouldOverflowEvenBesideAZero) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  ExpectRefusal(Guarded([] { CheckShape({kHuge, kHuge}); }), {"too large"});
  ExpectRefusal(Guarded([] { CheckShape({0, kHuge, kHuge}); }), {"too large"});
  ExpectRefusal(Guarded([] { CheckShape(Shape(kMaxRank + 1, 1)); }), {"33 axes"});
}

TEST(Shape, ShowsOnlyTheStartOfAVeryLongList) {
  EXPECT_THAT(ToString(Iota(100)), ::testing::EndsWith(",98,99]"));
  EXPECT_THAT(ToString(Iota(5000)), ::testing::EndsWith(",98,99,... of 5000]"));
}

TEST(Tensor, CastsFloatsByTruncatingAndSaturatingAndIntegersByWrapping) {
  const Tensor reals = Tensor::FromDoubles({kFloat32, {5}}, {-1.9, 1.9, 300, -1e30, std::nan("")});
  EXPECT_THAT(reals.Cast(kInt8).ToDoubles(), ElementsAre(-1, 1, 127, -128, 0));
  EXPECT_THAT(reals.Cast(kUInt8).ToDoubles(), ElementsAre(0, 1, 255, 0, 0));
  EXPECT_EQ(Tensor::Scalar(kFloat64, 1e19).Cast(kInt64).IntAt(0), INT64_MAX);
  const Tensor integers = Tensor::FromInts({kInt32, {3}}, {-1, 256, 0});
  EXPECT_THAT(integers.Cast(kUInt8).ToDoubles(), ElementsAre(255, 0, 0));
  EXPECT_THAT(integers.Cast(kBool).ToDoubles(), ElementsAre(1, 1, 0));
}

TEST(Tensor, SharesItsElementsWithRowsThatOutliveIt) {
  Tensor whole = Tensor::FromInts({kInt16, {3, 2}}, {0, 1, 2, 3, 4, 5});
  const Tensor rows = whole.Rows(1, 2);
  EXPECT_EQ(rows.data<int16_t>(), whole.data<int16_t>() + 2);
  whole = Tensor();
  EXPECT_THAT(rows.ToDoubles(), ElementsAre(2, 3, 4, 5));
}

TEST(Tensor, IsIdenticalOnlyWithTheSameTypeAndBits) {
  const Tensor zero = Tensor::Scalar(kFloat32, 0);
  EXPECT_TRUE(zero.Identical(zero.Clone()));
  EXPECT_FALSE(zero.Identical(Tensor::Scalar(kFloat32, -0.0)));
  EXPECT_FALSE(zero.Identical(Tensor::Scalar(kInt32, 0)));
  EXPECT_FALSE(zero.Identical(zero.Reshaped({1})));
  EXPECT_FALSE(Tensor::Zeros({kFloat32, {0}}).Identical(Tensor()));
}

TEST(Memory, AlignsSmallBlocksToCacheLinesAndLargeOnesToHugePages) {
  EXPECT_NE(AllocateAligned(0), nullptr);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(AllocateAligned(1).get()) % kAlignmentBytes, 0);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(AllocateAligned(5'000'001).get()) % kHugePageBytes, 0);
}

TEST(Memory, SaysHowMuchWasNeededWhenThereIsNotEnough) {
  const absl::Status status = Guarded([] { Tensor::Uninitialized({kFloat64, {kMaxElements}}); });
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  ExpectRefusal(status, {"2251799813685248"});
}

}  // namespace
}  // namespace flatgrad
