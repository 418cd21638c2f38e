// A cell of a depthwise convolution of bytes. A dot product adds up neighbours in one lane, so each
// line of x is first *interleaved*: the lane of a channel gets that channel's bytes for the taps of
// one step. A line serves several lines of the result, and is kept while it does.

#if defined(FLATGRAD_BYTE_DEPTHWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_DEPTHWISE_INL_H_
#undef FLATGRAD_BYTE_DEPTHWISE_INL_H_
#else
#define FLATGRAD_BYTE_DEPTHWISE_INL_H_
#endif

#include "backends/cpu/kernels/byte_finish-inl.h"
#include "backends/cpu/kernels/byte_panel-inl.h"
#include "backends/cpu/kernels/byte_windows-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// Interleaves a panel's worth of channels of kDepth pixels.
template <int kDepth>
class Interleaver {
 public:
#if HWY_TARGET == HWY_SCALAR
  using Pixel = const uint8_t*;

  explicit Interleaver(uint8_t flip) : flip_(flip) {}

  Pixel Load(const uint8_t* from) const { return from; }
  void Write(const Pixel (&pixels)[kDepth], int64_t width, int32_t* to) const {
    for (int i = 0; i < width; ++i) to[i] = (pixels[0][i] ^ flip_) | (pixels[1][i] ^ flip_) << 16;
  }

 private:
  uint8_t flip_;
#else
  using Bytes = hn::ScalableTag<uint8_t>;
  using Pixel = hn::Vec<Bytes>;

  // Interleaving works within blocks of 16 bytes, so word j of block b must first come from the
  // place that it is to have in the end: block b of vector j.
  HWY_INLINE explicit Interleaver(uint8_t flip) : flip_(hn::Set(Bytes(), flip)) {
    const WordTag d;
    const Words lane = hn::Iota(d, 0);
    order_ = hn::Add(hn::Mul(hn::And(lane, hn::Set(d, 3)), hn::Set(d, kWordLanes / 4)),
                     hn::ShiftRight<2>(lane));
  }

  HWY_INLINE Pixel Load(const uint8_t* from) const {
    const Pixel bytes = hn::Xor(hn::LoadU(Bytes(), from), flip_);
    if (kWordLanes == 4) return bytes;
    const WordTag d;
    return hn::BitCast(Bytes(),
                       hn::TableLookupLanes(hn::BitCast(d, bytes), hn::IndicesFromVec(d, order_)));
  }

  // Writes `width` words, or up to two vectors.
  HWY_INLINE void Write(const Pixel (&pixels)[kDepth], int64_t width, int32_t* to) const {
    const Bytes d;
    const Pixel second = kDepth == 4 ? pixels[1] : hn::Zero(d);
    const Pixel third = pixels[kDepth / 2];
    const Pixel fourth = kDepth == 4 ? pixels[kDepth - 1] : hn::Zero(d);
    StorePairs(hn::InterleaveLower(d, pixels[0], second), hn::InterleaveLower(d, third, fourth),
               to);
    if (width <= 2 * kWordLanes) return;
    StorePairs(hn::InterleaveUpper(d, pixels[0], second), hn::InterleaveUpper(d, third, fourth),
               to + 2 * kWordLanes);
  }

 private:
  static HWY_INLINE void StorePairs(hn::Vec<Bytes> first, hn::Vec<Bytes> second, int32_t* to) {
    const hn::ScalableTag<uint16_t> d;
    const auto a = hn::BitCast(d, first);
    const auto b = hn::BitCast(d, second);
    hn::Store(hn::BitCast(WordTag(), hn::InterleaveLower(d, a, b)), WordTag(), to);
    hn::Store(hn::BitCast(WordTag(), hn::InterleaveUpper(d, a, b)), WordTag(), to + kWordLanes);
  }

  hn::Vec<Bytes> flip_;
  Words order_;
#endif
};

template <class Dot>
class DepthwiseCell {
 public:
  static void Run(ByteCell& cell) {
    DepthwiseCell work(cell);
    const int64_t width = cell.layer.shape.conv.window.axes.back().output;
    // The rest of a line, whole lines, and the start of one.
    for (int64_t row = cell.block.row, end = row + cell.block.rows; row < end;) {
      const int64_t x = row % width;
      const int64_t count = std::min(width - x, end - row);
      const int64_t lines = count == width ? (end - row) / width : 1;
      for (int64_t first = x; first < x + count; first += cell.layer.strip) {
        work.RunStrip({row / width, row / width + lines},
                      {first, std::min(first + cell.layer.strip, x + count)});
      }
      row += lines * count;
    }
  }

