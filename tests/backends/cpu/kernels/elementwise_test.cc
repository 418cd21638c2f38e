#include "backends/cpu/kernels/elementwise.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <optional>
#include <random>
#include <vector>

#include "base/refusal.h"
#include "graph/scalar.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/targets.h"

namespace flatgrad::kernels {
namespace {

using enum ElementOp;
using Bytes = std::vector<std::byte>;
using Real = long double;
using Wide = __int128;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::byte kGuard{0xA5};

int ArityOf(ElementOp op) { return op < kAdd ? 1 : op < kSelect ? 2 : 3; }

// Elements of any dtype, so that one copy of each test serves them all.
struct Array {
  DType dtype;
  Bytes bytes;

  int64_t size() const { return static_cast<int64_t>(bytes.size()) / SizeOf(dtype); }
  const std::byte* at(int64_t index) const { return &bytes[index * SizeOf(dtype)]; }
  // As ConvertScalar gives it.
  template <typename T>
  T Get(int64_t index) const {
    return VisitDType(dtype, [&](auto element) {
      std::memcpy(&element, at(index), sizeof(element));
      return ConvertScalar<T>(element);
    });
  }
  Wide Integer(int64_t index) const {
    return dtype == kUInt64 ? Wide{Get<uint64_t>(index)} : Wide{Get<int64_t>(index)};
  }
  template <typename T>
  void Push(T value) {
    VisitDType(dtype, [&]<typename Element>(Element) {
      const auto element = ConvertScalar<Element>(value);
      bytes.resize(bytes.size() + sizeof(element));
      std::memcpy(&bytes[bytes.size() - sizeof(element)], &element, sizeof(element));
    });
  }
  void PushFrom(const Array& other, int64_t index) {
    bytes.insert(bytes.end(), other.at(index), other.at(index) + SizeOf(dtype));
  }
};

std::vector<DType> AllDTypes() {
  std::vector<DType> all(kDTypeCount);
  for (int i = 0; i < kDTypeCount; ++i) all[i] = static_cast<DType>(i);
  return all;
}

// Runs a loop over the operands as a tile of misaligned rows with guard bytes between them.
Array RunLoop(ElementLoop loop, DType result, const std::vector<Array>& operands,
              int64_t columns = int64_t{11} * ColumnMultiple()) {
  const int64_t count = operands[0].size();
  const int64_t rows = (count + columns - 1) / columns;
  const int64_t pitch = columns + 3;
  Bytes buffers[3];
  Tile tiles[3] = {};
  for (size_t k = 0; k < operands.size(); ++k) {
    const int64_t size = SizeOf(operands[k].dtype);
    buffers[k].resize((rows * pitch + 1) * size);
    tiles[k] = {&buffers[k][size], pitch * size};
    for (int64_t i = 0; i < rows * columns; ++i) {
      std::memcpy(tiles[k].data + (i / columns * pitch + i % columns) * size,
                  operands[k].at(i % count), size);
    }
  }
  const int64_t size = SizeOf(result);
  Bytes written((rows * pitch + 1) * size, kGuard);
  loop({&written[size], pitch * size}, tiles[0], tiles[1], tiles[2], rows, columns);
  Array out{result, {}};
  for (int64_t row = 0; row < rows; ++row) {
    std::byte* first = &written[(row * pitch + 1) * size];
    out.bytes.insert(out.bytes.end(), first, first + columns * size);
    std::fill_n(first, columns * size, kGuard);
  }
  EXPECT_TRUE(written == Bytes(written.size(), kGuard)) << "wrote outside the tile";
  out.bytes.resize(count * size);
  return out;
}

Array RunOp(ElementOp op, const std::vector<Array>& operands) {
  const DType dtype = operands.back().dtype;
  return RunLoop(FindElementLoop(op, dtype), IsComparison(op) ? kBool : dtype, operands);
}

// Values at the edges of the dtype and of our algorithms, of both signs.
Array EdgeValues(DType dtype) {
  Array values{dtype, {}};
  if (!IsFloat(dtype)) {
    const uint64_t top = uint64_t{1} << (8 * SizeOf(dtype) - 1);
    for (const uint64_t size : std::initializer_list<uint64_t>{
             0, 1, 2, 3, 7, 8, 16, 31, 32, 63, 64, 101, 40503, 16777217, top / 3, top - 1, top}) {
      values.Push(size);
      values.Push(0 - size);
    }
    return values;
  }
  for (const double size :
       {0.0, 5e-324, 1.4e-45,  1e-40,  1.2e-38, 1e-20,  0.1,  0.49999997, 0.5,     1.0,   1.5,
        2.0, 2.5,    3.0,      10.2,   13.5,    87.5,   88.7, 89.0,       100.,    104.5, 255.5,
        7e4, 0x1p21, 8388609., 0x1p31, 1e10,    0x1p63, 1e30, 3.4e38,     1.7e308, kInf,  kNaN}) {
    values.Push(size);
    values.Push(-size);
  }
  return values;
}

// Every pair of edge values, with a third operand that cycles through them.
std::vector<Array> EdgeOperands(DType dtype, int arity) {
  const Array values = EdgeValues(dtype);
  if (arity == 1) return {values};
  std::vector<Array> operands(arity, {dtype, {}});
  const int64_t n = values.size();
  for (int64_t i = 0; i < n * n; ++i) {
    const int64_t picks[] = {i / n, i % n, (i / n * 7 + i) % n};
    for (int k = 0; k < arity; ++k) operands[k].PushFrom(values, picks[k]);
  }
  return operands;
}

// Adds values of ordinary sizes, and of sizes from all over float32's range.
void AddRandomFloats(std::vector<Array>& operands, int count) {
  std::mt19937 random(7);
  std::uniform_real_distribution<double> unit(-1, 1);
  for (int i = 0; i < count; ++i) {
    for (Array& operand : operands) {
      const double scales[] = {
          1, 4, 14, 105, 4e4, std::exp2(12 * unit(random)), std::exp2(127 * unit(random))};
      operand.Push(unit(random) * scales[i % 7]);
    }
  }
}

bool SameNumber(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

// The error in units in the last place of `size`. Infinities, NaN and signs of zeros must match.
double UlpError(DType dtype, double got, Real want, Real size) {
  const bool single = dtype == kFloat32;
  const double rounded = single ? static_cast<float>(want) : static_cast<double>(want);
  if (want == 0 || !std::isfinite(rounded) || !std::isfinite(got)) {
    return SameNumber(got, rounded) ? 0 : kInf;
  }
  const int exponent = std::max(std::ilogb(size), single ? -126 : -1022) - (single ? 23 : 52);
  return static_cast<double>(std::ldexp(std::fabs(got - want), -exponent));
}

Real NormalCdf(Real x) { return std::erfc(-x / std::numbers::sqrt2_v<Real>) / 2; }
Real Ramp(Real x) {
  return std::isinf(x) ? 0 : x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi_v<Real>);
}

struct Function {
  ElementOp op;
  double max_ulp;
  Real (*exact)(Real);
};

const Function kFunctions[] = {
    {kExp, 3, expl},
    {kExpm1, 3, expm1l},
    {kLog, 3, logl},
    {kLog1p, 3, log1pl},
    {kTanh, 4, tanhl},
    {kSigmoid, 4, [](Real x) { return 1 / (1 + std::exp(-x)); }},
    {kErf, 4, erfl},
    {kErfc, 8, erfcl},
    {kGelu, 8, [](Real x) { return x == -kInf ? -0.0L : x * NormalCdf(x); }},
    {kGeluSlope, 8, [](Real x) { return NormalCdf(x) + Ramp(x); }},
    {kSin, 3, sinl},
    {kCos, 3, cosl},
    {kTan, 3, tanl},
    {kAsin, 3, asinl},
    {kAcos, 3, acosl},
    {kAtan, 3, atanl},
    {kSinh, 3, sinhl},
    {kCosh, 3, coshl},
    {kAsinh, 3, asinhl},
    {kAcosh, 3, acoshl},
    {kAtanh, 3, atanhl},
};

void ExpectAccurate(const Function& function, const Array& in) {
  const Array out = RunOp(function.op, {in});
  const bool gelu = function.op == kGelu || function.op == kGeluSlope;
  for (int64_t i = 0; i < in.size(); ++i) {
    const auto x = in.Get<double>(i);
    const auto got = out.Get<double>(i);
    if (gelu && x <= -13) {
      ASSERT_LT(std::fabs(got), 2e-36) << x;
      continue;
    }
    const Real want = function.exact(x);
    Real size = std::fabs(want);
    if (function.op == kGeluSlope) size = NormalCdf(x) + std::fabs(Ramp(x));
    // In float64, the rounding of x / sqrt(2) is magnified by x^2 in the left tail.
    if (gelu && in.dtype == kFloat64 && x < -1) size *= x * x;
    ASSERT_LE(UlpError(in.dtype, got, want, size), function.max_ulp)
        << "op " << static_cast<int>(function.op) << " at " << x << " gave " << got;
  }
}

TEST(ElementLoops, TranscendentalsAreWithinAFewUlpAndRightAtTheEdges) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    std::vector<Array> in = EdgeOperands(dtype, 1);
    AddRandomFloats(in, dtype == kFloat32 ? 4000 : 300);
    for (int turns = 1; turns < 20000; turns += 97) in[0].Push(turns * std::numbers::pi / 2);
    ForEachTarget([&] {
      for (const Function& function : kFunctions) ExpectAccurate(function, in[0]);
    });
  }
}

