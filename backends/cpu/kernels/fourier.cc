#include "backends/cpu/kernels/fourier.h"

#include <algorithm>

#include "backends/cpu/kernels/copy.h"
#include "base/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/fourier.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = kLanesOf<float>;
constexpr int64_t kNumber = 2 * kLanes;  // Floats: a vector of real parts, and one of the others.

struct Complex {
  // On Arm, GCC could not inline the vectors' constructors into an implicit one.
  HWY_INLINE Complex() : Complex(hn::Zero(D()), hn::Zero(D())) {}
  HWY_INLINE Complex(V real_part, V imaginary_part) : real(real_part), imaginary(imaginary_part) {}

  V real;
  V imaginary;
};

HWY_INLINE Complex Load(const float* numbers, int64_t index) {
  return {hn::Load(D(), numbers + index * kNumber),
          hn::Load(D(), numbers + index * kNumber + kLanes)};
}
HWY_INLINE void Store(const Complex& z, float* numbers, int64_t index) {
  hn::Store(z.real, D(), numbers + index * kNumber);
  hn::Store(z.imaginary, D(), numbers + index * kNumber + kLanes);
}
HWY_INLINE Complex Broadcast(std::complex<float> z) {
  return {hn::Set(D(), z.real()), hn::Set(D(), z.imag())};
}
HWY_INLINE Complex Plus(const Complex& a, const Complex& b) {
  return {hn::Add(a.real, b.real), hn::Add(a.imaginary, b.imaginary)};
}
HWY_INLINE Complex Minus(const Complex& a, const Complex& b) {
  return {hn::Sub(a.real, b.real), hn::Sub(a.imaginary, b.imaginary)};
}
HWY_INLINE Complex Times(const Complex& a, const Complex& b) {
  return {hn::NegMulAdd(a.imaginary, b.imaginary, hn::Mul(a.real, b.real)),
          hn::MulAdd(a.imaginary, b.real, hn::Mul(a.real, b.imaginary))};
}
// a + factor * b, and a + i * factor * b.
HWY_INLINE Complex PlusScaled(const Complex& a, V factor, const Complex& b) {
  return {hn::MulAdd(factor, b.real, a.real), hn::MulAdd(factor, b.imaginary, a.imaginary)};
}
HWY_INLINE Complex PlusTurned(const Complex& a, V factor, const Complex& b) {
  return {hn::NegMulAdd(factor, b.imaginary, a.real), hn::MulAdd(factor, b.real, a.imaginary)};
}

// The transform of kRadix numbers, whose roots of unity are `roots`.
template <int kRadix>
HWY_INLINE void Butterfly(const Complex* x, const Complex* roots, Complex* y) {
  if constexpr (kRadix == 2) {
    y[0] = Plus(x[0], x[1]);
    y[1] = Minus(x[0], x[1]);
  } else if constexpr (kRadix == 4) {
    const Complex even = Plus(x[0], x[2]);
    const Complex odd = Plus(x[1], x[3]);
    y[0] = Plus(even, odd);
    y[2] = Minus(even, odd);
    y[1] = PlusTurned(Minus(x[0], x[2]), roots[1].imaginary, Minus(x[1], x[3]));
    y[3] = PlusTurned(Minus(x[0], x[2]), roots[3].imaginary, Minus(x[1], x[3]));
  } else {  // Numbers j and -j share a cosine, and so do results k and -k.
    y[0] = x[0];
    for (int j = 1; j <= kRadix / 2; ++j) y[0] = Plus(y[0], Plus(x[j], x[kRadix - j]));
    for (int k = 1; k <= kRadix / 2; ++k) {
      Complex cosines = x[0];
      Complex sines = {hn::Zero(D()), hn::Zero(D())};
      for (int j = 1; j <= kRadix / 2; ++j) {
        const Complex& root = roots[j * k % kRadix];
        cosines = PlusScaled(cosines, root.real, Plus(x[j], x[kRadix - j]));
        sines = PlusTurned(sines, root.imaginary, Minus(x[j], x[kRadix - j]));
      }
      y[k] = Plus(cosines, sines);
      y[kRadix - k] = Minus(cosines, sines);
    }
  }
}

// One pass of Stockham's method, which leaves the results in order. It splits each of `count`
// interleaved transforms of `length` into kRadix shorter ones.
template <int kRadix>
void Split(const Fourier& plan, int64_t length, int64_t count, const float* from, float* to) {
  const int64_t shorter = length / kRadix;
  const int64_t step = plan.how.length / length;
  Complex roots[kRadix];
  for (int k = 0; k < kRadix; ++k) roots[k] = Broadcast(plan.roots[k * shorter * step]);
  for (int64_t place = 0; place < shorter; ++place) {
    Complex twiddles[kRadix];
    for (int k = 1; k < kRadix; ++k) twiddles[k] = Broadcast(plan.roots[k * place * step]);
    for (int64_t which = 0; which < count; ++which) {
      Complex x[kRadix];
      Complex y[kRadix];
      for (int j = 0; j < kRadix; ++j) x[j] = Load(from, (place + j * shorter) * count + which);
      Butterfly<kRadix>(x, roots, y);
      for (int k = 0; k < kRadix; ++k) {
        Store(k == 0 || place == 0 ? y[k] : Times(y[k], twiddles[k]), to,
              (place * kRadix + k) * count + which);
      }
    }
  }
}

