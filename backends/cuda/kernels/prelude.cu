// What all kernels share. `Index` and the formulas of element_formulas.inc come before it. NVRTC
// has no headers, so types and conversions are spelled out.
#define KERNEL extern "C" __global__ void __launch_bounds__(256)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int kThreads = 256;  // In every block.
using Int64 = long long;
using UInt64 = unsigned long long;

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;
template <typename T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;

// Arguments

template <int kCount>
struct __align__(8) Words {
  unsigned at[kCount];
};

template <typename T>
DEVICE T Word(const unsigned* at) {
  return *reinterpret_cast<const T*>(at);
}

// Divides what is not negative. In 32 bits that is a multiplication, by Granlund and Montgomery.
struct Divisor {
  Index value;
  unsigned magic;
  unsigned shift;

  DEVICE Index Into(Index x) const {
    if constexpr (sizeof(Index) == 8) return x / value;
    return (__umulhi(x, magic) + x) >> shift;
  }
  // Gives the remainder, and leaves the quotient.
  DEVICE Index Peel(Index& x) const {
    const Index whole = x;
    x = Into(x);
    return whole - x * value;
  }
};

template <typename T>
DEVICE T Least(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
DEVICE T Most(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
DEVICE T Infinity() {
  return __int_as_float(0x7f800000);
}

// Casts, as graph/scalar.h defines them

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

// The float whose last bit also says whether any was lost, so that rounding it again does no harm.
DEVICE float RoundedToOdd(double x) {
  const float nearest = x;
  if (nearest == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs(nearest) > fabs(x) ? 1 : 0)) | 1);
}

template <typename To, typename From>
DEVICE To Cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, Half>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return Cast<To>(wide);
  } else if constexpr (kSame<From, BFloat>) {
    return Cast<To>(__uint_as_float(unsigned{x.bits} << 16));
  } else if constexpr ((kSame<To, Half> || kSame<To, BFloat>)&&!kSame<From, float>) {
    return Cast<To>(RoundedToOdd(static_cast<double>(x)));
  } else if constexpr (kSame<To, Half>) {
    Half narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
  } else if constexpr (kSame<To, BFloat>) {
    const unsigned bits = __float_as_uint(x);
    return {
        static_cast<unsigned short>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (kSame<To, bool>) {
    return x != 0;
  } else if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    constexpr bool kSigned = To(-1) < To(1);
    constexpr To kMost = ~0ull >> (64 - 8 * sizeof(To) + kSigned);
    constexpr To kLeast = kSigned ? ~kMost : 0;
    if (x >= static_cast<From>(kMost)) return kMost;
    if (x <= static_cast<From>(kLeast)) return kLeast;
    return x == x ? static_cast<To>(x) : 0;
  } else {
    return static_cast<To>(x);
  }
}

// Element ops, as Floats::kAdd(a, b) and Integers::kAdd(a, b)

#define FLOAT_OP(name, formula)                      \
  template <typename T>                              \
  DEVICE T name(T a, T b = T(), T c = T()) {         \
    [[maybe_unused]] const int bits = 8 * sizeof(T); \
    return formula;                                  \
  }
#define INTEGER_OP(name, formula)                                          \
  template <typename Narrow>                                               \
  DEVICE Narrow name(Narrow x, Narrow y = Narrow(), Narrow z = Narrow()) { \
    using T = decltype(x + 0ll);                                           \
    [[maybe_unused]] const T a = x, b = y, c = z;                          \
    [[maybe_unused]] const int bits = 8 * sizeof(Narrow);                  \
    return static_cast<Narrow>(formula);                                   \
  }
namespace Floats {
FLATGRAD_ORDER_FORMULAS(FLOAT_OP)
FLATGRAD_FLOAT_FORMULAS(FLOAT_OP)
}  // namespace Floats
namespace Integers {
FLATGRAD_ORDER_FORMULAS(INTEGER_OP)
FLATGRAD_INTEGER_FORMULAS(INTEGER_OP)
}  // namespace Integers

// Neighbouring elements, which move in one instruction if their address is a multiple of their size

template <typename T, int kWidth>
struct __align__(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  T at[kWidth];
};

template <int kWidth, typename T>
DEVICE Pack<T, kWidth> Load(const T* from) {
  return *reinterpret_cast<const Pack<T, kWidth>*>(from);
}
template <typename T, int kWidth>
DEVICE void Store(T* to, const Pack<T, kWidth>& pack) {
  *reinterpret_cast<Pack<T, kWidth>*>(to) = pack;
}
template <int kWidth, typename T>
DEVICE Pack<T, kWidth> Gather(const T* from, Index stride) {
  Pack<T, kWidth> pack;
  UNROLL for (int j = 0; j < kWidth; ++j) pack.at[j] = from[j * stride];
  return pack;
}
template <typename T, int kWidth>
DEVICE void Scatter(T* to, Index stride, const Pack<T, kWidth>& pack) {
  UNROLL for (int j = 0; j < kWidth; ++j) to[j * stride] = pack.at[j];
}

// Work that a block's threads share

template <typename T>
DEVICE T* Shared() {
  extern __shared__ __align__(16) char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// Combines, in a fixed order, the values of the threads that lie kFrom apart in each run of kTo.
// All threads of the block call it, and each gets its own group's result.
template <int kFrom, int kTo, typename T, typename Combine>
DEVICE T Fold(T value, Combine combine) {
  UNROLL for (int step = kFrom; step < kTo && step < 32; step *= 2) {
    value = combine(value, static_cast<T>(__shfl_xor_sync(0xffffffff, +value, step)));
  }
  constexpr int kStride = kFrom < 32 ? 32 : kFrom;
  if constexpr (kTo > kStride) {
    T* const values = Shared<T>();
    __syncthreads();  // An earlier call may still be reading.
    values[threadIdx.x] = value;
    __syncthreads();
    const T* const first = values + threadIdx.x / kTo * kTo + threadIdx.x % kStride;
    value = *first;
    UNROLL for (int step = kStride; step < kTo; step += kStride) value =
        combine(value, first[step]);
  }
  return value;
}

template <int kLanes, typename T>
DEVICE T SumOf(T value) {
  return Fold<1, kLanes>(value, [](T a, T b) { return a + b; });
}
