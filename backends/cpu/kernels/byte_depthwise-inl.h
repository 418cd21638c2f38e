// A cell of a depthwise convolution of bytes. A dot product adds up neighbours in one lane, so each
// line of x is first *interleaved*: the lane of a channel gets that channel's bytes for the taps of
// one step. A line serves several lines of the result, and is kept while it does.

#if defined(FLATGRAD_BYTE_DEPTHWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_DEPTHWISE_INL_H_
#undef FLATGRAD_BYTE_DEPTHWISE_INL_H_
#else
#define FLATGRAD_BYTE_DEPTHWISE_INL_H_
#endif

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
  explicit Interleaver(uint8_t flip) : flip_(flip) {}

  void Write(const uint8_t* const* pixels, int32_t* to) const {
    for (int i = 0; i < kBytePanel; ++i)
      to[i] = (pixels[0][i] ^ flip_) | (pixels[1][i] ^ flip_) << 16;
  }

 private:
  uint8_t flip_;
#else
  // Interleaving works within blocks of 16 bytes, so word j of block b must first come from the
  // place that it is to have in the end: block b of vector j.
  HWY_INLINE explicit Interleaver(uint8_t flip) : flip_(hn::Set(Bytes(), flip)) {
    const WordTag d;
    const Words lane = hn::Iota(d, 0);
    order_ = hn::Add(hn::Mul(hn::And(lane, hn::Set(d, 3)), hn::Set(d, kWordLanes / 4)),
                     hn::ShiftRight<2>(lane));
  }

  HWY_INLINE void Write(const uint8_t* const* pixels, int32_t* to) const {
    const Bytes d;
    const auto first = Load(pixels[0]);
    const auto second = kDepth == 4 ? Load(pixels[1]) : hn::Zero(d);
    const auto third = Load(pixels[kDepth / 2]);
    const auto fourth = kDepth == 4 ? Load(pixels[kDepth - 1]) : hn::Zero(d);
    StorePairs(hn::InterleaveLower(d, first, second), hn::InterleaveLower(d, third, fourth), to);
    StorePairs(hn::InterleaveUpper(d, first, second), hn::InterleaveUpper(d, third, fourth),
               to + 2 * kWordLanes);
  }

 private:
  using Bytes = hn::ScalableTag<uint8_t>;

  HWY_INLINE hn::Vec<Bytes> Load(const uint8_t* from) const {
    const auto bytes = hn::Xor(hn::LoadU(Bytes(), from), flip_);
    if (kWordLanes == 4) return bytes;
    const WordTag d;
    return hn::BitCast(Bytes(),
                       hn::TableLookupLanes(hn::BitCast(d, bytes), hn::IndicesFromVec(d, order_)));
  }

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
        cell_(cell),
        conv_(cell.layer.shape.conv),
        steps_(cell.layer.matrices.depth / kDepth),
        line_steps_(DivideRoundingUp(conv_.window.axes.back().kernel, kDepth)),
        step_words_(cell.layer.strip * kBytePanel),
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
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const int64_t y = line % height.output;
      const int64_t z = line / height.output % depth.output;
      const int64_t image = line / height.output / depth.output;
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
          for (int64_t step = 0; step < line_steps_; ++step) *left++ = words + step * step_words_;
        }
      }
      panel_.has_zeros ? Sum<true>(outputs.size()) : Sum<false>(outputs.size());
      FinishRows(cell_, sums_, kBytePanel, line * width.output + outputs.begin, outputs.size());
    }
  }

  HWY_INLINE void Interleave(int64_t line, Interval outputs, int32_t* words) const {
    const Interleaver<kDepth> interleaver(cell_.layer.flip);
    const primitives::WindowAxis width = conv_.window.axes.back();
    const uint8_t* x = cell_.operands.x;
    const auto [channels, tail_start] = std::array{conv_.groups, tail_start_};
    const auto existing = static_cast<uint64_t>(line == kPadding ? 0 : width.input);
    const int64_t first = line * width.input * channels + cell_.block.column;
    for (int64_t step = 0; step < line_steps_; ++step) {
      int32_t* to = words + step * step_words_;
      for (int64_t output = outputs.begin; output < outputs.end; ++output, to += kBytePanel) {
        const uint8_t* pixels[kDepth];
        FLATGRAD_UNROLL
        for (int tap = 0; tap < kDepth; ++tap) {
          const int64_t pixel = width.InputAt(output, step * kDepth + tap);
          pixels[tap] = padding_;
          if (static_cast<uint64_t>(pixel) >= existing) continue;
          const int64_t at = first + pixel * channels;
          pixels[tap] = HWY_LIKELY(at < tail_start) ? x + at : tail_ + (at - tail_start);
        }
        interleaver.Write(pixels, to);
      }
    }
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
        for (int i = 0; i < kStripUnit; ++i) hn::Store(sums[i], d, to + at + i * kBytePanel);
      }
    }
  }

  static HWY_INLINE void AddStep(Words (&sums)[kStripUnit], const int32_t* left, Words right) {
    FLATGRAD_UNROLL
    for (int i = 0; i < kStripUnit; ++i)
      sums[i] = Dot::Add(sums[i], hn::Load(WordTag(), left + i * kBytePanel), right);
  }

  const Panel panel_;
  const ByteCell& cell_;
  const primitives::ConvShape& conv_;
  const int64_t steps_;
  const int64_t line_steps_;
  const int64_t step_words_;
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
