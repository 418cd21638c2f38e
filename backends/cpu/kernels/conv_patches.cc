#include "backends/cpu/kernels/conv_patches.h"

#include <cstring>

namespace flatgrad::kernels {
namespace {

// Below this, weights would be read for too few pixels.
constexpr int64_t kFewestPixels = 48;

}  // namespace

int64_t Patches::Axis::PositionsOf(int64_t remainder) const {
  return StepsInside(remainder, period, positions, result).end;
}

int64_t Patches::Axis::SourceAt(int64_t origin, int64_t slot) const {
  if (unfolded) return (origin + slot % block) * step + offsets[slot / block];
  return origin * step + lowest + slot;
}

Patches::Patches(const ConvShape& shape, ConvPass pass, const Options& options)
    : walk_(shape, pass),
      element_bytes_(options.element_bytes),
      copy_(FindCopyLoop(element_bytes_)) {
  for (int i = 0; i < kAxes; ++i) {
    axes_[i] = {walk_.axes()[i], std::ranges::min(walk_.axes()[i].offsets)};
  }
  // Pixels that are an even number of lines apart would compete for some sets of the L1 cache.
  const bool collides = options.channels * element_bytes_ % (2 * kAlignmentBytes) == 0;
  const int64_t pixel_pitch = options.channels + (collides ? kAlignmentBytes / element_bytes_ : 0);
  for (int64_t pixels = std::max<int64_t>(options.pixels, 1);; pixels = pixels * 3 / 4) {
    Cut(pixels, pixel_pitch);
    if (pixels <= kFewestPixels || patch_elements() * element_bytes_ <= options.patch_bytes) break;
  }
  for (const Walk::Phase& walked : walk_.phases()) {
    phases_.push_back({.remainder = walked.remainder});
    ListTaps(walked.taps, phases_.back());
    ListPixels(phases_.back());
  }
}

void Patches::Cut(int64_t pixels, int64_t pixel_pitch) {
  cut_ = 0;
  blocks_ = 1;
  int64_t pitch = pixel_pitch;
  for (int i = kAxes - 1; i >= 0; --i) {
    Axis& axis = axes_[i];
    axis.block = EvenLength(axis.positions, pixels);
    if (axis.block < axis.positions) cut_ = std::max(cut_, i);
    pixels /= axis.positions;
    blocks_ *= DivideRoundingUp(axis.positions, axis.block);
    const int64_t stretch =
        (axis.block - 1) * axis.step + std::ranges::max(axis.offsets) - axis.lowest + 1;
    axis.extent = std::min<int64_t>(stretch, axis.block * std::ssize(axis.offsets));
    axis.unfolded = axis.extent < stretch;
    axis.pitch = pitch;
    pitch *= axis.extent;
  }
}

void Patches::ListTaps(const std::vector<Walk::Tap>& taps, Phase& phase) const {
  for (const Walk::Tap& tap : taps) {
    int64_t offset = 0;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = axes_[i];
      const int64_t k = tap.index[i];
      offset += (axis.unfolded ? k * axis.block : axis.offsets[k] - axis.lowest) * axis.pitch;
    }
    phase.taps.push_back(tap.number);
    phase.tap_offsets.push_back(offset);
  }
}

void Patches::ListPixels(Phase& phase) const {
  Index counts;
  int64_t total = 1;
  phase.pixels_per_position = 1;
  for (int i = 0; i < kAxes; ++i) {
    counts[i] = std::min(axes_[i].block, axes_[i].PositionsOf(phase.remainder[i]));
    total *= counts[i];
    if (i > cut_) phase.pixels_per_position *= counts[i];
  }
  for (int64_t pixel = 0; pixel < total; ++pixel) {
    int64_t offset = 0;
    int64_t target = 0;
    int64_t target_pitch = 1;
    int64_t rest = pixel;
    for (int i = kAxes - 1; i >= 0; --i) {
      const Axis& axis = axes_[i];
      const int64_t position = rest % counts[i];
      rest /= counts[i];
      offset += position * (axis.unfolded ? 1 : axis.step) * axis.pitch;
      target += (position * axis.period + phase.remainder[i]) * target_pitch;
      target_pitch *= axis.result;
    }
    phase.pixel_offsets.push_back(offset);
    phase.targets.push_back(target);
  }
}

Patches::Index Patches::Origin(int64_t block) const {
  Index origin = {};
  for (int i = cut_; i >= 0; --i) {
    const int64_t count = DivideRoundingUp(axes_[i].positions, axes_[i].block);
    origin[i] = block % count * axes_[i].block;
    block /= count;
  }
  return origin;
}

