// clang-format off
#include <cstdio>  // jpeglib.h needs it first.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <csetjmp>

#include "absl/strings/strip.h"
#include "io/data/pictures/decoders.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

constexpr int kMaxScans = 500;  // Encoders write about ten. Each costs a pass over the picture.

// libjpeg reports an error by a call that must not return.
class Decoder {
 public:
  Decoder() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      // After these it would go on with grey blocks. Other warnings are about harmless quirks.
      for (const int code :
           {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC}) {
        if (info->err->msg_code == code) Fail(info);
      }
    };
    progress_.progress_monitor = [](j_common_ptr info) {
      if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMaxScans) return;
      info->err->msg_code = JERR_BAD_PROGRESSION;
      Fail(info);
    };
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { jpeg_destroy_decompress(&info_); }

  StoredPicture Decode(absl::string_view bytes, ShrinkChooser most_shrink) {
    Call([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
      jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
      jpeg_read_header(&info_, TRUE);
    });
    CheckPictureSize(info_.image_height, info_.image_width);
    StoredPicture stored{.height = info_.image_height, .width = info_.image_width, .exif = Exif()};
    // Shrinking inside the decoder skips most of its work.
    const double most = most_shrink(stored);
    while (stored.shrink < 8 && 2 * stored.shrink <= most) stored.shrink *= 2;
    info_.scale_denom = stored.shrink;
    Call([&] { jpeg_start_decompress(&info_); });
    Require(info_.output_components != 2 && info_.output_components <= 4, "it has ",
            info_.output_components, " colour channels, which no colour space has.");
    PictureSize size{info_.output_height, info_.output_width, info_.output_components};
    std::vector<uint8_t> levels(size.levels());
    Call([&] {
      while (info_.output_scanline < info_.output_height) {
        JSAMPROW row = &levels[info_.output_scanline * size.width * size.channels];
        jpeg_read_scanlines(&info_, &row, 1);
      }
    });
    if (size.channels == 4) InksToColours(size, levels);
    stored.picture = {size, std::move(levels)};
    return stored;
  }

 private:
  [[noreturn]] static void Fail(j_common_ptr info) {
    std::longjmp(static_cast<Decoder*>(info->client_data)->escape_, 1);  // NOLINT(*setjmp*,*err52*)
  }

  // `work` must own nothing, since a failure skips its destructors.
  void Call(absl::FunctionRef<void()> work) {
    if (setjmp(escape_) == 0) return work();  // NOLINT(*setjmp*,*err52*)
    if (errors_.msg_code == JWRN_JPEG_EOF) RefuseDamaged("the JPEG picture is cut short.");
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message);
    RefuseDamaged("the JPEG picture cannot be read: ", message, ".");
  }

  std::string Exif() const {
    for (const auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      absl::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (absl::ConsumePrefix(&data, {"Exif\0\0", 6})) return std::string(data);
    }
    return "";
  }

  // Adobe's files, which are nearly all that have inks, store 255 for none.
  void InksToColours(PictureSize& size, std::vector<uint8_t>& levels) const {
    const int flip = info_.saw_Adobe_marker ? 0 : 255;
    size.channels = 3;
    uint8_t* pixels = levels.data();
    for (int64_t at = 0; at < size.height * size.width; ++at) {
      const int light = pixels[4 * at + 3] ^ flip;
      for (int channel = 0; channel < 3; ++channel) {
        pixels[3 * at + channel] = ((pixels[4 * at + channel] ^ flip) * light + 127) / 255;
      }
    }
    levels.resize(size.levels());
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_{};
};

}  // namespace

StoredPicture DecodeJpeg(absl::string_view bytes, ShrinkChooser most_shrink) {
  return Decoder().Decode(bytes, most_shrink);
}

}  // namespace flatgrad