TEST(ElementLoops, TheSlopesOfSigmoidAndTanhAreAccurateInBothTails) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    std::vector<Array> in(2, {dtype, {}});
    for (int eighths = -320; eighths <= 320; ++eighths) {
      in[0].Push(3.0);
      in[1].Push(eighths / 8.0);
    }
    ForEachTarget([&] {
      for (const ElementOp op : {kChainSigmoid, kChainTanh}) {
        const Array out = RunOp(op, in);
        for (int64_t i = 0; i < out.size(); ++i) {
          const Real x = in[1].Get<double>(i);
          const Real root = op == kChainTanh ? std::cosh(x) : 2 * std::cosh(x / 2);
          const Real want = 3 / (root * root);
          ASSERT_LE(UlpError(dtype, out.Get<double>(i), want, want), 6) << x;
        }
      }
    });
  }
}

TEST(ElementLoops, PowAndAtan2FollowLibm) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    std::vector<Array> in = EdgeOperands(dtype, 2);
    AddRandomFloats(in, 3000);
    ForEachTarget([&] {
      for (const ElementOp op : {kPow, kAtan2}) {
        const Array out = RunOp(op, in);
        for (int64_t i = 0; i < out.size(); ++i) {
          const auto a = in[0].Get<double>(i);
          const auto b = in[1].Get<double>(i);
          const Real want = op == kPow ? std::pow(a, b) : std::atan2(a, b);
          ASSERT_LE(UlpError(dtype, out.Get<double>(i), want, std::fabs(want)), 1) << a << " " << b;
        }
      }
    });
  }
}

