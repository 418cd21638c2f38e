#include "io/data/pictures/picture.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "base/refusal.h"
#include "io/data/pictures/decoders.h"
#include "io/data/pictures/resample.h"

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
  if (entry == nullptr || entry->size < 2) return {};
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  // The standard says 16 bits, and some cameras write 32.
  const int64_t code = entry->format == EXIF_FORMAT_LONG && entry->size >= 4
                           ? exif_get_long(entry->data, order)
                           : exif_get_short(entry->data, order);
  const auto among = [code](std::initializer_list<int64_t> codes) {
    return std::ranges::count(codes, code) > 0;
  };
  return {among({5, 6, 7, 8}), among({3, 4, 6, 7}), among({2, 3, 7, 8})};
}

PictureSize Upright(const StoredPicture& stored, const Orientation& turn) {
  return turn.transposed ? PictureSize{stored.width, stored.height}
                         : PictureSize{stored.height, stored.width};
}

// The size of the whole upright picture before `wanted` is cut from it.
PictureSize Resized(const PictureSize& upright, const PictureSize& wanted, const Framing& framing) {
  const int64_t height = framing.height > 0 ? framing.height : wanted.height;
  const int64_t width = framing.width > 0 ? framing.width : wanted.width;
  if (framing.resizing == Resizing::kStretch) return {height, width};
  return framing.resizing == Resizing::kCover ? Covering(upright, height, width) : upright;
}

// How the stored picture's rows, or its columns, become the wanted ones.
Axis AxisOf(const StoredPicture& stored, const Orientation& turn, const PictureSize& wanted,
            const Framing& framing, bool of_rows) {
  const auto stored_side = of_rows ? &PictureSize::height : &PictureSize::width;
  const auto side = of_rows != turn.transposed ? &PictureSize::height : &PictureSize::width;
  const int64_t resized = Resized(Upright(stored, turn), wanted, framing).*side;
  const double margin = static_cast<double>(resized - wanted.*side) / 2;
  return {.stored = stored.picture.size.*stored_side,
          .extent = static_cast<double>(of_rows ? stored.height : stored.width) / stored.shrink,
          .resized = resized,
          .first = std::llrint(framing.margin_to_even ? margin : std::floor(margin)),
          .count = wanted.*side,
          .reversed = of_rows ? turn.last_row_first : turn.last_column_first};
}

// From a picture of the same size or, if `transposed`, of that size on its side.
template <typename Level>
Picture Arranged(const PictureSize& from, const std::vector<Level>& levels, bool transposed,
                 const PictureSize& size) {
  if (!transposed && from.channels == size.channels) return {size, levels};
  const int64_t next = from.channels / 3;  // 0 for grey, which serves for each colour.
  std::vector<Level> arranged(size.levels());
  Level* to = arranged.data();
  for (int64_t row = 0; row < size.height; ++row) {
    for (int64_t column = 0; column < size.width; ++column) {
      const int64_t at = transposed ? column * size.height + row : row * size.width + column;
      const Level* pixel = &levels[at * from.channels];
      if (size.channels == 1) {  // ITU-R BT.601.
        *to++ = (299 * pixel[0] + 587 * pixel[next] + 114 * pixel[2 * next] + 500) / 1000;
        continue;
      }
      for (int64_t channel = 0; channel < 3; ++channel) *to++ = pixel[channel * next];
    }
  }
  return {size, std::move(arranged)};
}

StoredPicture Decode(absl::string_view bytes, ShrinkChooser most_shrink) {
  Require(LooksLikePicture(bytes), "it is not a JPEG or PNG picture.");
  return absl::StartsWith(bytes, kPngMagic) ? DecodePng(bytes) : DecodeJpeg(bytes, most_shrink);
}

}  // namespace

void CheckPictureSize(int64_t height, int64_t width) {
  Require(height * width <= kMaxPicturePixels, "the picture has ", width, " by ", height,
          " pixels, and the limit is ", kMaxPicturePixels / 1'000'000, " million. Shrink it.");
}

bool LooksLikePicture(absl::string_view bytes) {
  return absl::StartsWith(bytes, kJpegMagic) || absl::StartsWith(bytes, kPngMagic);
}

bool HasSixteenBits(absl::string_view bytes) {
  constexpr size_t kDepthAt = 24;  // In the IHDR chunk, which comes first.
  return absl::StartsWith(bytes, kPngMagic) && bytes.size() > kDepthAt && bytes[kDepthAt] == 16;
}

Picture ReadPicture(absl::string_view bytes, const PictureSize& size, const Framing& framing) {
  const StoredPicture stored = Decode(bytes, [&](const StoredPicture& header) {
    if (framing.filter == Filter::kNearest || framing.filter == Filter::kBox) return 1.0;
    const PictureSize upright = Upright(header, OrientationOf(header.exif));
    const PictureSize resized = Resized(upright, size, framing);
    // Twice the size, so that our filter and not the decoder's decides how the result looks.
    return static_cast<double>(
               std::min(upright.height / resized.height, upright.width / resized.width)) /
           2;
  });
  const Orientation turn = OrientationOf(stored.exif);
  // Pillow resizes the upright picture's width first, which shows where a filter overshoots.
  const Picture framed =
      Resample(stored.picture, AxisOf(stored, turn, size, framing, /*of_rows=*/true),
               AxisOf(stored, turn, size, framing, /*of_rows=*/false), framing.filter,
               /*rows_first=*/turn.transposed);
  return std::visit(
      [&](const auto& levels) { return Arranged(framed.size, levels, turn.transposed, size); },
      framed.levels);
}

PictureSize UprightSize(absl::string_view bytes) {
  const StoredPicture stored = Decode(bytes, [](const StoredPicture&) { return HUGE_VAL; });
  return Upright(stored, OrientationOf(stored.exif));
}

PictureSize Covering(const PictureSize& size, int64_t height, int64_t width) {
  if (height * size.width >= width * size.height)
    return {height, height * size.width / size.height};
  return {width * size.height / size.width, width};
}

}  // namespace flatgrad
