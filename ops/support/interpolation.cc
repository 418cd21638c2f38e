#include "ops/support/interpolation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace flatgrad::ops {
namespace {

// Multiplies before it divides, so that a coordinate that is a whole number comes out as one.
double SourceCoordinate(Mapping mapping, const ResizedAxis& axis, int64_t index) {
  const auto at = static_cast<double>(index);
  const auto from = static_cast<double>(axis.from);
  const double centre = (at + 0.5) * from / axis.width;
  switch (mapping) {
    case Mapping::kHalfPixel:
      return centre - 0.5;
    case Mapping::kHalfPixelSymmetric:
      return from / 2 * (1 - static_cast<double>(axis.to) / axis.width) + centre - 0.5;
    case Mapping::kPytorchHalfPixel:
      return axis.to > 1 ? centre - 0.5 : 0;
    case Mapping::kAlignCorners:
      return axis.to > 1 ? at * (from - 1) / (axis.width - 1) : 0;
    case Mapping::kAsymmetric:
      return at * from / axis.width;
    case Mapping::kHalfPixelForNearest:
      return centre;
    case Mapping::kCropAndResize:
      break;
  }
  const double span = (axis.roi_end - axis.roi_start) * (from - 1);
  return axis.roi_start * (from - 1) + (axis.to > 1 ? at * span / (axis.width - 1) : span / 2);
}

double Rounded(Rounding rounding, double position) {
  const double x = std::round(position * 0x1p26) * 0x1p-26;  // On an edge, but for rounding.
  switch (rounding) {
    case Rounding::kPreferFloor:
      return std::ceil(x - 0.5);
    case Rounding::kPreferCeil:
      return std::floor(x + 0.5);
    case Rounding::kFloor:
      return std::floor(x);
    case Rounding::kCeil:
      break;
  }
  return std::ceil(x);
}

// The triangle, or Keys' cubic, in factors so that its zeros are exact.
double FilterWeight(const Interpolation& how, double distance) {
  const double d = std::abs(distance);
  if (how.filter == Filter::kLinear) return std::max(1 - d, 0.0);
  if (d <= 1) return (d - 1) * ((how.cubic_a + 2) * d * d - d - 1);
  return d < 2 ? how.cubic_a * (d - 1) * (d - 2) * (d - 2) : 0;
}

// Taps beyond an edge fall on the edge's element.
void AppendFilterTaps(const Interpolation& how, const ResizedAxis& axis, double x,
                      primitives::SparseMatrix& matrix) {
  const double squeeze =
      how.antialias ? std::min(axis.width / static_cast<double>(axis.from), 1.0) : 1;
  const double reach = (how.filter == Filter::kLinear ? 1 : 2) / squeeze;
  const size_t first = matrix.columns.size();
  double total = 0;
  for (auto tap = static_cast<int64_t>(std::ceil(x - reach)); static_cast<double>(tap) < x + reach;
       ++tap) {
    const int64_t column = std::clamp<int64_t>(tap, 0, axis.from - 1);
    const double weight = FilterWeight(how, (static_cast<double>(tap) - x) * squeeze);
    if (weight == 0 || (how.exclude_outside && column != tap)) continue;
    if (matrix.columns.size() == first || matrix.columns.back() != column) {
      matrix.columns.push_back(column);
      matrix.weights.push_back(0);
    }
    matrix.weights.back() += weight;
    total += weight;
  }
  for (size_t entry = first; entry < matrix.weights.size(); ++entry) matrix.weights[entry] /= total;
}

}  // namespace

// Tries the convergents of its continued fraction, whose denominators at least double in two steps.
double MeantScale(double scale) {
  std::pair<double, double> last = {1, 0};
  std::pair<double, double> before = {0, 1};
  for (double rest = scale; last.second < 0x1p24 && std::isfinite(rest);) {
    const double whole = std::floor(rest);
    before = std::exchange(
        last, {whole * last.first + before.first, whole * last.second + before.second});
    const double fraction = last.first / last.second;
    if (static_cast<float>(fraction) == static_cast<float>(scale)) return fraction;
    rest = 1 / (rest - whole);
  }
  return scale;
}

bool IsExtrapolated(const Interpolation& how, const ResizedAxis& axis, int64_t index) {
  if (how.mapping != Mapping::kCropAndResize) return false;
  const double x = SourceCoordinate(how.mapping, axis, index);
  return std::isnan(x) || x < 0 || x > static_cast<double>(axis.from - 1);
}

primitives::SparseMatrix InterpolationMatrix(const Interpolation& how, const ResizedAxis& axis) {
  const Rounding rounding =
      how.rounding.value_or(axis.to < axis.from ? Rounding::kCeil : Rounding::kFloor);
  primitives::SparseMatrix matrix;
  for (int64_t index = 0; index < axis.to; ++index) {
    const double x =
        IsExtrapolated(how, axis, index) ? 0 : SourceCoordinate(how.mapping, axis, index);
    if (how.filter == Filter::kNearest) {
      const auto nearest = static_cast<int64_t>(Rounded(rounding, x));
      matrix.columns.push_back(std::clamp<int64_t>(nearest, 0, axis.from - 1));
      matrix.weights.push_back(1);
    } else {
      AppendFilterTaps(how, axis, x, matrix);
    }
    matrix.starts.push_back(std::ssize(matrix.columns));
  }
  return matrix;
}

primitives::SparseMatrix Transposed(const primitives::SparseMatrix& matrix, int64_t columns) {
  primitives::SparseMatrix result = matrix;
  result.starts.assign(columns + 1, 0);
  for (const int64_t column : matrix.columns) ++result.starts[column + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  std::vector<int64_t> next = result.starts;
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      const int64_t place = next[matrix.columns[entry]]++;
      result.columns[place] = row;
      result.weights[place] = matrix.weights[entry];
    }
  }
  return result;
}

}  // namespace flatgrad::ops
