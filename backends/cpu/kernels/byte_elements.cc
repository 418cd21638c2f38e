#include "backends/cpu/kernels/byte_elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/byte_elements.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using ByteTag = hn::ScalableTag<uint8_t>;
using Bytes = hn::Vec<ByteTag>;
constexpr int64_t kByteLanes = kLanesOf<uint8_t>;

struct Quotients {
  HWY_INLINE Floats Steps(int64_t first, int64_t count) const {
    const Floats steps = hn::Div(LoadUpTo(FloatTag(), x + first, count), scale);
    return hn::IfThenElse(hn::Eq(steps, steps), steps, for_nan);
  }

  Floats scale;
  Floats for_nan;
  const float* x;
};

void Quantize(const float* x, float scale, Levels levels, uint8_t* y, int64_t count) {
  const FloatTag d;
  Rounder(levels).StoreRow(
      Quotients{hn::Set(d, scale), hn::Set(d, static_cast<float>(-levels.zero)), x}, y, count);
}

HWY_INLINE void LookUpRow(const uint8_t* x, const uint8_t* table, uint8_t* y, int64_t count) {
  [[maybe_unused]] const ByteTag d;
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vbmi")) {  // Each of its permutations reads half of the table.
    Bytes parts[4];
    for (int i = 0; i < 4; ++i) parts[i] = hn::LoadU(d, table + i * kByteLanes);
    for (int64_t i = 0; i < count; i += kByteLanes) {
      const Bytes index = LoadUpTo(d, x + i, count - i);
      Bytes lower = index;
      Bytes upper = index;
      asm("vpermi2b %2, %1, %0" : "+v"(lower.raw) : "v"(parts[0].raw), "v"(parts[1].raw));
      asm("vpermi2b %2, %1, %0" : "+v"(upper.raw) : "v"(parts[2].raw), "v"(parts[3].raw));
      StoreUpTo(hn::IfThenElse(hn::TestBit(index, hn::Set(d, kSignBit)), upper, lower), d, y + i,
                count - i);
    }
    return;
  }
#endif
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // 16 entries at a time. An index with its top bit set gives 0, and else only its last 4 count.
  for (int64_t i = 0; i < count; i += kByteLanes) {
    Bytes index = LoadUpTo(d, x + i, count - i);
    Bytes found = hn::Zero(d);
    for (int first = 0; first < 256; first += 16, index = hn::Sub(index, hn::Set(d, 16))) {
      found = hn::Or(found, hn::TableLookupBytesOr0(hn::LoadDup128(d, table + first),
                                                    hn::SaturatedAdd(index, hn::Set(d, 0x70))));
    }
    StoreUpTo(found, d, y + i, count - i);
  }
#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON
  // 64 entries at a time. An index past them leaves its lane as it is.
  for (int64_t i = 0; i < count; i += kByteLanes) {
    Bytes index = LoadUpTo(d, x + i, count - i);
    Bytes found = hn::Zero(d);
    for (int first = 0; first < 256; first += 64, index = hn::Sub(index, hn::Set(d, 64)))
      found = Bytes(vqtbx4q_u8(found.raw, vld1q_u8_x4(table + first), index.raw));
    StoreUpTo(found, d, y + i, count - i);
  }
#else
  for (int64_t i = 0; i < count; ++i) y[i] = table[x[i]];
#endif
}

void LookUp(const uint8_t* x, const uint8_t* table, uint8_t* y, ByteRows rows) {
  if (rows.step == rows.columns) rows = {1, rows.count * rows.columns};
  for (int64_t row = 0; row < rows.count; ++row)
    LookUpRow(x + row * rows.step, table, y + row * rows.step, rows.columns);
}

// One operand of a pair, less its zero point.
class Centred {
 public:
  // Under the exponent of 2^23, a byte is that float's last bits, so no conversion is needed.
  HWY_INLINE explicit Centred(const BytePair::Side& side)
      : bits_(hn::Set(Unsigned(), 0x4B000000U | (side.is_signed ? kSignBit : 0U))),
        zero_(hn::Set(FloatTag(), 0x1p23F + static_cast<float>(side.zero + 128 * side.is_signed))) {
  }

