#include "flatgrad/graph/formats/pictures/picture.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "flatgrad/graph/formats/pictures/decoders.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kJpegMagic = "\xFF\xD8\xFF";
constexpr absl::string_view kPngMagic = "\x89PNG\r\n\x1A\n";

// How to read the stored picture so that it is upright.
struct Orientation {
  bool transposed = false;
  bool last_row_first = false;  // Both of the stored picture.
  bool last_column_first = false;
};

Orientation OrientationOf(absl::string_view exif) {
  if (exif.empty()) return {};
  const std::string marker = absl::StrCat(absl::string_view("Exif\0\0", 6), exif);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(marker.data()), marker.size()),
      exif_data_unref);
  if (data == nullptr) return {};
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return {};
  const int code = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  const auto among = [code](std::initializer_list<int> codes) {
    return std::ranges::count(codes, code) > 0;
  };
  return {among({5, 6, 7, 8}), among({3, 4, 6, 7}), among({2, 3, 7, 8})};
}

// The stored places along one axis that make a new one, and their shares.
struct Taps {
  int64_t first;
  std::vector<float> weights;
};

std::vector<Taps> TriangleFilter(int64_t stored, int64_t wanted, bool reversed) {
  const double step = static_cast<double>(stored) / static_cast<double>(wanted);
  const double radius = std::max(step, 1.0);
  std::vector<Taps> filter(wanted);
  for (int64_t place = 0; place < wanted; ++place) {
    const double centre = (static_cast<double>(place) + 0.5) * step;
    Taps& taps = filter[reversed ? wanted - 1 - place : place];
    taps.first = std::max<int64_t>(std::lround(centre - radius), 0);
    const int64_t end = std::min<int64_t>(std::lround(centre + radius), stored);
    float sum = 0;
    for (int64_t at = taps.first; at < end; ++at) {
      const double distance = std::abs(static_cast<double>(at) + 0.5 - centre) / radius;
      sum += taps.weights.emplace_back(std::max(1 - distance, 0.0));
    }
    for (float& weight : taps.weights) weight /= sum;
  }
  return filter;
}

void BlendRows(const Picture& stored, const Taps& taps, std::vector<float>& line) {
  std::ranges::fill(line, 0);
  const uint8_t* __restrict row = &stored.pixels[taps.first * line.size()];
  float* __restrict sums = line.data();
  const size_t count = line.size();
  for (const float weight : taps.weights) {
    for (size_t at = 0; at < count; ++at) sums[at] += weight * static_cast<float>(row[at]);
    row += count;
  }
}

// Blends the columns of `line` into one pixel of `channels`.
void BlendColumns(const float* line, int64_t stored_channels, const Taps& taps, int64_t channels,
                  uint8_t* pixel) {
  const int64_t next = stored_channels / 3;  // 0 for grey, which serves for each colour.
  float red = 0;
  float green = 0;
  float blue = 0;
  line += taps.first * stored_channels;
  for (const float weight : taps.weights) {
    red += weight * line[0];
    green += weight * line[next];
    blue += weight * line[2 * next];
    line += stored_channels;
  }
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): no value is negative.
  const auto rounded = [](float value) { return static_cast<uint8_t>(value + 0.5F); };
  if (channels == 1) {
    pixel[0] = rounded(0.299F * red + 0.587F * green + 0.114F * blue);  // ITU-R BT.601.
    return;
  }
  pixel[0] = rounded(red);
  pixel[1] = rounded(green);
  pixel[2] = rounded(blue);
}

Picture Fitted(const Picture& stored, const Orientation& turn, const PictureSize& size) {
  const std::vector<Taps> rows = TriangleFilter(
      stored.size.height, turn.transposed ? size.width : size.height, turn.last_row_first);
  const std::vector<Taps> columns = TriangleFilter(
      stored.size.width, turn.transposed ? size.height : size.width, turn.last_column_first);
  const int64_t row_stride = size.channels * (turn.transposed ? 1 : size.width);
  const int64_t column_stride = size.channels * (turn.transposed ? size.width : 1);
  Picture fitted{size, std::vector<uint8_t>(size.bytes())};
  std::vector<float> line(stored.size.width * stored.size.channels);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    BlendRows(stored, rows[row], line);
    for (int64_t column = 0; column < std::ssize(columns); ++column) {
      BlendColumns(line.data(), stored.size.channels, columns[column], size.channels,
                   &fitted.pixels[row * row_stride + column * column_stride]);
    }
  }
  return fitted;
}

}  // namespace

void CheckPictureSize(int64_t height, int64_t width) {
  Require(height * width <= kMaxPicturePixels, "the picture has ", width, " by ", height,
          " pixels, and the limit is ", kMaxPicturePixels / 1'000'000, " million. Shrink it.");
}

bool LooksLikePicture(absl::string_view bytes) {
  return absl::StartsWith(bytes, kJpegMagic) || absl::StartsWith(bytes, kPngMagic);
}

Picture ReadPicture(absl::string_view bytes, const PictureSize& size) {
  Require(LooksLikePicture(bytes), "it is not a JPEG or PNG picture.");
  // Twice the size, so that our filter and not the decoder's decides how the result looks.
  const StoredPicture stored = absl::StartsWith(bytes, kPngMagic)
                                   ? DecodePng(bytes)
                                   : DecodeJpeg(bytes, 2 * std::max(size.height, size.width));
  return Fitted(stored.picture, OrientationOf(stored.exif), size);
}

}  // namespace flatgrad
