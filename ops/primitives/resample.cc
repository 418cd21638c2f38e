#include "ops/primitives/resample.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace flatgrad::primitives {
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

// The distance from which a filter's weight is 0.
double RadiusOf(Filter filter) {
  constexpr double kRadii[] = {0, 1, 2, 0, 3, 5, 1.5, 2};
  return kRadii[static_cast<int>(filter)];
}

// Each has exact zeros, so that an element that is not finite reaches no further than it must.
double FilterWeight(const Interpolation& how, double distance) {
  const double d = std::abs(distance);
  const double radius = RadiusOf(how.filter);
  if (d >= radius) return 0;
  switch (how.filter) {
    case Filter::kLinear:
      return 1 - d;
    case Filter::kCubic:  // Keys'.
      return d <= 1 ? (d - 1) * ((how.cubic_a + 2) * d * d - d - 1)
                    : how.cubic_a * (d - 1) * (d - 2) * (d - 2);
    case Filter::kGaussian:
      return std::exp(-2 * d * d);
    case Filter::kMitchell:
      return (d < 1 ? (21 * d - 36) * d * d + 16 : (8 - 7 * d) * (d - 2) * (d - 2)) / 18;
    default:
      break;
  }
  if (d == std::floor(d)) return d == 0 ? 1 : 0;
  const double angle = std::numbers::pi * d;
  return radius * std::sin(angle) * std::sin(angle / radius) / (angle * angle);
}

// Where element `index` of the result begins, if it is the mean of what it covers.
double EdgeOf(Mapping mapping, const ResizedAxis& axis, int64_t index) {
  const int64_t less = mapping == Mapping::kAlignCorners && axis.to > 1 && axis.from > 1 ? 1 : 0;
  return static_cast<double>(index) * static_cast<double>(axis.from - less) /
         static_cast<double>(axis.to - less);
}

double ReadCoordinate(const Interpolation& how, const ResizedAxis& axis, int64_t index) {
  return IsExtrapolated(how, axis, index) ? 0 : SourceCoordinate(how.mapping, axis, index);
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

int64_t NearestSource(const Interpolation& how, const ResizedAxis& axis, int64_t index) {
  const Rounding rounding =
      how.rounding.value_or(axis.to < axis.from ? Rounding::kCeil : Rounding::kFloor);
  const auto nearest = static_cast<int64_t>(Rounded(rounding, ReadCoordinate(how, axis, index)));
  return std::clamp<int64_t>(nearest, 0, axis.from - 1);
}

// Taps beyond an edge fall on the edge's element.
void ForEachSource(const Interpolation& how, const ResizedAxis& axis, int64_t index,
                   absl::FunctionRef<void(int64_t, double)> visit) {
  const double x = ReadCoordinate(how, axis, index);
  const double squeeze =
      how.antialias ? std::min(axis.width / static_cast<double>(axis.from), 1.0) : 1;
  const bool covers = how.filter == Filter::kArea;
  const double reach = RadiusOf(how.filter) / squeeze;
  const double low = covers ? EdgeOf(how.mapping, axis, index) : x - reach;
  const double high = covers ? EdgeOf(how.mapping, axis, index + 1) : x + reach;
  const auto first = static_cast<int64_t>(covers ? std::floor(low) : std::ceil(low));
  const auto end = static_cast<int64_t>(std::ceil(high));
  const auto source_of = [&](int64_t tap) { return std::clamp<int64_t>(tap, 0, axis.from - 1); };
  const auto weight_of = [&](int64_t tap) {
    if (how.exclude_outside && source_of(tap) != tap) return 0.0;
    const auto at = static_cast<double>(tap);
    return covers ? std::min(high, at + 1) - std::max(low, at)
                  : FilterWeight(how, (at - x) * squeeze);
  };
  double total = 0;
  for (int64_t tap = first; tap < end; ++tap) total += weight_of(tap);
  double weight = 0;
  for (int64_t tap = first; tap < end; ++tap) {
    weight += weight_of(tap);
    if (weight == 0 || (tap + 1 < end && source_of(tap + 1) == source_of(tap))) continue;
    visit(source_of(tap), std::exchange(weight, 0) / total);
  }
}

Resample Resample::From(const Attrs& attrs) {
  const Ints flags = attrs.at("flags").AsInts();
  const Ints sizes = attrs.at("sizes").AsInts();
  const std::vector<double> numbers = attrs.at("numbers").AsFloats();
  return {{static_cast<Filter>(flags[0]), static_cast<Mapping>(flags[1]), std::nullopt, numbers[0],
           flags[2] != 0, flags[3] != 0},
          {2, sizes[0], sizes[1], numbers[1], numbers[2], numbers[3]},
          attrs.at("transposed").AsBool()};
}

Attrs Resample::Parameters() const {
  return {{"flags", Ints{static_cast<int>(how.filter), static_cast<int>(how.mapping), how.antialias,
                         how.exclude_outside}},
          {"sizes", Ints{axis.from, axis.to}},
          {"numbers", std::vector{how.cubic_a, axis.width, axis.roi_start, axis.roi_end}},
          {"transposed", transposed}};
}

void Resample::Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
  const Lines lines = Lines::Of(arrays.input_types[0]);
  const int64_t inner = lines.inner;
  const int64_t size = arrays.output_types[0].shape[2];
  VisitFloat(lines.dtype, [&]<typename T>(T) {
    for (int64_t slab = 0; slab < lines.outer; ++slab) {
      T* const y = arrays.output<T>(0) + slab * size * inner;
      std::fill(y + begin * inner, y + (transposed ? size : end) * inner, T{0});
    }
    for (int64_t index = begin; index < end; ++index) {
      ForEachSource(how, axis, index, [&](int64_t source, double weight) {
        for (int64_t slab = 0; slab < lines.outer; ++slab) {
          const T* x =
              arrays.input<T>(0) + (slab * lines.size + (transposed ? index : source)) * inner;
          T* y = arrays.output<T>(0) + (slab * size + (transposed ? source : index)) * inner;
          for (int64_t i = 0; i < inner; ++i) y[i] += static_cast<T>(weight) * x[i];
        }
      });
    }
  });
}

}  // namespace flatgrad::primitives