  HWY_INLINE Floats Load(const uint8_t* from, int64_t count) const {
    const auto words =
        hn::PromoteTo(Unsigned(), LoadUpTo(hn::Rebind<uint8_t, FloatTag>(), from, count));
    return hn::Sub(hn::BitCast(FloatTag(), hn::Xor(words, bits_)), zero_);
  }

 private:
  using Unsigned = hn::RebindToUnsigned<FloatTag>;

  hn::Vec<Unsigned> bits_;
  Floats zero_;
};

template <bool kMultiplies>
struct Combined {
  HWY_INLINE Floats Steps(int64_t first, int64_t count) const {
    const Floats right = hn::Mul(b_side.Load(b + first, count), b_factor);
    const Floats left = a_side.Load(a + first, count);
    return kMultiplies ? hn::Mul(left, right) : hn::MulAdd(left, a_factor, right);
  }

  Centred a_side;
  Centred b_side;
  Floats a_factor;
  Floats b_factor;
  const uint8_t* a;
  const uint8_t* b;
};

template <bool kMultiplies>
HWY_INLINE void CombineRows(const BytePair& pair, const uint8_t* a, const uint8_t* b,
                            int64_t b_step, uint8_t* y, ByteRows rows) {
  const FloatTag d;
  const Rounder rounder(pair.levels);
  Combined<kMultiplies> source = {Centred(pair.a),
                                  Centred(pair.b),
                                  hn::Set(d, pair.a.factor),
                                  hn::Set(d, (kMultiplies ? pair.a.factor : 1) * pair.b.factor),
                                  a,
                                  b};
  for (int64_t row = 0; row < rows.count; ++row) {
    source.a = a + row * rows.step;
    source.b = b + row * b_step;
    rounder.StoreRow(source, y + row * rows.step, rows.columns);
  }
}

void Combine(const BytePair& pair, const uint8_t* a, const uint8_t* b, int64_t b_step, uint8_t* y,
             ByteRows rows) {
  if (rows.step == rows.columns && b_step == rows.columns) rows = {1, rows.count * rows.columns};
  pair.multiplies ? CombineRows<true>(pair, a, b, b_step, y, rows)
                  : CombineRows<false>(pair, a, b, b_step, y, rows);
}

void WindowMax(const primitives::Window& given, int64_t channels, bool is_signed, const uint8_t* x,
               uint8_t* y, primitives::Interval pixels) {
  const ByteTag d;
  const Bytes flip = hn::Set(d, is_signed ? kSignBit : 0);
  const primitives::Window window = given;  // No store can change a copy.
  const auto& [depth, height, width] = window.axes;
  for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
    const int64_t row = pixel / width.output % height.output;
    const int64_t plane = pixel / width.output / height.output % depth.output;
    const uint8_t* image = x + pixel / window.outputs() * window.inputs() * channels;
    const primitives::Interval planes = depth.TapsInside(plane);
    const primitives::Interval rows = height.TapsInside(row);
    for (int64_t column = pixel % width.output; column < width.output && pixel < pixels.end;
         ++column, ++pixel) {
      const primitives::Interval columns = width.TapsInside(column);
      for (int64_t c = 0; c < channels; c += kByteLanes) {
        Bytes most = hn::Zero(d);
        for (int64_t i = planes.begin; i < planes.end; ++i) {
          for (int64_t j = rows.begin; j < rows.end; ++j) {
            const int64_t line = depth.InputAt(plane, i) * height.input + height.InputAt(row, j);
            for (int64_t k = columns.begin; k < columns.end; ++k) {
              const uint8_t* from =
                  image + (line * width.input + width.InputAt(column, k)) * channels;
              most = hn::Max(most, hn::Xor(LoadUpTo(d, from + c, channels - c), flip));
            }
          }
        }
        StoreUpTo(hn::Xor(most, flip), d, y + pixel * channels + c, channels - c);
      }
    }
  }
}

const ByteElementLoops* NativeByteElementLoops() {
  static constexpr ByteElementLoops kLoops = {Quantize, LookUp, Combine, WindowMax};
  return &kLoops;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(NativeByteElementLoops);

const ByteElementLoops& FindByteElementLoops() {
  return *HWY_DYNAMIC_DISPATCH(NativeByteElementLoops)();
}

}  // namespace flatgrad::kernels
#endif
