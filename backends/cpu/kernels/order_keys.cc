#include "backends/cpu/kernels/order_keys.h"

#include <algorithm>
#include <bit>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/order_keys.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

int64_t InfinityBits(DType dtype) {
  if (dtype == kFloat16) return 0x7C00;
  if (dtype == kBFloat16) return 0x7F80;
  return dtype == kFloat32 ? 0x7F80'0000 : 0x7FF0'0000'0000'0000;
}

// One formula serves every dtype of a width: a float's sign and magnitude become two's complement,
// and an unsigned integer has its top bit flipped.
template <typename K>
class Keys {
 public:
  using D = hn::ScalableTag<K>;
  using V = hn::Vec<D>;
  static constexpr int64_t kLanes = kLanesOf<K>;
  static constexpr K kLeast = std::numeric_limits<K>::min();
  static constexpr K kMost = std::numeric_limits<K>::max();

  HWY_INLINE Keys(KeyOrder order, const std::byte* x)
      : x_(reinterpret_cast<const K*>(x)),
        magnitude_(hn::Set(D(), IsFloat(order.dtype) ? kMost : K{-1})),
        infinity_(
            hn::Set(D(), IsFloat(order.dtype) ? static_cast<K>(InfinityBits(order.dtype)) : kMost)),
        flip_(hn::Set(D(), static_cast<K>((IsUnsigned(order.dtype) ? kLeast : 0) ^
                                          (order.descending ? -1 : 0)))),
        nan_(hn::Set(D(), order.nan_first ? kLeast : kMost)) {}

  // Of up to `count` elements from `at` on. Any further lanes hold the greatest key.
  HWY_INLINE V Load(int64_t at, int64_t count) const {
    if (count >= kLanes) return Of(hn::LoadU(D(), x_ + at));
    return hn::IfThenElse(hn::FirstN(D(), count), Of(LoadPartial(D(), x_ + at, count)),
                          hn::Set(D(), kMost));
  }

  static HWY_INLINE void Store(V keys, int64_t count, int64_t* to) {
    HWY_ALIGN K lanes[kLanes];
    hn::Store(keys, D(), lanes);
    for (int64_t i = 0; i < std::min(count, kLanes); ++i)
      to[i] = lanes[i];  // NOLINT(*signed-char*)
  }

 private:
  HWY_INLINE V Of(V bits) const {
    const V size = hn::And(bits, magnitude_);
    const V sign = hn::BroadcastSignBit(hn::AndNot(magnitude_, bits));
    return hn::IfThenElse(hn::Gt(size, infinity_), nan_,
                          hn::Xor(hn::Sub(hn::Xor(size, sign), sign), flip_));
  }

  const K* x_;
  V magnitude_;
  V infinity_;
  V flip_;
  V nan_;
};

template <typename K>
void Convert(KeyOrder order, const std::byte* x, int64_t count, int64_t* to) {
  const Keys<K> keys(order, x);
  for (int64_t at = 0; at < count; at += keys.kLanes) {
    keys.Store(keys.Load(at, count - at), count - at, to + at);
  }
}

template <typename K>
int64_t Least(KeyOrder order, const std::byte* x, int64_t count) {
  const Keys<K> keys(order, x);
  const hn::ScalableTag<K> d;
  auto even = hn::Set(d, keys.kMost);  // Two chains, since a minimum may take two cycles.
  auto odd = even;
  int64_t at = 0;
  for (; at + 2 * keys.kLanes <= count; at += 2 * keys.kLanes) {
    even = hn::Min(even, keys.Load(at, keys.kLanes));
    odd = hn::Min(odd, keys.Load(at + keys.kLanes, keys.kLanes));
  }
  for (; at < count; at += keys.kLanes) even = hn::Min(even, keys.Load(at, count - at));
  HWY_ALIGN K lanes[Keys<K>::kLanes];
  hn::Store(hn::Min(even, odd), d, lanes);
  K least = keys.kMost;
  for (const K lane : lanes) least = std::min(least, lane);
  return least;
}

template <typename K>
int64_t Find(KeyOrder order, const std::byte* x, int64_t count, int64_t bar) {
  const Keys<K> keys(order, x);
  const hn::ScalableTag<K> d;
  if (bar < keys.kLeast) return count;
  const auto limit = hn::Set(d, static_cast<K>(bar));
  for (int64_t at = 0; at < count; at += keys.kLanes) {
    const auto above = hn::Gt(keys.Load(at, count - at), limit);
    if (!hn::AllTrue(d, above)) return at + hn::FindFirstTrue(d, hn::Not(above));
  }
  return count;
}

template <typename K>
void LeastOfColumns(KeyOrder order, const std::byte* x, int64_t step, int64_t rows, int64_t columns,
                    bool last, int64_t* least_keys, int64_t* places) {
  const Keys<K> keys(order, x);
  const hn::ScalableTag<K> d;
  for (int64_t column = 0; column < columns; column += keys.kLanes) {
    auto least = keys.Load(column, columns - column);
    auto place = hn::Zero(d);
    for (int64_t row = 1; row < rows; ++row) {
      const auto key = keys.Load(row * step + column, columns - column);
      const auto wins = last ? hn::Not(hn::Gt(key, least)) : hn::Lt(key, least);
      place = hn::IfThenElse(wins, hn::Set(d, static_cast<K>(row)), place);
      least = hn::Min(least, key);
    }
    keys.Store(least, columns - column, least_keys + column);
    keys.Store(place, columns - column, places + column);
  }
}

template <typename K>
constexpr KeyLoops kLoopsOf = {Convert<K>, Least<K>, Find<K>, LeastOfColumns<K>};

const KeyLoops* KeyLoopsOf(DType dtype) {
  static constexpr KeyLoops kLoops[] = {kLoopsOf<int8_t>, kLoopsOf<int16_t>, kLoopsOf<int32_t>,
                                        kLoopsOf<int64_t>};
  return &kLoops[std::countr_zero(static_cast<unsigned>(SizeOf(dtype)))];
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(KeyLoopsOf);

const KeyLoops& FindKeyLoops(DType dtype) { return *HWY_DYNAMIC_DISPATCH(KeyLoopsOf)(dtype); }

}  // namespace flatgrad::kernels
#endif
