#include "io/data/pictures/resample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "absl/types/span.h"

namespace flatgrad {
namespace {

double Sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

// Keys's cubic with a = -1/2, of a distance below 2.
double Cubic(double x) {
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
}

struct Kernel {
  double radius;
  double (*weight)(double distance);  // Within the radius.
};

// In Filter's order.
constexpr Kernel kKernels[] = {
    {0.5, [](double) { return 1.0; }},
    {3, [](double x) { return Sinc(x) * Sinc(x / 3); }},
    {1, [](double x) { return 1 - x; }},
    {2, Cubic},
    {0.5, [](double) { return 1.0; }},
    {1, [](double x) { return Sinc(x) * (0.54 + 0.46 * std::cos(std::numbers::pi * x)); }},
};

// The stored places along one axis that make a new one, and their shares.
struct Taps {
  int64_t first = 0;
  std::vector<float> weights;
};

bool ChangesNothing(const Axis& axis) {
  return axis.extent == static_cast<double>(axis.resized) && axis.count == axis.resized &&
         !axis.reversed;
}

std::vector<Taps> TapsOf(const Axis& axis, Filter filter) {
  const Kernel& kernel = kKernels[static_cast<int>(filter)];
  const double step = axis.extent / static_cast<double>(axis.resized);
  const double widening = filter == Filter::kNearest ? 1 : std::max(step, 1.0);
  const double radius = kernel.radius * widening;
  std::vector<Taps> all(axis.count);
  // Summed step by step as in Pillow, since rounding decides which of two equally near is nearest.
  double next = (static_cast<double>(axis.first) + 0.5) * step;
  for (int64_t index = 0; index < axis.count; ++index) {
    const double centre = axis.reversed ? axis.extent - next : next;
    next += step;
    if (axis.first + index < 0 || axis.first + index >= axis.resized) continue;
    Taps& taps = all[index];
    taps.first = std::clamp<int64_t>(std::lround(centre - radius), 0, axis.stored - 1);
    const int64_t end =
        std::clamp<int64_t>(std::lround(centre + radius), taps.first + 1, axis.stored);
    taps.weights.reserve(end - taps.first);
    float sum = 0;
    for (int64_t at = taps.first; at < end; ++at) {
      const double middle = std::min(static_cast<double>(at) + 0.5, axis.extent);
      const double share = std::min(axis.extent - static_cast<double>(at), 1.0);
      sum += taps.weights.emplace_back(share * kernel.weight(std::abs(middle - centre) / widening));
    }
    for (float& weight : taps.weights) weight /= sum;
  }
  return all;
}

template <typename Level>
void Round(absl::Span<const float> values, Level* __restrict levels) {
  constexpr int kFull = std::numeric_limits<Level>::max();
  for (size_t at = 0; at < values.size(); ++at) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): what is negative becomes 0 anyway.
    levels[at] = std::min(std::max(static_cast<int>(values[at] + 0.5F), 0), kFull);
  }
}

template <typename Level>
std::vector<Level> BlendRows(const std::vector<Level>& levels, int64_t row_levels,
                             absl::Span<const Taps> rows) {
  std::vector<Level> blended(rows.size() * row_levels);
  std::vector<float> line(row_levels);
  for (size_t index = 0; index < rows.size(); ++index) {
    std::ranges::fill(line, 0);
    const Level* __restrict row = &levels[rows[index].first * row_levels];
    float* __restrict sums = line.data();
    for (const float weight : rows[index].weights) {
      for (int64_t at = 0; at < row_levels; ++at) sums[at] += weight * static_cast<float>(row[at]);
      row += row_levels;
    }
    Round(line, &blended[index * row_levels]);
  }
  return blended;
}

// Three channels and a spare lane, which spills into the next pixel.
using Colour [[gnu::vector_size(4 * sizeof(float))]] = float;

template <typename Pixel, int64_t kChannels>
void BlendLine(const float* line, absl::Span<const Taps> columns, float* sums) {
  for (const Taps& taps : columns) {
    const float* from = line + taps.first * kChannels;
    Pixel sum{};
    for (const float weight : taps.weights) {
      Pixel pixel;
      std::memcpy(&pixel, from, sizeof pixel);
      sum += weight * pixel;
      from += kChannels;
    }
    std::memcpy(sums, &sum, sizeof sum);
    sums += kChannels;
  }
}

template <typename Level>
std::vector<Level> BlendColumns(const std::vector<Level>& levels, const PictureSize& size,
                                absl::Span<const Taps> columns) {
  const int64_t before = size.width * size.channels;
  const int64_t after = std::ssize(columns) * size.channels;
  const auto blend = size.channels == 1 ? BlendLine<float, 1> : BlendLine<Colour, 3>;
  std::vector<Level> blended(size.height * after);
  std::vector<float> line(before + 1);
  std::vector<float> sums(after + 1);
  for (int64_t row = 0; row < size.height; ++row) {
    std::copy_n(&levels[row * before], before, line.begin());
    blend(line.data(), columns, sums.data());
    Round(absl::MakeConstSpan(sums).first(after), &blended[row * after]);
  }
  return blended;
}

}  // namespace

Picture Resample(const Picture& picture, const Axis& rows, const Axis& columns, Filter filter,
                 bool rows_first) {
  if (ChangesNothing(rows) && ChangesNothing(columns)) return picture;
  const PictureSize& from = picture.size;
  const PictureSize to{rows.count, columns.count, from.channels};
  // A thin strip would grow far larger in between than it is before or after.
  const int64_t between = rows_first ? to.height * from.width : from.height * to.width;
  if (between > 16 * std::max(from.levels(), to.levels())) rows_first = !rows_first;
  const std::vector<Taps> row_taps = TapsOf(rows, filter);
  const std::vector<Taps> column_taps = TapsOf(columns, filter);
  const auto blend = [&](const auto& levels) -> Picture {
    if (!rows_first) {
      return {to,
              BlendRows(BlendColumns(levels, from, column_taps), to.width * to.channels, row_taps)};
    }
    return {to, BlendColumns(BlendRows(levels, from.width * from.channels, row_taps),
                             {to.height, from.width, from.channels}, column_taps)};
  };
  return std::visit(blend, picture.levels);
}

}  // namespace flatgrad
