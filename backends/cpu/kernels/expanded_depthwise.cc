#include "backends/cpu/kernels/expanded_depthwise.h"

#include <algorithm>

namespace flatgrad::kernels {
namespace {

// A block makes the lines at its top again, which from so many lines on costs a few percent.
constexpr int64_t kBlockLines = 56;

}  // namespace

// The pointwise layer's epilogue.
class ExpandedDepthwise::Activating final : public Epilogue {
 public:
  Activating(const Activation& activation, const Operands& operands, float* line, int64_t channels)
      : activation_(activation), operands_(operands), line_(line), channels_(channels) {}

  bool HasSums() const override { return false; }
  void Run(int64_t /*part*/, const Block& block, std::byte* /*scratch*/) const override {
    const Tile pixels = {reinterpret_cast<std::byte*>(line_ + block.row * channels_ + block.column),
                         channels_ * int64_t{sizeof(float)}};
    Tile tiles[kMaxCompoundTiles];
    for (int i = 0; i < kMaxCompoundTiles; ++i) {
      auto* values = const_cast<float*>(Offset(operands_[i], block.column));
      tiles[i] = values == nullptr ? pixels : Tile{reinterpret_cast<std::byte*>(values), 0};
    }
    activation_.loop(pixels, tiles, activation_.numbers.data(), block.rows, block.columns);
  }

 private:
  const Activation& activation_;
  const Operands& operands_;
  float* line_;
  int64_t channels_;
};

bool ExpandedDepthwise::Fits(const ConvShape& depthwise) {
  constexpr int64_t kRingElements = 128 << 10;  // Half of an L2 cache.
  const auto& [depth, height, width] = depthwise.window.axes;
  return depth.input * depth.output * depth.kernel == 1 && depth.pad == 0 &&
         width.output <= DepthwiseWalk<float>::kLongestRow &&
         height.reach() <= kRingElements / width.input / depthwise.groups;
}

ExpandedDepthwise::ExpandedDepthwise(const ConvShape& depthwise, int64_t channels,
                                     ConvMethod method, const Activation& activation)
    : height_(depthwise.window.axes[1]),
      width_(depthwise.window.axes[2].input),
      channels_(channels),
      activation_(activation),
      depthwise_(depthwise, ConvPass::kForward, height_.reach() * width_),
      pointwise_(MakeConv<float>({1, 1, channels, depthwise.groups, {{{{}, {}, {width_, width_}}}}},
                                 ConvPass::kForward, method)),
      grid_({.rows = depthwise_.rows(),
             .block_rows = kBlockLines,
             .pixels = depthwise_.walk().pixels() / 2}) {}

int64_t ExpandedDepthwise::ring_bytes() const {
  return WholeLines<float>(height_.reach() * width_ * depthwise_.channels()) *
         int64_t{sizeof(float)};
}

Needs ExpandedDepthwise::needs() const {
  Needs needs = grid_.needs();
  needs.thread_scratch_bytes =
      ring_bytes() + std::max(depthwise_.scratch_bytes(), pointwise_->needs().thread_scratch_bytes);
  return needs;
}

void ExpandedDepthwise::Run(const ConvCall<float>& call, const float* pointwise_weights,
                            const Operands& operands) const {
  grid_.Run(call.workers, call.epilogue, [&](const Grid::Rectangle& block, std::byte* scratch) {
    RunLines(call, pointwise_weights, operands, block.rows, scratch);
  });
}

void ExpandedDepthwise::RunLines(const ConvCall<float>& call, const float* pointwise_weights,
                                 const Operands& operands, Interval lines,
                                 std::byte* scratch) const {
  const int64_t wide = depthwise_.channels();
  auto* ring = reinterpret_cast<float*>(scratch);
  std::byte* room = scratch + ring_bytes();
  const Workers alone = call.workers.Serial(room);
  const bool sums = call.epilogue != nullptr && call.epilogue->HasSums();
  int64_t made = 0;  // The source's lines before this one are in the ring, or not wanted.
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t top = height_.InputAt(line % height_.output, 0);
    const int64_t image = line / height_.output * height_.input;
    const int64_t end = image + std::clamp<int64_t>(top + height_.reach(), 0, height_.input);
    for (made = std::max(made, image + std::clamp<int64_t>(top, 0, height_.input)); made < end;
         ++made) {
      float* to = ring + made % height_.reach() * width_ * wide;
      const Activating activating(activation_, operands, to, wide);
      pointwise_->Run({call.first + made * width_ * channels_, pointwise_weights, to,
                       /*packed=*/true, nullptr, alone, &activating});
    }
    for (int64_t index = 0; index < depthwise_.slices(); ++index) {
      const Interval slice = depthwise_.ChannelsOf({index, index + 1});
      depthwise_.ForEachLine(
          ring, depthwise_.PositionsOf({line, line + 1}), slice, room, nullptr,
          [&](const DepthwiseLoops<float>& loops, const DepthwiseLine<float>& pixels, int64_t at) {
            loops.filter(pixels, call.second + slice.begin, call.result + at);
          });
    }
    if (!sums) Finish(call, {line, line + 1}, scratch);
  }
  if (sums) Finish(call, lines, scratch);
}

void ExpandedDepthwise::Finish(const ConvCall<float>& call, Interval lines,
                               std::byte* scratch) const {
  if (call.epilogue == nullptr) return;
  grid_.ForEachPart(*call.epilogue, {lines, {0, 1}},
                    [&](int64_t part, const Grid::Rectangle& done) {
                      FinishInPieces(*call.epilogue, part, depthwise_.PositionsOf(done.rows),
                                     {0, depthwise_.channels()}, scratch);
                    });
}

}  // namespace flatgrad::kernels