// NumPy's divmod: the quotient and the remainder.
template <typename T>
std::pair<T, T> DivMod(T a, T b) {
  T mod = std::fmod(a, b);
  if (b == 0) return {a / b, mod};
  T div = (a - mod) / b;
  if (mod == 0) {
    mod = std::copysign(T{0}, b);
  } else if ((b < 0) != (mod < 0)) {
    mod += b;
    div -= 1;
  }
  if (div == 0) return {std::copysign(T{0}, a / b), mod};
  return {std::floor(div) + (div - std::floor(div) > 0.5 ? 1 : 0), mod};
}

// Nothing for an op that is not exact arithmetic. `fused` rounds a multiply-add once.
template <typename T>
std::optional<T> FloatAnswer(ElementOp op, T a, T b, T c, bool fused) {
  const auto mul_add = [&](T x, T y, T z) { return fused ? std::fma(x, y, z) : x * y + z; };
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return std::fabs(a);
    case kSign: return std::isnan(a) ? a : (a > 0) - (a < 0);
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    case kFloorDivide: return DivMod(a, b).first;
    case kFloorMod: return DivMod(a, b).second;
    case kTruncateMod: return std::fmod(a, b);
    case kMaximum: return std::isnan(b) ? b : std::max(a, b);
    case kMinimum: return std::isnan(b) ? b : std::min(a, b);
    case kSquaredDifference: return (a - b) * (a - b);
    case kChain: return a == 0 ? 0 : a * b;
    case kEqual: return a == b;
    case kNotEqual: return a != b;
    case kLess: return a < b;
    case kLessEqual: return a <= b;
    case kPassIfGreater: return a > b ? c : 0;
    case kShareOfWinner: return a < b ? 0 : a == b ? c / 2 : c;
    case kMulAdd: return mul_add(a, b, c);
    case kMovingAverage: {
      const T average = mul_add(c, b - a, a);
      return std::fabs(average) < (sizeof(T) == 4 ? 0x1p-100 : 0x1p-900) ? 0 : average;
    }
    default: return std::nullopt;
  }
  // clang-format on
}