 private:
  static constexpr int kDepth = Dot::kDepth;
  static constexpr int64_t kPadding = -1;  // In place of a line of x.
  static constexpr int64_t kNothing = -2;

  HWY_INLINE explicit DepthwiseCell(const ByteCell& cell)
      : panel_(cell),
        finisher_(cell, panel_.width),
        cell_(cell),
        conv_(cell.layer.shape.conv),
        steps_(cell.layer.matrices.depth / kDepth),
        line_steps_(DivideRoundingUp(conv_.window.axes.back().kernel, kDepth)),
        step_words_(cell.layer.strip * kBytePanel),
        step_gap_(Slides() ? kDepth / conv_.window.axes.back().stride * kBytePanel : step_words_),
        sums_(reinterpret_cast<int32_t*>(cell.scratch)),
        lines_(sums_ + step_words_),
        held_(reinterpret_cast<int64_t*>(lines_ + steps_ * step_words_)),
        lefts_(reinterpret_cast<const int32_t**>(held_ + steps_)) {
    const int64_t bytes = conv_.batch * conv_.window.inputs() * conv_.groups;
    tail_start_ = std::max<int64_t>(bytes - kBytePanel, 0);
    std::memset(padding_, cell.operands.zero, kBytePanel);
    std::memcpy(tail_, cell.operands.x + tail_start_, bytes - tail_start_);
  }

