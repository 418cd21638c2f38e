#include <png.h>

#include <bit>
#include <csetjmp>
#include <limits>

#include "io/data/pictures/decoders.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

template <typename Level>
void LayOverWhite(PictureSize& size, std::vector<Level>& levels) {
  constexpr uint32_t kFull = std::numeric_limits<Level>::max();
  const int64_t colours = --size.channels;
  const Level* from = levels.data();
  Level* to = levels.data();
  for (int64_t at = 0; at < size.height * size.width; ++at, from += colours + 1) {
    const uint32_t alpha = from[colours];
    for (int channel = 0; channel < colours; ++channel) {
      *to++ = (from[channel] * alpha + kFull * (kFull - alpha) + kFull / 2) / kFull;
    }
  }
  levels.resize(size.levels());
}

// Not libpng's simplified interface, which applies gamma: that brightens 16-bit pictures, where
// other training tools take the stored values.
class Decoder {
 public:
  explicit Decoder(absl::string_view bytes)
      : unread_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail, [](auto, auto) {})),
        info_(png_create_info_struct(png_)) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  StoredPicture Decode() {
    if (info_ == nullptr) throw std::bad_alloc();
    int passes = 0;
    Call([&] {
      png_set_read_fn(png_, this, Read);
      // Some encoders state a smaller window than they use.
      png_set_option(png_, PNG_MAXIMUM_INFLATE_WINDOW, PNG_OPTION_ON);
      png_read_info(png_, info_);
      png_set_expand(png_);
      if (std::endian::native == std::endian::little) png_set_swap(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const PictureSize size{png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                           png_get_channels(png_, info_)};
    CheckPictureSize(size.height, size.width);
    StoredPicture stored{.picture = png_get_bit_depth(png_, info_) == 16
                                        ? Pixels<uint16_t>(size, passes)
                                        : Pixels<uint8_t>(size, passes),
                         .height = size.height,
                         .width = size.width};
    // The orientation may follow the pixels. A file that is damaged only after them is of use.
    Guarded([&] { Call([&] { png_read_end(png_, info_); }); }).IgnoreError();
    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &exif_size, &exif) != 0)
      stored.exif.assign(exif, exif + exif_size);
    return stored;
  }

 private:
  template <typename Level>
  Picture Pixels(PictureSize size, int passes) {
    std::vector<Level> levels(size.levels());
    Call([&] {
      for (int64_t row = 0; row < passes * size.height; ++row) {
        Level* first = &levels[row % size.height * size.width * size.channels];
        png_read_row(png_, reinterpret_cast<png_bytep>(first), nullptr);
      }
    });
    if (size.channels % 2 == 0) LayOverWhite(size, levels);
    return {size, std::move(levels)};
  }

  [[noreturn]] static void Fail(png_structp png, png_const_charp message) {
    auto& self = *static_cast<Decoder*>(png_get_error_ptr(png));
    absl::string_view(message).copy(self.message_, sizeof self.message_ - 1);
    png_longjmp(png, 1);
  }

  static void Read(png_structp png, png_bytep to, size_t size) {
    absl::string_view& unread = static_cast<Decoder*>(png_get_io_ptr(png))->unread_;
    if (size > unread.size()) png_error(png, "it is cut short");
    std::memcpy(to, unread.data(), size);
    unread.remove_prefix(size);
  }

  // `work` must own nothing, since a failure skips its destructors.
  void Call(absl::FunctionRef<void()> work) {
    if (setjmp(png_jmpbuf(png_)) == 0) return work();  // NOLINT(*setjmp*,*err52*)
    RefuseDamaged("the PNG picture cannot be read: ", message_, ".");
  }

  absl::string_view unread_;
  char message_[128] = {};
  png_structp png_;
  png_infop info_;
};

}  // namespace

StoredPicture DecodePng(absl::string_view bytes) { return Decoder(bytes).Decode(); }

}  // namespace flatgrad