template <typename T>
void ExpectExactFloats(ElementOp op, DType dtype) {
  if (!FloatAnswer<T>(op, 1, 1, 1, false)) return;
  std::vector<Array> in = EdgeOperands(dtype, ArityOf(op));
  AddRandomFloats(in, 700);
  // Quotients within a rounding of an integer.
  for (int i = 1; i < 300 && in.size() == 2; ++i) {
    in[1].Push(static_cast<T>(0.1 * (i % 9 - 4.5)));
    in[0].Push(in[1].Get<T>(in[1].size() - 1) * static_cast<T>(i * i * (i % 50 - 25)));
  }
  ForEachTarget([&] {
    const Array out = RunOp(op, in);
    for (int64_t i = 0; i < out.size(); ++i) {
      const T a = in[0].Get<T>(i);
      const T b = in[1 % in.size()].Get<T>(i);
      const T c = in.back().Get<T>(i);
      const T got = out.Get<T>(i);
      ASSERT_TRUE(SameNumber(got, *FloatAnswer(op, a, b, c, true)) ||
                  SameNumber(got, *FloatAnswer(op, a, b, c, false)))
          << "op " << static_cast<int>(op) << " of " << a << ", " << b << ", " << c << ": " << got;
    }
  });
}

TEST(ElementLoops, FloatArithmeticIsExact) {
  for (int op = 0; op < kElementOpCount; ++op) {
    ExpectExactFloats<float>(static_cast<ElementOp>(op), kFloat32);
    ExpectExactFloats<double>(static_cast<ElementOp>(op), kFloat64);
  }
}

TEST(ElementLoops, OneOverATenthHasQuotientNine) {
  std::vector<Array> in(2, {kFloat32, {}});
  in[0].Push(1.0);
  in[1].Push(0.1);
  ForEachTarget([&] { EXPECT_EQ(RunOp(kFloorDivide, in).Get<float>(0), 9); });
}

uint64_t WrappingPower(uint64_t base, uint64_t exponent) {
  if (exponent == 0) return 1;
  return WrappingPower(base * base, exponent / 2) * (exponent % 2 == 1 ? base : 1);
}

// Before wrapping. Nothing for an op that takes no integers.
std::optional<Wide> IntegerAnswer(ElementOp op, Wide a, Wide b, Wide c, int bits) {
  const bool shifts_out = b < 0 || b >= bits;
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return a < 0 ? -a : a;
    case kSign: return (a > 0) - (a < 0);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
    case kDivide: return a / b;
    case kFloorDivide: return (a - (a % b + b) % b) / b;
    case kFloorMod: return (a % b + b) % b;
    case kTruncateMod: return a % b;
    case kMaximum: return std::max(a, b);
    case kMinimum: return std::min(a, b);
    case kPow: return b < 0 && a != 1 && a != -1 ? 0 : WrappingPower(a, b < 0 ? -b : b);
    case kSquaredDifference: return WrappingPower(a - b, 2);
    case kEqual: return a == b;
    case kNotEqual: return a != b;
    case kLess: return a < b;
    case kLessEqual: return a <= b;
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kShiftLeft: return shifts_out ? 0 : static_cast<uint64_t>(a) << b;
    case kShiftRight: return a >> (shifts_out ? 64 : b);
    case kPassIfGreater: return a > b ? c : 0;
    default: return std::nullopt;
  }
  // clang-format on
}