// z is the transform of the even elements plus i times that of the odd ones, and each of those is
// symmetric.
void JoinHalves(const Fourier& plan, const float* z, float* y) {
  const int64_t half = plan.how.length / 2;
  const V scale = hn::Set(D(), 0.5F);
  for (int64_t k = 0; k < std::min(half, plan.how.kept); ++k) {
    const Complex own = Load(z, k);
    const Complex mirror = Load(z, k == 0 ? 0 : half - k);
    const Complex even = {hn::Mul(scale, hn::Add(own.real, mirror.real)),
                          hn::Mul(scale, hn::Sub(own.imaginary, mirror.imaginary))};
    const Complex odd = Times({hn::Mul(scale, hn::Add(own.imaginary, mirror.imaginary)),
                               hn::Mul(scale, hn::Sub(mirror.real, own.real))},
                              Broadcast(plan.roots[k]));
    Store(Plus(even, odd), y, k);
    if (k + half < plan.how.kept) Store(Minus(even, odd), y, k + half);
  }
}

void TransformRows(const Fourier& plan, int64_t begin, int64_t end, const float* x, float* y,
                   std::byte* scratch) {
  const CopyLoop copy = FindCopyLoop(sizeof(float));
  const auto bytes = [](float* floats) { return reinterpret_cast<std::byte*>(floats); };
  const int64_t whole = plan.halves ? plan.how.length / 2 : plan.how.length;
  const int64_t in = plan.shape[1] * plan.shape[2];
  const int64_t in_step = plan.halves || plan.shape[2] == 2 ? kLanes : kNumber;
  const int64_t out = plan.how.kept * plan.how.parts;
  for (int64_t row = begin; row < end; row += kLanes) {
    const int64_t rows = std::min(kLanes, end - row);
    auto* from = reinterpret_cast<float*>(scratch);
    auto* to = reinterpret_cast<float*>(scratch + plan.ScratchBytes() / 2);
    if (rows * in < whole * kNumber) std::fill_n(from, whole * kNumber, 0.0F);
    copy(bytes(from), {in_step, 1}, reinterpret_cast<const std::byte*>(x + row * in), {1, in}, in,
         rows);
    for (int64_t length = whole, radix = 0; length > 1; length /= radix, std::swap(from, to)) {
      radix = length % 4 == 0   ? 4
              : length % 2 == 0 ? 2
              : length % 3 == 0 ? 3
              : length % 5 == 0 ? 5
                                : 7;
      constexpr decltype(&Split<2>) kSplits[] = {Split<2>, Split<3>, Split<4>,
                                                 Split<5>, nullptr,  Split<7>};
      kSplits[radix - 2](plan, length, whole / length, from, to);
    }
    if (plan.halves) JoinHalves(plan, std::exchange(from, to), to);
    copy(bytes(y + row * out), {out, 1}, bytes(from), {1, kNumber / plan.how.parts}, rows, out);
  }
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(TransformRows);

namespace {

constexpr int64_t kMostLanes = 16;

}  // namespace

Fourier::Fourier(const primitives::Fourier& primitive, const Shape& input)
    : how(primitive),
      shape(input),
      halves(input[2] == 1 && how.length % 2 == 0),
      roots(how.length) {
  for (int64_t i = 0; i < how.length; ++i) {
    roots[i] = primitives::RootOfUnity(how.inverse ? i : how.length - i, how.length);
  }
}

// Two arrays, which the passes take turns to write. Some spare numbers keep them out of each
// other's cache sets.
int64_t Fourier::ScratchBytes() const {
  return 2 * (how.length + 5) * 2 * kMostLanes * int64_t{sizeof(float)};
}

void Fourier::Run(const float* x, float* y, const Workers& workers) const {
  constexpr int64_t kPartNumbers = 256;  // Of each row, which take some microseconds.
  workers.ForRanges(shape[0], kMostLanes * DivideRoundingUp(kPartNumbers, how.length),
                    [&](int64_t begin, int64_t end, std::byte* scratch) {
                      HWY_DYNAMIC_DISPATCH(TransformRows)(*this, begin, end, x, y, scratch);
                    });
}

}  // namespace flatgrad::kernels
#endif
