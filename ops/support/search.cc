#include "ops/support/search.h"

#include <algorithm>

#include "ops/language/emit.h"
#include "ops/primitives/order.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// Known int64 keys that lie close together, as the numbers of categories do, index a table.
Expr FindInTable(Expr keys, Expr x) {
  constexpr uint64_t kPlacesPerKey = 8;
  constexpr uint64_t kFreePlaces = 4096;  // So many stay in the first-level cache.
  if (keys.dtype() != kInt64 || !keys.IsConstant()) return {};
  const Ints known = keys.ReadInts();
  const auto [low, high] = std::ranges::minmax(known);
  const uint64_t span = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  if (span > kPlacesPerKey * known.size() + kFreePlaces) return {};
  Ints table(span + 2, keys.size());  // The last place serves all that lie outside.
  for (int64_t i = 0; i < keys.size(); ++i) table[known[i] - low] = i;
  const Expr place = Minimum(Cast(x - IntConstant(x, low), kUInt64), static_cast<double>(span + 1));
  return Gather(IntsConstant(x, table), Cast(place, kInt64), 0);
}

}  // namespace

Expr Matches(Expr x, Expr key) { return Or(Equal(x, key), And(IsNan(x), IsNan(key))); }

Expr FindKeys(Expr keys, Expr x) {
  const int64_t count = keys.size();
  if (count == 0 || x.size() == 0) return Full(x, {kInt64, x.shape()}, 0);
  const DType common = Promote(keys.dtype(), x.dtype());
  const auto comparable = [&](Expr value) {
    value = Cast(StopGradient(value), common);
    return IsFloat(common) ? Widened(value) : Cast(value, kInt64);
  };
  keys = comparable(keys);
  x = comparable(x);
  if (const Expr found = FindInTable(keys, x)) return found;
  const Expr order = Reshape(RankLines(AroundAxis(keys, 0), count, /*largest=*/false), {count});
  const Expr sorted = Gather(keys, order, 0);
  const Expr passed = Emit(primitives::Bisect(), {ExpandDims(sorted, 0), Reshape(x, {1, -1})})[0];
  const Expr place = Reshape(passed, x.shape()) - 1;  // Before the first is the last.
  return Where(Matches(x, Gather(sorted, place, 0)), Gather(order, place, 0),
               static_cast<double>(count));
}

}  // namespace flatgrad::ops