bool Divides(ElementOp op) { return op >= kDivide && op <= kTruncateMod; }

void ExpectExactIntegers(ElementOp op, DType dtype) {
  std::vector<Array> in = EdgeOperands(dtype, ArityOf(op));
  Array want{IsComparison(op) ? kBool : dtype, {}};
  for (int64_t i = 0; i < in[0].size(); ++i) {
    if (Divides(op) && in[1].Integer(i) == 0) in[1].bytes[i * SizeOf(dtype)] = std::byte{5};
    want.Push(
        static_cast<uint64_t>(*IntegerAnswer(op, in[0].Integer(i), in[1 % in.size()].Integer(i),
                                             in.back().Integer(i), 8 * SizeOf(dtype))));
  }
  ForEachTarget([&] {
    EXPECT_TRUE(RunOp(op, in).bytes == want.bytes) << static_cast<int>(op) << " " << NameOf(dtype);
  });
}

TEST(ElementLoops, IntegersWrapAndBoolsAreLogical) {
  for (int index = 0; index < kElementOpCount; ++index) {
    const auto op = static_cast<ElementOp>(index);
    for (const DType dtype : AllDTypes()) {
      if (IsFloat(dtype) || op == kSelect) continue;
      const bool logical = op == kMaximum || op == kMinimum || (op >= kEqual && op <= kXor);
      const bool taken = dtype == kBool ? logical : IntegerAnswer(op, 1, 1, 1, 8).has_value();
      ASSERT_EQ(FindElementLoop(op, dtype) != nullptr, taken) << index << " " << NameOf(dtype);
      if (taken) ExpectExactIntegers(op, dtype);
    }
  }
}

TEST(ElementLoops, AnIntegerDivisionByZeroIsRefused) {
  ForEachTarget([] {
    for (const ElementOp op : {kDivide, kFloorDivide, kFloorMod, kTruncateMod}) {
      for (const DType dtype : {kInt8, kUInt16, kInt32, kUInt64}) {
        EXPECT_FALSE(Guarded([&] { RunOp(op, EdgeOperands(dtype, 2)); }).ok());
      }
    }
  });
}

TEST(ElementLoops, SelectMovesBitsOfAnyDType) {
  for (const DType dtype : AllDTypes()) {
    const std::vector<Array> in = EdgeOperands(dtype, 2);
    Array condition{kBool, {}};
    Array want{dtype, {}};
    for (int64_t i = 0; i < in[0].size(); ++i) {
      condition.Push(i % 3 == 0);
      want.PushFrom(in[i % 3 == 0 ? 0 : 1], i);
    }
    ForEachTarget([&] {
      EXPECT_TRUE(RunOp(kSelect, {condition, in[0], in[1]}).bytes == want.bytes) << NameOf(dtype);
    });
  }
}

TEST(ElementLoops, AResultDoesNotDependOnItsNeighbours) {
  std::vector<Array> ordinary(2, {kFloat32, {}});
  std::vector<Array> mixed = ordinary;
  for (int i = 0; i < 200; ++i) {
    for (int k = 0; k < 2; ++k) {
      ordinary[k].Push(0.037 * i + k);
      mixed[k].Push(0.037 * i + k);
      mixed[k].Push(i % 2 == 0 ? kInf : -1e30);
    }
  }
  ForEachTarget([&] {
    for (const ElementOp op : {kExp, kExpm1, kLog, kLog1p, kSigmoid, kSin, kCos, kPow, kFloorMod}) {
      const Array alone = RunOp(op, ordinary);
      const Array beside = RunOp(op, mixed);
      for (int64_t i = 0; i < alone.size(); ++i) {
        ASSERT_EQ(alone.Get<float>(i), beside.Get<float>(2 * i)) << static_cast<int>(op);
      }
    }
  });
}

