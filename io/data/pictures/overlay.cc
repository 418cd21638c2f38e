#include "io/data/pictures/overlay.h"

#include <png.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/memory.h"
#include "base/refusal.h"
#include "io/data/pictures/decoders.h"

namespace flatgrad {
namespace {

constexpr int64_t kLeastSide = 224;  // A smaller picture is enlarged.
constexpr int64_t kGap = 4;          // Pixels between two pictures.
// From the least weight to the greatest. It gets ever lighter, and so reads without colour too.
constexpr float kRamp[][3] = {
    {40, 10, 110}, {150, 30, 130}, {235, 70, 50}, {252, 165, 10}, {255, 250, 130}};

// One number for each pixel.
struct Plane {
  int64_t height;
  int64_t width;
  std::vector<float> numbers;

  // Between the centres of its pixels, at a share of its height and width.
  float At(double down, double across) const {
    const auto place = [](double share, int64_t size) {
      const double at =
          std::clamp(share * static_cast<double>(size) - 0.5, 0.0, static_cast<double>(size - 1));
      const auto first = static_cast<int64_t>(at);
      return std::tuple(first, std::min(first + 1, size - 1),
                        static_cast<float>(at - std::floor(at)));
    };
    const auto [top, bottom, y] = place(down, height);
    const auto [left, right, x] = place(across, width);
    return std::lerp(std::lerp(numbers[top * width + left], numbers[top * width + right], x),
                     std::lerp(numbers[bottom * width + left], numbers[bottom * width + right], x),
                     y);
  }
};

// The sum over the channels of one of `array`'s pictures.
Plane PlaneOf(const Tensor& array, int64_t picture) {
  const Tensor one = array.Rows(picture, 1).Cast(kFloat32);
  const int axis = array.rank() == 3 ? -1 : ChannelAxisOf(array.shape()).value_or(1);
  Plane plane{array.shape()[axis == 1 ? 2 : 1], array.shape()[axis == 1 ? 3 : 2]};
  const int64_t pixels = plane.height * plane.width;
  const int64_t channels = one.size() / pixels;
  plane.numbers.resize(pixels);
  for (int64_t at = 0; at < one.size(); ++at) {
    const float number = one.data<float>()[at];
    if (std::isfinite(number)) plane.numbers[axis == 1 ? at % pixels : at / channels] += number;
  }
  return plane;
}

Plane GreyOf(Plane plane) {
  const auto [least, most] = std::ranges::minmax(plane.numbers);
  for (float& number : plane.numbers)
    number = most > least ? (number - least) / (most - least) : 0.5F;
  return plane;
}

// From 0 to 1. The top hundredth is cut off, since a few pixels would leave all others dark.
Plane HeatOf(Plane plane) {
  for (float& number : plane.numbers) number = std::fabs(number);
  std::vector<float> sorted = plane.numbers;
  const auto top = sorted.end() - 1 - std::ssize(sorted) / 100;
  std::nth_element(sorted.begin(), top, sorted.end());
  const float full = *top > 0 ? *top : std::ranges::max(sorted);
  for (float& number : plane.numbers) number = full > 0 ? std::min(number / full, 1.0F) : 0;
  return plane;
}

void Paint(float grey, float heat, uint8_t* pixel) {
  constexpr int kLast = std::size(kRamp) - 1;
  const int low = std::min(static_cast<int>(heat * kLast), kLast - 1);
  const float cover = 0.75F * std::sqrt(heat);
  for (int channel = 0; channel < 3; ++channel) {
    const float colour = std::lerp(kRamp[low][channel], kRamp[low + 1][channel],
                                   heat * kLast - static_cast<float>(low));
    pixel[channel] = static_cast<uint8_t>(std::lerp(220 * grey, colour, cover));
  }
}

std::string Encoded(const std::vector<uint8_t>& levels, int64_t height, int64_t width) {
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = static_cast<png_uint_32>(width),
                     .height = static_cast<png_uint_32>(height),
                     .format = PNG_FORMAT_RGB,
                     .flags = PNG_IMAGE_FLAG_FAST};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, levels.data(), 0, nullptr) == 0) {
    Refuse("cannot write the picture: ", image.message);
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace

std::optional<int> ChannelAxisOf(IntSpan shape) {
  if (ElementCount(shape) == 0) return std::nullopt;
  if (shape.size() == 3) return -1;
  if (shape.size() != 4) return std::nullopt;
  return shape[3] < shape[1] && shape[3] <= 4 ? 3 : 1;
}

std::string OverlaysAsPng(const Tensor& pictures, const Tensor& maps) {
  const int64_t count = pictures.shape()[0];
  const Plane first = PlaneOf(pictures, 0);
  const int64_t zoom = DivideRoundingUp(kLeastSide, std::max(first.height, first.width));
  const int64_t height = zoom * first.height;
  const int64_t width = zoom * first.width;
  const auto across = static_cast<int64_t>(std::ceil(std::sqrt(count)));
  const int64_t all_width = across * (width + kGap) - kGap;
  const int64_t all_height = DivideRoundingUp(count, across) * (height + kGap) - kGap;
  CheckPictureSize(all_height, all_width);
  std::vector<uint8_t> levels(3 * all_height * all_width, 255);
  for (int64_t picture = 0; picture < count; ++picture) {
    const Plane grey = GreyOf(PlaneOf(pictures, picture));
    const Plane heat = HeatOf(PlaneOf(maps, picture));
    const int64_t corner =
        picture / across * (height + kGap) * all_width + picture % across * (width + kGap);
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t column = 0; column < width; ++column) {
        Paint(grey.numbers[row / zoom * grey.width + column / zoom],
              heat.At((static_cast<double>(row) + 0.5) / static_cast<double>(height),
                      (static_cast<double>(column) + 0.5) / static_cast<double>(width)),
              &levels[3 * (corner + row * all_width + column)]);
      }
    }
  }
  return Encoded(levels, all_height, all_width);
}

}  // namespace flatgrad
