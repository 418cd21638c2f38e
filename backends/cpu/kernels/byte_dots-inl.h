// The dot products of bytes, which Highway 1.0.3 lacks. Each adds a few products to every int32
// lane, exactly. A lane of either operand holds kDepth neighbours along the depth, and the right
// ones lie in memory as signed bytes.

#if defined(FLATGRAD_BYTE_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_DOTS_INL_H_
#undef FLATGRAD_BYTE_DOTS_INL_H_
#else
#define FLATGRAD_BYTE_DOTS_INL_H_
#endif

#include <cstdint>

#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

#if HWY_ARCH_X86
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
#include <sys/auxv.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

using WordTag = hn::ScalableTag<int32_t>;
using Words = hn::Vec<WordTag>;
inline constexpr int64_t kWordLanes = kLanesOf<int32_t>;

// Sums that are whole in their 32 bits, over any depth that a kernel takes at once.
struct WordSums {
  static constexpr int64_t kLongestRun = INT32_MAX;
  static HWY_INLINE Words Total(Words sums) { return sums; }
};

// For any CPU: both operands are widened to 16 bits. x86's older product of bytes would saturate.
struct WideDot : WordSums {
  using Left = uint16_t;
  static constexpr int kDepth = 2;
  static constexpr int32_t kOnes = 0x00010001;

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE Words LoadRight(const int8_t* from) {
    return hn::Set(WordTag(), from[1] * 65536 | static_cast<uint16_t>(from[0]));
  }
#else
  static HWY_INLINE Words LoadRight(const int8_t* from) {
    const hn::ScalableTag<int16_t> wide;
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, decltype(wide)>(), from);
    return hn::BitCast(WordTag(), hn::PromoteTo(wide, bytes));
  }
#endif

  static HWY_INLINE Words Add(Words sums, Words left, Words right) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // As one statement, or GCC makes all of a tile's products first and runs out of registers.
    auto raw = sums.raw;
    decltype(raw) products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(raw), "=&v"(products)
        : "v"(left.raw), "v"(right.raw));
    return Words{raw};
#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON
    const int16x8_t a = vreinterpretq_s16_s32(left.raw);
    const int16x8_t b = vreinterpretq_s16_s32(right.raw);
    const int32x4_t lower = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    return hn::Add(sums, Words(vpaddq_s32(lower, vmull_high_s16(a, b))));
#else
    const auto first = hn::Mul(hn::And(left, hn::Set(WordTag(), 0xFFFF)),
                               hn::ShiftRight<16>(hn::ShiftLeft<16>(right)));
    const auto second = hn::Mul(hn::ShiftRight<16>(left), hn::ShiftRight<16>(right));
    return hn::Add(sums, hn::Add(first, second));
#endif
  }
};

// VNNI and Arm's dot product. They are assembly, so that they need no target of their own; ask
// HasByteDot first.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

struct ByteDot : WordSums {
  using Left = uint8_t;
  static constexpr int kDepth = 4;
  static constexpr int32_t kOnes = 0x01010101;

  static HWY_INLINE Words LoadRight(const int8_t* from) {
    return hn::BitCast(WordTag(), hn::LoadU(hn::ScalableTag<int8_t>(), from));
  }
  static HWY_INLINE Words Add(Words sums, Words left, Words right) {
    auto raw = sums.raw;
#if HWY_TARGET <= HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(left.raw), "v"(right.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(left.raw), "x"(right.raw));
#endif
    return Words{raw};
  }
};

// x86's older product of bytes, which cannot saturate if the left ones are below 16. Each half of a
// lane has a sum of its own, which holds 16 such products with bytes from -127 to 127.
struct NibbleDot {
  static constexpr int64_t kLongestRun = 32;

  static HWY_INLINE Words Add(Words sums, Words left, Words right) {
    auto raw = sums.raw;
    decltype(raw) products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(raw), "=&v"(products)
        : "v"(left.raw), "v"(right.raw));
    return Words{raw};
  }
  static HWY_INLINE Words Total(Words sums) {
    auto raw = sums.raw;
    asm("vpmaddwd %1, %0, %0" : "+v"(raw) : "v"(hn::Set(WordTag(), WideDot::kOnes).raw));
    return Words{raw};
  }
};

inline bool HasByteDot() {
  if (HWY_TARGET <= HWY_AVX3) return __builtin_cpu_supports("avx512vnni");
  // Older compilers have no name for AVX-VNNI.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4 & 1) != 0;
}

#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON && defined(__linux__)

struct ByteDot : WordSums {
  using Left = int8_t;
  static constexpr int kDepth = 4;
  static constexpr int32_t kOnes = 0x01010101;

  static HWY_INLINE Words LoadRight(const int8_t* from) {
    return hn::BitCast(WordTag(), hn::LoadU(hn::ScalableTag<int8_t>(), from));
  }
  static HWY_INLINE Words Add(Words sums, Words left, Words right) {
#ifdef __ARM_FEATURE_DOTPROD
    return Words(
        vdotq_s32(sums.raw, vreinterpretq_s8_s32(left.raw), vreinterpretq_s8_s32(right.raw)));
#else
    asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums.raw)
        : "w"(left.raw), "w"(right.raw));
    return sums;
#endif
  }
};

inline bool HasByteDot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

#else

using ByteDot = WideDot;
inline bool HasByteDot() { return false; }

#endif

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
