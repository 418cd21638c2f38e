#include "runtime/debug/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/random.h"

namespace flatgrad::debug {
namespace {

// Four at a time, since a trace has a thousand million. Their squares fit float64.
Summary SummariseFloats(const float* numbers, int64_t count) {
  using Floats = float __attribute__((vector_size(16)));
  using Counts = int32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(32)));
  Floats least = Floats{} + INFINITY;
  Floats most = -least;
  Counts zeros{};
  Counts finite{};
  Doubles squares{};
  for (int64_t at = 0; at < count; at += 4) {
    Floats x = Floats{} + NAN;
    if (at + 4 <= count) {
      std::memcpy(&x, numbers + at, sizeof x);
    } else {
      std::memcpy(&x, numbers + at, (count - at) * sizeof(float));
    }
    const Counts is_finite = x * 0 == 0;
    finite -= is_finite;
    zeros -= x == 0;
    least = (is_finite & (x < least)) != 0 ? x : least;
    most = (is_finite & (x > most)) != 0 ? x : most;
    const Doubles wide = __builtin_convertvector(is_finite != 0 ? x : Floats{}, Doubles);
    squares += wide * wide;
  }
  Summary summary{.least = INFINITY, .most = -INFINITY, .non_finite = count};
  for (int lane = 0; lane < 4; ++lane) {
    summary.least = std::min<double>(summary.least, least[lane]);
    summary.most = std::max<double>(summary.most, most[lane]);
    summary.norm += squares[lane];
    summary.zeros += zeros[lane];
    summary.non_finite -= finite[lane];
  }
  summary.norm = std::sqrt(summary.norm);
  return summary;
}

Summary SummarisePiece(const Tensor& tensor, int64_t start, int64_t count) {
  if (tensor.dtype() == kFloat32) return SummariseFloats(tensor.data<float>() + start, count);
  return Summarise(absl::MakeConstSpan(PieceAt(tensor, start).data<double>(), count));
}

}  // namespace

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
    const int64_t count = std::min(kPieceElements, tensor.size() - start);
    const Summary part = SummarisePiece(tensor, start, count);
    if (part.non_finite < count) {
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

Tensor Jittered(const Tensor& tensor, uint64_t key) {
  if (!HoldsFloats(tensor)) return tensor;
  const double size = IsHalf(tensor.dtype()) ? EpsilonOf(tensor.dtype()) : 4 * EpsilonOf(kFloat32);
  Tensor jittered = Tensor::Uninitialized(tensor.type());
  for (int64_t start = 0; start < tensor.size(); start += kPieceElements) {
    Numbers numbers = PieceAt(tensor, start).ToDoubles();
    for (int64_t index = 0; index < std::ssize(numbers); ++index) {
      // Toward zero, so that the largest number stays finite.
      numbers[index] *= 1 - 2 * size * RandomUnit(key, start + index);
    }
    const Tensor piece = Tensor::FromDoubles({tensor.dtype(), {std::ssize(numbers)}}, numbers);
    std::memcpy(jittered.mutable_data() + start * SizeOf(tensor.dtype()), piece.data(),
                piece.bytes());
  }
  return jittered;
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
