// The forward pass and the weight gradient of a convolution with strides of 1 and too few filters
// to fill a vector.
//
// A patch (conv_patches.h) is split into one plane for each channel, and lanes run along a whole
// plane, across the ends of its lines. The forward pass drops what it computes between the lines.
// The weight gradient has zeros for dy there, which would turn an infinity in x into NaNs in taps
// that never meet it. So one that is not finite is computed again, by the direct method.
#include <cmath>
#include <vector>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_patches.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/planar_loops.h"

namespace flatgrad::kernels {
namespace {

// A task's scratch holds the planes of y, those of x, and the patch that they come from.
template <typename T>
class PlanarConv final : public Conv<T> {
 public:
  PlanarConv(const ConvShape& shape, ConvPass pass)
      : forward_(pass == ConvPass::kForward),
        channels_(shape.in_channels),
        filters_(shape.out_channels),
        patches_(shape, ConvPass::kForward,
                 {.element_bytes = kBytes,
                  .channels = channels_,
                  .pixels = kResultBytes / kBytes / filters_,
                  .patch_bytes = FindGemmBlocks<T>().block_elements * kBytes}),
        x_step_(OddLines<T>(patches_.patch_elements() / patches_.pixel_pitch() + lanes_)),
        y_step_(OddLines<T>(SpanOf(std::ssize(walk().pixel_offsets)))) {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      for (const int64_t tap : walk().tap_offsets)
        offsets_.push_back(channel * x_step_ + tap / patches_.pixel_pitch());
    }
    last_tap_ = std::ranges::max(walk().tap_offsets) / patches_.pixel_pitch();
    while (line_ < std::ssize(walk().pixel_offsets) && PlaceOf(line_) == line_) ++line_;
    for (int64_t pixel = 0; pixel < std::ssize(walk().pixel_offsets); pixel += line_) {
      line_places_.push_back(PlaceOf(pixel));
    }
    part_blocks_ = forward_ ? 1 : DivideRoundingUp(patches_.blocks(), AffordableParts(shape));
    parts_ = DivideRoundingUp(patches_.blocks(), part_blocks_);
    partials_ = {forward_ ? 1 : parts_, shape.weights()};
    const int64_t room =
        filters_ * y_step_ + channels_ * x_step_ + WholeLines<T>(patches_.patch_elements());
    this->needs_ = {.scratch_bytes = partials_.scratch_bytes(),
                    .thread_scratch_bytes = room * kBytes,
                    .epilogue_parts = forward_ ? parts_ : 0,
                    .splits = parts_ > 1};
    if (forward_) return;
    direct_ = MakeDirectConv<T>(shape, pass);
    for (const auto bytes : {&Needs::scratch_bytes, &Needs::thread_scratch_bytes}) {
      this->needs_.*bytes = std::max(this->needs_.*bytes, direct_->needs().*bytes);
    }
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(parts_, [&](int64_t part, std::byte* scratch) {
      forward_ ? Filter(call, part, scratch) : Correlate(call, part, reinterpret_cast<T*>(scratch));
    });
    partials_.AddUp(call);
    const auto is_finite = [](T sum) { return std::isfinite(sum); };
    if (direct_ && !std::all_of(call.result, call.result + partials_.size, is_finite)) {
      direct_->Run(call);
    }
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);
  static constexpr int64_t kResultBytes = 24 << 10;  // The planes of y stay in the L1 cache.

  const Patches::Phase& walk() const { return patches_.phases()[0]; }
  int64_t PlaceOf(int64_t pixel) const {
    return walk().pixel_offsets[pixel] / patches_.pixel_pitch();
  }
  int64_t SpanOf(int64_t pixels) const { return PlaceOf(pixels - 1) + 1; }

  // Fills the planes of x for the first `pixels` of a block.
  PlanarProduct<T> Prepare(const T* images, const Patches::Index& origin, int64_t pixels,
                           T* room) const {
    T* x = room + filters_ * y_step_;
    T* patch = channels_ == 1 ? x : x + channels_ * x_step_;
    const int64_t span = SpanOf(pixels);
    const int64_t used = span + last_tap_;
    patches_.Fill(origin, images, channels_, channels_, patch);
    if (channels_ > 1)
      CopyMatrix<T>(copy_, x, {x_step_, 1}, {patch, {1, patches_.pixel_pitch()}}, channels_, used);
    const int64_t whole = RoundUp(span, lanes_);
    for (int64_t c = 0; c < channels_; ++c) std::fill_n(x + c * x_step_ + used, whole - span, 0);
    return {x, offsets_.data(), std::ssize(offsets_), filters_, whole, y_step_};
  }

  void Filter(const ConvCall<T>& call, int64_t block, std::byte* scratch) const {
    const Patches::Index origin = patches_.Origin(block);
    const int64_t pixels = patches_.PixelCount(origin, walk());
    const int64_t first = patches_.FirstTarget(origin);
    T* y = reinterpret_cast<T*>(scratch);
    loops_.filter(Prepare(call.first, origin, pixels, y), call.second, y);
    for (int64_t line = 0; line * line_ < pixels; ++line) {
      CopyMatrix<T>(copy_, call.result + (first + line * line_) * filters_, {filters_, 1},
                    {y + line_places_[line], {1, y_step_}}, Piece(pixels, line_, line).size(),
                    filters_);
    }
    if (call.epilogue != nullptr) call.epilogue->Run(block, {first, pixels, 0, filters_}, scratch);
  }

  void Correlate(const ConvCall<T>& call, int64_t part, T* dy) const {
    T* dw = partials_.Of(call, part);
    std::fill_n(dw, partials_.size, 0);
    int64_t cleared_for = 0;  // Blocks of one size have their gaps in the same places.
    const Interval blocks = Piece(patches_.blocks(), part_blocks_, part);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Patches::Index origin = patches_.Origin(block);
      const int64_t pixels = patches_.PixelCount(origin, walk());
      const int64_t first = patches_.FirstTarget(origin);
      if (pixels != cleared_for) std::fill_n(dy, filters_ * y_step_, 0);
      cleared_for = pixels;
      for (int64_t line = 0; line * line_ < pixels; ++line) {
        CopyMatrix<T>(copy_, dy + line_places_[line], {y_step_, 1},
                      {call.second + (first + line * line_) * filters_, {1, filters_}}, filters_,
                      Piece(pixels, line_, line).size());
      }
      loops_.correlate(Prepare(call.first, origin, pixels, dy), dy, dw);
    }
  }

  PlanarLoops<T> loops_ = FindPlanarLoops();
  CopyLoop copy_ = FindCopyLoop(kBytes);
  int64_t lanes_ = FindGemmBlocks<T>().lanes;
  bool forward_;
  int64_t channels_;
  int64_t filters_;
  Patches patches_;
  int64_t x_step_;  // From one plane to the next.
  int64_t y_step_;
  std::vector<int64_t> offsets_;  // In the order of a filter's weights.
  int64_t last_tap_ = 0;
  int64_t line_ = 0;  // This many pixels of a block are adjacent in a plane.
  std::vector<int64_t> line_places_;
  int64_t part_blocks_ = 1;
  int64_t parts_ = 1;
  PartialWeights<T> partials_;
  std::unique_ptr<Conv<T>> direct_;  // For the weight gradient.
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakePlanarConv(const ConvShape& shape, ConvPass pass) {
  return std::make_unique<PlanarConv<T>>(shape, pass);
}

template std::unique_ptr<Conv<float>> MakePlanarConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakePlanarConv(const ConvShape&, ConvPass);

}  // namespace flatgrad::kernels
