#include "runtime/debug/numbers.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/random.h"

namespace flatgrad::debug {

Summary Summarise(absl::Span<const double> numbers) {
  Summary summary{.least = INFINITY, .most = -INFINITY};
  for (const double number : numbers) {
    if (!std::isfinite(number)) {
      ++summary.non_finite;
      continue;
    }
    summary.zeros += number == 0 ? 1 : 0;
    summary.least = std::min(summary.least, number);
    summary.most = std::max(summary.most, number);
  }
  if (summary.least > summary.most) summary.least = summary.most = 0;
  const double largest = summary.largest();
  if (largest == 0) return summary;
  double squares = 0;  // In units of the largest, so that they neither overflow nor vanish.
  for (const double number : numbers) {
    const double share = number / largest;
    if (std::isfinite(number)) squares += share * share;
  }
  summary.norm = largest * std::sqrt(squares);
  return summary;
}

Tensor PieceAt(const Tensor& tensor, int64_t start) {
  const int64_t count = std::min(kPieceElements, tensor.size() - start);
  return tensor.Reshaped({tensor.size()}).Rows(start, count).Cast(kFloat64);
}

Summary Summarise(const Tensor& tensor) {
  Summary whole;
  for (int64_t start = 0; start < tensor.size(); start += kPieceElements) {
    const Tensor piece = PieceAt(tensor, start);
    const Summary part = Summarise(absl::MakeConstSpan(piece.data<double>(), piece.size()));
    if (part.non_finite < piece.size()) {
      const bool is_first = whole.non_finite == start;
      whole.least = is_first ? part.least : std::min(whole.least, part.least);
      whole.most = is_first ? part.most : std::max(whole.most, part.most);
    }
    whole.norm = std::hypot(whole.norm, part.norm);
    whole.zeros += part.zeros;
    whole.non_finite += part.non_finite;
  }
  return whole;
}

double TypicalSize(absl::Span<const double> numbers) {
  constexpr size_t kSample = 512;
  Numbers sizes;
  const auto take = [&](double number) {
    if (number != 0 && std::isfinite(number)) sizes.push_back(std::fabs(number));
  };
  if (numbers.size() > kSample) {
    for (size_t draw = 0; draw < kSample; ++draw)
      take(numbers[RandomBits(0, draw) % numbers.size()]);
  }
  if (sizes.size() < kSample / 16) {  // The array is small or sparse.
    sizes.clear();
    for (const double number : numbers) take(number);
  }
  if (sizes.empty()) return 0;
  const auto middle = sizes.begin() + (std::ssize(sizes) - 1) / 2;
  std::nth_element(sizes.begin(), middle, sizes.end());
  return *middle;
}

double EpsilonOf(DType dtype) {
  if (IsHalf(dtype)) return dtype == kFloat16 ? 0x1p-10 : 0x1p-7;
  return dtype == kFloat32 ? 0x1p-23 : 0x1p-52;
}

double RandomWeight(uint64_t key, int64_t index) {
  const double unit = RandomUnit(key, index);
  return unit < 0.5 ? unit - 1 : unit;
}

Tensor Jittered(const Tensor& tensor, uint64_t key) {
  if (!HoldsFloats(tensor)) return tensor;
  const double size = IsHalf(tensor.dtype()) ? EpsilonOf(tensor.dtype()) : 4 * EpsilonOf(kFloat32);
  Numbers numbers = tensor.ToDoubles();
  for (int64_t index = 0; index < std::ssize(numbers); ++index) {
    // Toward zero, so that the largest number stays finite.
    numbers[index] *= 1 - 2 * size * RandomUnit(key, index);
  }
  return Tensor::FromDoubles(tensor.type(), numbers);
}

Ints PositionOf(int64_t flat_index, IntSpan shape) {
  Ints position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    position[axis] = flat_index % shape[axis];
    flat_index /= shape[axis];
  }
  return position;
}

std::string Shown(double number) { return std::isnan(number) ? "NaN" : absl::StrCat(number + 0.0); }

}  // namespace flatgrad::debug
