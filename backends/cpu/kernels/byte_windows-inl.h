// Gathers the windows of a cell's rows, so that a convolution of bytes is a product. On the way
// they get their padding, and the sign and the width that the dot product takes.

#if defined(FLATGRAD_BYTE_WINDOWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_WINDOWS_INL_H_
#undef FLATGRAD_BYTE_WINDOWS_INL_H_
#else
#define FLATGRAD_BYTE_WINDOWS_INL_H_
#endif

#include "backends/cpu/kernels/byte_dots-inl.h"
#include "backends/cpu/kernels/byte_loops.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// Its writes are whole vectors, so they must go in ascending order.
template <typename Left>
class WindowWriter {
 public:
  using T = std::make_unsigned_t<Left>;

  HWY_INLINE WindowWriter(const uint8_t* end, uint8_t flip, uint8_t zero)
      : padding_(hn::Set(D(), zero ^ flip)), end_(end), flip_(flip) {}

  HWY_INLINE void Copy(const uint8_t* from, int64_t count, T* to) const {
    if (HWY_LIKELY(end_ - from >= count + kLanes)) {
      // A whole vector would mostly cross a cache line, where a short one seldom does.
      if (count <= 16 && kLanes > 16) return CopyOne<16>(from, to);
      if (count <= 32 && kLanes > 32) return CopyOne<32>(from, to);
      int64_t i = 0;
      do {
        CopyOne<kLanes>(from + i, to + i);
      } while ((i += kLanes) < count);
      return;
    }
    for (int64_t i = 0; i < count; i += kLanes)
      Store(D(), LoadPartial(hn::Rebind<uint8_t, D>(), from + i, std::min(kLanes, count - i)),
            to + i);
  }

  HWY_INLINE void Pad(int64_t count, T* to) const {
    for (int64_t i = 0; i < count; i += kLanes) hn::StoreU(padding_, D(), to + i);
  }

 private:
  using D = hn::ScalableTag<T>;
  static constexpr int64_t kLanes = kLanesOf<T>;

  template <int64_t kCount>
  HWY_INLINE void CopyOne(const uint8_t* from, T* to) const {
    using Some = hn::CappedTag<T, kCount>;
    Store(Some(), hn::LoadU(hn::Rebind<uint8_t, Some>(), from), to);
  }

  template <class Some>
  HWY_INLINE void Store(Some d, hn::Vec<hn::Rebind<uint8_t, Some>> bytes, T* to) const {
    if constexpr (sizeof(T) == 1) {
      hn::StoreU(hn::Xor(bytes, hn::Set(d, flip_)), d, to);
    } else {
      hn::StoreU(hn::Xor(hn::PromoteTo(d, bytes), hn::Set(d, flip_)), d, to);
    }
  }

  hn::Vec<D> padding_;
  const uint8_t* end_;  // Of x.
  uint8_t flip_;
};

inline bool IsInside(int64_t place, int64_t size) { return place >= 0 && place < size; }

// For a window at the border, tap by tap. `image` points at the group's first channel.
template <typename Left, typename T>
HWY_NOINLINE void GatherWithPadding(const WindowWriter<Left> writer,
                                    const primitives::ConvShape conv, const uint8_t* image,
                                    int64_t z, int64_t y, int64_t x, T* to) {
  const auto& [depth, height, width] = conv.window.axes;
  for (int64_t i = 0; i < depth.kernel; ++i) {
    for (int64_t j = 0; j < height.kernel; ++j) {
      const int64_t plane = depth.InputAt(z, i);
      const int64_t line = height.InputAt(y, j);
      const bool exists = IsInside(plane, depth.input) && IsInside(line, height.input);
      for (int64_t k = 0; k < width.kernel; ++k, to += conv.in_channels) {
        if (exists && IsInside(width.InputAt(x, k), width.input)) {
          const int64_t pixel = (plane * height.input + line) * width.input + width.InputAt(x, k);
          writer.Copy(image + pixel * conv.groups * conv.in_channels, conv.in_channels, to);
        } else {
          writer.Pad(conv.in_channels, to);
        }
      }
    }
  }
}

template <typename Left>
HWY_NOINLINE void GatherWindows(const ByteCell& cell, std::byte* windows) {
  const ByteLayer& layer = cell.layer;
  const primitives::ConvShape conv = layer.shape.conv;
  const auto& [depth, height, width] = conv.window.axes;
  const int64_t channels = conv.groups * conv.in_channels;
  const int64_t image_bytes = conv.window.inputs() * channels;
  const WindowWriter<Left> writer(cell.operands.x + conv.batch * image_bytes, layer.flip,
                                  cell.operands.zero);
  const absl::Span<const int64_t> offsets = layer.run_offsets;
  const auto [run, left_step] = std::array{layer.run_bytes, layer.left_step};
  const auto fits = [](const primitives::WindowAxis& axis, int64_t position) {
    return IsInside(axis.InputAt(position, 0), axis.input - axis.reach() + 1);
  };
  for (int64_t row = cell.block.row, end = row + cell.block.rows; row < end;) {
    const int64_t line = row / width.output;
    const int64_t y = line % height.output;
    const int64_t z = line / height.output % depth.output;
    const uint8_t* image = cell.operands.x + line / height.output / depth.output * image_bytes +
                           cell.group * conv.in_channels;
    const bool line_fits = fits(depth, z) && fits(height, y);
    const int64_t first_pixel =
        line_fits ? (depth.InputAt(z, 0) * height.input + height.InputAt(y, 0)) * width.input : 0;
    for (int64_t x = row % width.output; x < width.output && row < end; ++x, ++row) {
      auto* to = reinterpret_cast<typename WindowWriter<Left>::T*>(windows);
      windows += left_step;
      if (!line_fits || !fits(width, x)) {
        GatherWithPadding(writer, conv, image, z, y, x, to);
        continue;
      }
      const uint8_t* from = image + (first_pixel + width.InputAt(x, 0)) * channels;
      for (const int64_t offset : offsets) {
        writer.Copy(from + offset, run, to);
        to += run;
      }
    }
  }
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
