// Depthwise convolution over patches (conv_patches.h). Lanes run across the groups, each of which
// is one channel, and a task takes a slice of them.
#include <vector>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_patches.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/indexed_product.h"

namespace flatgrad::kernels {
namespace {

// Long enough to stream from memory, and short enough for a patch to hold several lines.
constexpr int64_t kSliceChannels = 160;

// How both kernels cut their work. A task's scratch holds a patch, and then its slice of the
// weights as [tap][channel].
template <typename T>
struct Slicing {
  Slicing(const ConvShape& shape, ConvPass pass)
      : channels(shape.groups),
        taps(shape.window.taps()),
        width(EvenLength(channels, kSliceChannels, FindGemmBlocks<T>().lanes)),
        count(DivideRoundingUp(channels, width)),
        patches(shape, pass,
                {.element_bytes = sizeof(T),
                 .channels = width,
                 .pixels = (32 << 10) / width,
                 .patch_bytes = FindGemmBlocks<T>().block_elements * int64_t{sizeof(T)}}) {}

  int64_t patch_room() const { return WholeLines<T>(patches.patch_elements()); }
  int64_t scratch_bytes() const { return (patch_room() + WholeLines<T>(taps * width)) * sizeof(T); }

  int64_t channels;
  int64_t taps;
  int64_t width;
  int64_t count;
  Patches patches;
};

template <typename T>
class DepthwiseConv final : public Conv<T> {
 public:
  DepthwiseConv(const ConvShape& shape, ConvPass pass) : slicing_(shape, pass) {
    for (const Patches::Phase& phase : slicing_.patches.phases()) {
      targets_.push_back(phase.targets);
      for (int64_t& target : targets_.back()) target *= slicing_.channels;
    }
    const int64_t tasks = slicing_.patches.blocks() * slicing_.count;
    this->needs_ = {.thread_scratch_bytes = slicing_.scratch_bytes(),
                    .epilogue_parts = tasks,
                    .splits = tasks > 1};
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(slicing_.patches.blocks() * slicing_.count,
                     [&](int64_t task, std::byte* scratch) { RunTask(call, task, scratch); });
  }

 private:
  void RunTask(const ConvCall<T>& call, int64_t task, std::byte* scratch) const {
    const Patches& patches = slicing_.patches;
    const int64_t channels = slicing_.channels;
    const Patches::Index origin = patches.Origin(task / slicing_.count);
    const Interval slice = Piece(channels, slicing_.width, task % slicing_.count);
    T* patch = reinterpret_cast<T*>(scratch);
    T* weights = patch + slicing_.patch_room();
    patches.Fill(origin, call.first + slice.begin, channels, slice.size(), patch);
    patches.ClearGaps(origin, call.result + slice.begin, channels, slice.size());
    for (size_t index = 0; index < targets_.size(); ++index) {
      const Patches::Phase& phase = patches.phases()[index];
      T* to = weights;
      for (const int64_t tap : phase.taps) {
        for (int64_t c = slice.begin; c < slice.end; ++c)
          *to++ = call.second[c * slicing_.taps + tap];
      }
      loops_.lanewise({.a = patch,
                       .a_rows = phase.pixel_offsets.data(),
                       .a_depths = phase.tap_offsets.data(),
                       .b = weights,
                       .c = call.result + patches.FirstTarget(origin) * channels + slice.begin,
                       .c_rows = targets_[index].data(),
                       .rows = patches.PixelCount(origin, phase),
                       .columns = slice.size(),
                       .depth = std::ssize(phase.taps)},
                      slice.size());
    }
    if (call.epilogue == nullptr) return;
    patches.ForEachRun(origin, [&](Interval pixels) {
      FinishInPieces(*call.epilogue, task, {pixels.begin, pixels.size(), slice.begin, slice.size()},
                     scratch);
    });
  }

  IndexedLoops<T> loops_ = FindIndexedLoops();
  Slicing<T> slicing_;
  std::vector<std::vector<int64_t>> targets_;  // For each phase, in elements.
};

// Rows are the taps, and the depth runs over the pixels of one part of the blocks.
template <typename T>
class DepthwiseWeightGradient final : public Conv<T> {
 public:
  explicit DepthwiseWeightGradient(const ConvShape& shape) : slicing_(shape, ConvPass::kForward) {
    for (int64_t tap = 0; tap < slicing_.taps; ++tap) sum_rows_.push_back(tap * slicing_.width);
    const int64_t blocks = slicing_.patches.blocks();
    part_blocks_ = DivideRoundingUp(blocks, DivideRoundingUp(kConvTasks, slicing_.count));
    partials_ = {DivideRoundingUp(blocks, part_blocks_), shape.weights()};
    this->needs_ = {.scratch_bytes = partials_.scratch_bytes(),
                    .thread_scratch_bytes = slicing_.scratch_bytes(),
                    .splits = partials_.parts * slicing_.count > 1};
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(partials_.parts * slicing_.count, [&](int64_t task, std::byte* scratch) {
      RunTask(call, task / slicing_.count,
              Piece(slicing_.channels, slicing_.width, task % slicing_.count),
              reinterpret_cast<T*>(scratch));
    });
    partials_.AddUp(call);
  }

 private:
  // The lines of this many pixels stay in the L1 cache from one vector of channels to the next.
  static constexpr int64_t kDepth = 32;

  void RunTask(const ConvCall<T>& call, int64_t part, Interval slice, T* patch) const {
    const Patches& patches = slicing_.patches;
    const Patches::Phase& walk = patches.phases()[0];
    const int64_t channels = slicing_.channels;
    T* sums = patch + slicing_.patch_room();
    const Interval blocks = Piece(patches.blocks(), part_blocks_, part);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Patches::Index origin = patches.Origin(block);
      patches.Fill(origin, call.first + slice.begin, channels, slice.size(), patch);
      const int64_t pixels = patches.PixelCount(origin, walk);
      for (int64_t first = 0; first < pixels; first += kDepth) {
        loops_.lanewise(
            {.a = patch,
             .a_rows = walk.tap_offsets.data(),
             .a_depths = walk.pixel_offsets.data() + first,
             .b = call.second + (patches.FirstTarget(origin) + first) * channels + slice.begin,
             .c = sums,
             .c_rows = sum_rows_.data(),
             .rows = slicing_.taps,
             .columns = slice.size(),
             .depth = std::min(kDepth, pixels - first),
             .accumulate = block > blocks.begin || first > 0},
            channels);
      }
    }
    T* dw = partials_.Of(call, part) + slice.begin * slicing_.taps;
    for (int64_t c = 0; c < slice.size(); ++c) {
      for (const int64_t row : sum_rows_) *dw++ = sums[row + c];
    }
  }

  IndexedLoops<T> loops_ = FindIndexedLoops();
  Slicing<T> slicing_;
  std::vector<int64_t> sum_rows_;
  int64_t part_blocks_ = 1;
  PartialWeights<T> partials_;
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeDepthwiseConv(const ConvShape& shape, ConvPass pass) {
  if (pass == ConvPass::kWeightGradient) return std::make_unique<DepthwiseWeightGradient<T>>(shape);
  return std::make_unique<DepthwiseConv<T>>(shape, pass);
}

template std::unique_ptr<Conv<float>> MakeDepthwiseConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakeDepthwiseConv(const ConvShape&, ConvPass);

}  // namespace flatgrad::kernels
