// Arithmetic on tiles of integers and bool, as plain loops that the compiler vectorises.
#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/element_tables.h"
#include "graph/scalar.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/element_integers.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// Unsigned, and too wide to be promoted to int, so that arithmetic on it wraps.
template <typename T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Ops whose bits do not depend on the sign. U is unsigned.
template <typename U>
struct Bits {
  using W = Wrapping<U>;

  static U Neg(U a) { return static_cast<U>(W{0} - a); }
  static U Add(U a, U b) { return static_cast<U>(W{a} + b); }
  static U Subtract(U a, U b) { return static_cast<U>(W{a} - b); }
  static U Multiply(U a, U b) { return static_cast<U>(W{a} * b); }
  static U SquaredDifference(U a, U b) { return Multiply(Subtract(a, b), Subtract(a, b)); }
  static U And(U a, U b) { return a & b; }
  static U Or(U a, U b) { return a | b; }
  static U Xor(U a, U b) { return a ^ b; }
  static U ShiftLeft(U a, U b) { return b < 8 * sizeof(U) ? static_cast<U>(W{a} << b) : 0; }

  static ElementLoop Find(ElementOp op) {
    using enum ElementOp;
    // clang-format off
    switch (op) {
      case kNeg: return PlainLoop<Neg>();
      case kAdd: return PlainLoop<Add>();
      case kSubtract: return PlainLoop<Subtract>();
      case kMultiply: return PlainLoop<Multiply>();
      case kSquaredDifference: return PlainLoop<SquaredDifference>();
      case kAnd: return PlainLoop<And>();
      case kOr: return PlainLoop<Or>();
      case kXor: return PlainLoop<Xor>();
      case kShiftLeft: return PlainLoop<ShiftLeft>();
      default: return nullptr;
    }
    // clang-format on
  }
};

template <typename T>
struct Integers {
  using U = std::make_unsigned_t<T>;

  static bool IsNegative(T a) { return std::is_signed_v<T> && static_cast<int64_t>(a) < 0; }
  static T Abs(T a) { return IsNegative(a) ? static_cast<T>(Bits<U>::Neg(a)) : a; }
  static T Sign(T a) { return static_cast<T>(int{a > 0} - int{IsNegative(a)}); }
  static T Maximum(T a, T b) { return a > b ? a : b; }
  static T Minimum(T a, T b) { return a < b ? a : b; }
  static T PassIfGreater(T a, T b, T c) { return a > b ? c : 0; }

  static T ShiftRight(T a, T b) {
    if (static_cast<U>(b) < 8 * sizeof(T)) return static_cast<T>(a >> b);
    return IsNegative(a) ? static_cast<T>(-1) : 0;
  }

  static T Pow(T base, T exponent) {
    if (IsNegative(exponent) && base != 1 && base != static_cast<T>(-1)) return 0;
    U result = 1;
    U square = base;
    for (U left = exponent; left != 0; left >>= 1) {
      if (left & 1) result = Bits<U>::Multiply(result, square);
      square = Bits<U>::Multiply(square, square);
    }
    return static_cast<T>(result);
  }

  // No CPU divides integer vectors. A float quotient with twice the bits truncates to the same.
  static T Divide(T a, T b) {
    if constexpr (sizeof(T) <= 2) {
      return static_cast<T>(static_cast<int32_t>(static_cast<float>(a) / static_cast<float>(b)));
    } else if constexpr (std::is_same_v<T, int32_t>) {
      // Dividing by 1 and negating keeps the smallest integer over -1 from overflowing.
      const U flip = b == -1 ? ~U{0} : 0;
      const auto divisor = static_cast<T>((b ^ flip) - flip);
      const auto quotient = static_cast<T>(static_cast<double>(a) / divisor);
      return static_cast<T>((quotient ^ flip) - flip);
    } else {
      return std::is_signed_v<T> && b == static_cast<T>(-1) ? Bits<U>::Neg(a) : a / b;
    }
  }
  static T TruncateMod(T a, T b) {
    return static_cast<T>(Bits<U>::Subtract(a, Bits<U>::Multiply(Divide(a, b), b)));
  }
  static bool RoundedUp(T remainder, T b) {
    return (remainder != 0) & IsNegative(static_cast<T>(remainder ^ b));
  }
  static T FloorDivide(T a, T b) {
    return static_cast<T>(Divide(a, b) - T{RoundedUp(TruncateMod(a, b), b)});
  }
  static T FloorMod(T a, T b) {
    const T remainder = TruncateMod(a, b);
    return static_cast<T>(remainder + (RoundedUp(remainder, b) ? b : 0));
  }

  template <auto kDivision>
  static HWY_INLINE void DivisionRow(int64_t columns, T* out, const T* a, const T* b) {
    U zeros = 0;
    for (int64_t i = 0; i < (columns & -kLanesOf<float>); ++i) zeros |= U{b[i] == 0};
    if (zeros != 0) ops::RefuseDivisionByZero();
    PlainRow<kDivision>(columns, out, a, b);
  }

  static ElementLoop Find(ElementOp op) {
    using enum ElementOp;
    // clang-format off
    switch (op) {
      case kAbs: return PlainLoop<Abs>();
      case kSign: return PlainLoop<Sign>();
      case kMaximum: return PlainLoop<Maximum>();
      case kMinimum: return PlainLoop<Minimum>();
      case kPassIfGreater: return PlainLoop<PassIfGreater>();
      case kShiftRight: return PlainLoop<ShiftRight>();
      case kPow: return PlainLoop<Pow>();
      case kDivide: return RowLoop<DivisionRow<Divide>>;
      case kTruncateMod: return RowLoop<DivisionRow<TruncateMod>>;
      case kFloorDivide: return RowLoop<DivisionRow<std::is_signed_v<T> ? FloorDivide : Divide>>;
      case kFloorMod: return RowLoop<DivisionRow<std::is_signed_v<T> ? FloorMod : TruncateMod>>;
      default: return Bits<U>::Find(op);
    }
    // clang-format on
  }
};

ElementLoop IntegerLoop(ElementOp op, DType dtype) {
  using enum ElementOp;
  return VisitDType(dtype, [op]<typename T>(T) -> ElementLoop {
    if constexpr (std::is_same_v<T, bool>) {
      const bool logical = op == kMaximum || op == kMinimum || (op >= kAnd && op <= kXor);
      return logical ? Integers<uint8_t>::Find(op) : nullptr;
    } else if constexpr (std::is_integral_v<T>) {
      RequireKept<T>();
      return Integers<T>::Find(op);
    } else {
      return nullptr;
    }
  });
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(IntegerLoop);

ElementLoop FindIntegerLoop(ElementOp op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(IntegerLoop)(op, dtype);
}

}  // namespace flatgrad::kernels
#endif