  // Lines of the result count through all images.
  HWY_NOINLINE void RunStrip(Interval lines, Interval outputs) {
    const auto& [depth, height, width] = conv_.window.axes;
    std::fill_n(held_, depth.kernel * height.kernel, kNothing);
    int64_t y = lines.begin % height.output;
    int64_t z = lines.begin / height.output % depth.output;
    int64_t image = lines.begin / height.output / depth.output;
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      AskFor(cell_.wanted, line * width.output + outputs.begin - cell_.block.row, outputs.size());
      const int32_t** left = lefts_;
      for (int64_t i = 0; i < depth.kernel; ++i) {
        // The lines take turns in their places.
        int64_t turn = y * height.stride / height.dilation % height.kernel;
        for (int64_t j = 0; j < height.kernel;
             ++j, turn = turn + 1 < height.kernel ? turn + 1 : 0) {
          const int64_t plane = depth.InputAt(z, i);
          const int64_t input =
              IsInside(plane, depth.input) && IsInside(height.InputAt(y, j), height.input)
                  ? (image * depth.input + plane) * height.input + height.InputAt(y, j)
                  : kPadding;
          const int64_t place = i * height.kernel + turn;
          int32_t* words = lines_ + place * line_steps_ * step_words_;
          if (std::exchange(held_[place], input) != input) Interleave(input, outputs, words);
          for (int64_t step = 0; step < line_steps_; ++step) *left++ = words + step * step_gap_;
        }
      }
      panel_.has_zeros ? Sum<true>(outputs.size()) : Sum<false>(outputs.size());
      finisher_.Seek(line * width.output + outputs.begin);
      finisher_.FromMemory(sums_, outputs.size());
      if (++y < height.output) continue;
      y = 0;
      z = (z + 1) % depth.output;
      image += z == 0;
    }
  }

  // Fills `count` places from the pixels at `first` on. From one place to the next, the taps move
  // on by kFresh of them, or else by any distance.
  template <int kFresh>
  HWY_NOINLINE void InterleaveRun(int64_t line, int64_t first, int64_t count, int32_t* to) const {
    const Interleaver<kDepth> interleaver(cell_.layer.flip);
    const primitives::WindowAxis axis = conv_.window.axes.back();
    const int64_t channels = conv_.groups;
    const int64_t width = panel_.width;
    const int64_t start = line * axis.input * channels + cell_.block.column;
    const uint8_t* x = cell_.operands.x;
    // So many of the line's pixels can be read where they lie.
    auto plain = static_cast<uint64_t>(line == kPadding ? 0 : axis.input);
    while (plain > 0 && start + static_cast<int64_t>(plain - 1) * channels >= tail_start_) --plain;
    const auto address = [&](int64_t pixel) {
      if (HWY_LIKELY(static_cast<uint64_t>(pixel) < plain)) return x + (start + pixel * channels);
      if (line == kPadding || !IsInside(pixel, axis.input)) return +padding_;
      return tail_ + (start + pixel * channels - tail_start_);
    };
    typename Interleaver<kDepth>::Pixel pixels[kDepth];
    FLATGRAD_UNROLL
    for (int tap = kFresh; tap < kDepth; ++tap)
      pixels[tap] = interleaver.Load(address(first + (tap - kFresh) * axis.dilation));
    for (; count > 0; --count, first += axis.stride, to += kBytePanel) {
      FLATGRAD_UNROLL
      for (int tap = 0; tap < kDepth; ++tap) {
        pixels[tap] = tap + kFresh < kDepth
                          ? pixels[(tap + kFresh) % kDepth]
                          : interleaver.Load(address(first + tap * axis.dilation));
      }
      interleaver.Write(pixels, width, to);
    }
  }

  HWY_INLINE void Interleave(int64_t line, Interval outputs, int32_t* to) const {
    const primitives::WindowAxis& axis = conv_.window.axes.back();
    if (!Slides()) {
      for (int64_t step = 0; step < line_steps_; ++step) {
        InterleaveRun<kDepth>(line, axis.InputAt(outputs.begin, step * kDepth), outputs.size(),
                              to + step * step_gap_);
      }
      return;
    }
    const int64_t first = axis.InputAt(outputs.begin, 0);
    const int64_t count = outputs.size() + (line_steps_ - 1) * step_gap_ / kBytePanel;
    axis.stride == 1 ? InterleaveRun<1>(line, first, count, to)
                     : InterleaveRun<2>(line, first, count, to);
  }

  // Then an output's next step has the taps that a later output has in its first.
  bool Slides() const {
    return conv_.window.axes.back().dilation == 1 && conv_.window.axes.back().stride <= 2;
  }

  // The last tile runs on past `count`, over whatever the scratch holds.
  template <bool kZeros>
  HWY_INLINE void Sum(int64_t count) const {
    const WordTag d;
    const auto [steps, width] = std::array{steps_, panel_.width};
    const int32_t* const* lefts = lefts_;
    int32_t* to = sums_;
    for (int64_t first = 0; first < count; first += kStripUnit) {
      for (int64_t column = 0; column < width; column += kWordLanes) {
        const int64_t at = first * kBytePanel + column;
        Words sums[kStripUnit];
        FLATGRAD_UNROLL
        for (Words& sum : sums) sum = kZeros ? hn::Zero(d) : hn::Load(d, panel_.starts + column);
        if constexpr (kZeros) {
          for (int64_t step = 0; step < steps; ++step)
            AddStep(sums, lefts[step] + at, hn::Set(d, Dot::kOnes));
          FLATGRAD_UNROLL
          for (Words& sum : sums) sum = panel_.Start(column, sum);
        }
        const int8_t* right = panel_.weights + column * kDepth;
        for (int64_t step = 0; step < steps; ++step, right += width * kDepth)
          AddStep(sums, lefts[step] + at, Dot::LoadRight(right));
        FLATGRAD_UNROLL
        for (int i = 0; i < kStripUnit; ++i)
          hn::Store(sums[i], d, to + (first + i) * width + column);
      }
    }
  }

  static HWY_INLINE void AddStep(Words (&sums)[kStripUnit], const int32_t* left, Words right) {
    FLATGRAD_UNROLL
    for (int i = 0; i < kStripUnit; ++i)
      sums[i] = Dot::Add(sums[i], hn::Load(WordTag(), left + i * kBytePanel), right);
  }

  const Panel panel_;
  Finisher finisher_;
  const ByteCell& cell_;
  const primitives::ConvShape& conv_;
  const int64_t steps_;
  const int64_t line_steps_;
  const int64_t step_words_;  // The room for each step.
  const int64_t step_gap_;    // From the words of one step to those of the next in its line.
  int32_t* const sums_;
  int32_t* const lines_;
  int64_t* const held_;          // For each place, its line of x.
  const int32_t** const lefts_;  // For each step, its words.
  uint8_t padding_[kBytePanel];
  // A copy of x from tail_start_ on, where a whole vector would reach past its end.
  uint8_t tail_[2 * kBytePanel] = {};
  int64_t tail_start_;
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