TEST(ElementLoops, AResultDoesNotDependOnTheWidthOfTheTile) {
  ForEachTarget([] {
    for (const ElementOp op : {kNeg, kSubtract, kMulAdd}) {
      std::vector<Array> in(ArityOf(op), {kFloat32, {}});
      AddRandomFloats(in, 300);
      const Array want = RunOp(op, in);
      for (const int64_t columns : {16, 32, 48, 64, 256}) {
        EXPECT_TRUE(RunLoop(FindElementLoop(op, kFloat32), kFloat32, in, columns).bytes ==
                    want.bytes);
      }
    }
  });
}

TEST(ElementLoops, ThoseThatTakeAnyWidthGiveTheSameBitsInATail) {
  ForEachTarget([&] {
    for (int code = 0; code < kElementOpCount; ++code) {
      const auto op = static_cast<ElementOp>(code);
      const ElementLoop loop = FindElementLoop(op, kFloat32);
      if (loop == nullptr || !TakesAnyWidth(op, kFloat32)) continue;
      std::vector<Array> in(ArityOf(op), {kFloat32, {}});
      AddRandomFloats(in, 150);
      const Array whole = RunOp(op, in);
      for (const int64_t columns : {1, 7, 75}) {
        const Array out = RunLoop(loop, kFloat32, in, columns);
        for (int64_t i = 0; i < out.size(); ++i)
          ASSERT_TRUE(SameNumber(out.Get<double>(i), whole.Get<double>(i))) << code;
      }
    }
  });
}

TEST(ElementLoops, RunInPlaceAndRepeatARow) {
  ForEachTarget([] {
    std::vector<int32_t> x(160, 7);
    std::vector<int32_t> row(80, 2);
    const Tile tile{reinterpret_cast<std::byte*>(x.data()), 320};
    const Tile repeated{reinterpret_cast<std::byte*>(row.data()), 0};
    FindElementLoop(kMultiply, kInt32)(tile, tile, repeated, {}, 2, 80);
    FindCastLoop(kInt32, kFloat32)(tile, tile, {}, {}, 2, 80);
    FindElementLoop(kAdd, kFloat32)(tile, tile, tile, {}, 2, 80);
    EXPECT_EQ(x, std::vector<int32_t>(160, std::bit_cast<int32_t>(28.0F)));
  });
}

Array CastInputs(DType dtype) {
  Array in = EdgeValues(dtype);
  for (int i = -200; i < 200; ++i) in.Push(i * 0.75);  // Whole rows that fit int32.
  // Ties of both 16-bit floats and their neighbours, subnormals and the overflow among them.
  for (const double scale : {1.0, 0x1p-14, 0x1p-16, 0x1p15, -0x1p127}) {
    for (const double tie : {0x1p-11, 0x3p-11, 0x1p-8, 0x3p-8, 0x1p-9, 1 - 0x1p-11, 1 - 0x1p-8}) {
      for (const double nudge : {-0x1p-23, 0.0, 0x1p-23}) in.Push(scale * (1 + tie + nudge));
    }
  }
  return in;
}

TEST(CastLoops, EveryPairConvertsAsConvertScalarDoes) {
  for (const DType from : AllDTypes()) {
    const Array in = CastInputs(from);
    for (const DType to : AllDTypes()) {
      Array want{to, {}};
      for (int64_t i = 0; i < in.size(); ++i) {
        if (IsFloat(from)) want.Push(in.Get<double>(i));
        if (from == kUInt64) want.Push(in.Get<uint64_t>(i));
        if (!IsFloat(from) && from != kUInt64) want.Push(in.Get<int64_t>(i));
      }
      ForEachTarget([&] {
        const Array got = RunLoop(FindCastLoop(from, to), to, {in});
        for (int64_t i = 0; i < in.size(); ++i) {
          ASSERT_TRUE(IsFloat(to) ? SameNumber(got.Get<double>(i), want.Get<double>(i))
                                  : std::memcmp(got.at(i), want.at(i), SizeOf(to)) == 0)
              << NameOf(from) << " " << in.Get<double>(i) << " to " << NameOf(to);
        }
      });
    }
  }
}

}  // namespace
}  // namespace flatgrad::kernels