int64_t Patches::FirstTarget(const Index& origin) const {
  int64_t target = 0;
  for (int i = 0; i < kAxes; ++i) target = target * axes_[i].result + origin[i] * axes_[i].period;
  return target;
}

int64_t Patches::PixelCount(const Index& origin, const Phase& phase) const {
  int64_t count = phase.pixels_per_position;
  for (int i = 0; i <= cut_; ++i) {
    const int64_t left = axes_[i].PositionsOf(phase.remainder[i]) - origin[i];
    count *= std::clamp<int64_t>(left, 0, axes_[i].block);
  }
  return count;
}

Interval Patches::PositionsOf(Interval blocks) const {
  const auto before = [&](int64_t block) {
    if (block == blocks_) return walk_.positions();
    const Index origin = Origin(block);
    int64_t position = 0;
    for (int i = 0; i < kAxes; ++i) position = position * axes_[i].positions + origin[i];
    return position;
  };
  return {before(blocks.begin), before(blocks.end)};
}

void Patches::FillLines(int64_t origin, Lines lines, int64_t pixel_step, int64_t channels) const {
  const Axis& width = axes_.back();
  const int64_t line_pitch = axes_[kAxes - 2].pitch;
  const int64_t length = width.run_length();
  const int64_t from_pitch = width.run_step() * pixel_step;
  const auto clear = [&](int64_t slot, int64_t slots) {
    static constexpr double kZero = 0;
    copy_(lines.to + slot * width.pitch * element_bytes_, {line_pitch, 1},
          reinterpret_cast<const std::byte*>(&kZero), {0, 0}, lines.count, slots * width.pitch);
  };
  for (int64_t slot = 0; slot < width.extent; slot += length) {
    const int64_t first = width.SourceAt(origin, slot);
    const Interval inside = StepsInside(first, width.run_step(), length, width.source);
    clear(slot, inside.begin);
    clear(slot + inside.end, length - inside.end);
    if (inside.size() == 0) continue;
    const std::byte* from =
        lines.from + (first * pixel_step + inside.begin * from_pitch) * element_bytes_;
    std::byte* to = lines.to + (slot + inside.begin) * width.pitch * element_bytes_;
    if (from_pitch == channels && width.pitch == channels) {
      copy_(to, {line_pitch, 1}, from, {lines.from_step / element_bytes_, 1}, lines.count,
            inside.size() * channels);
      continue;
    }
    for (int64_t line = 0; line < lines.count; ++line) {
      copy_(to + line * line_pitch * element_bytes_, {width.pitch, 1},
            from + line * lines.from_step, {from_pitch, 1}, inside.size(), channels);
    }
  }
}

void Patches::Fill(const Index& origin, const void* source, int64_t pixel_step, int64_t channels,
                   void* patch) const {
  const auto& [batch, depth, height, width] = axes_;
  const int64_t line_bytes = height.pitch * element_bytes_;
  const int64_t source_line_bytes = width.source * pixel_step * element_bytes_;
  const int64_t length = height.run_length();
  // A step that leaves the source is never taken, and its bytes might overflow.
  const int64_t step = std::min(height.run_step(), height.source);
  auto* to = static_cast<std::byte*>(patch);
  for (int64_t n = origin[0]; n < std::min(batch.source, origin[0] + batch.block); ++n) {
    for (int64_t plane = 0; plane < depth.extent; ++plane) {
      const int64_t z = depth.SourceAt(origin[1], plane);
      for (int64_t slot = 0; slot < height.extent; slot += length, to += length * line_bytes) {
        const int64_t y = height.SourceAt(origin[2], slot);
        const Interval inside = z >= 0 && z < depth.source
                                    ? StepsInside(y, height.run_step(), length, height.source)
                                    : Interval();
        std::memset(to, 0, inside.begin * line_bytes);
        std::memset(to + inside.end * line_bytes, 0, (length - inside.end) * line_bytes);
        if (inside.size() == 0) continue;
        const int64_t line =
            (n * depth.source + z) * height.source + y + inside.begin * height.run_step();
        FillLines(origin[3],
                  {static_cast<const std::byte*>(source) + line * source_line_bytes,
                   step * source_line_bytes, to + inside.begin * line_bytes, inside.size()},
                  pixel_step, channels);
      }
    }
  }
}

}  // namespace flatgrad::kernels
