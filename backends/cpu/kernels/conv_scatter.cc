// The input gradient of a convolution with too few input channels to fill a vector.
//
// One line of a window covers kernel * in_channels adjacent elements of dx, so these are the
// columns of the product. Each pixel of dy adds such a stretch to a band of dx that has room for
// the padding, and the stretches overlap. A task is one band.
#include <algorithm>
#include <map>
#include <vector>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/indexed_product.h"

namespace flatgrad::kernels {
namespace {

// A band, and the lines of dy that reach it, stay in the L1 and the L2 cache at these sizes.
constexpr int64_t kBandElements = 6 << 10;
constexpr int64_t kUpstreamElements = 32 << 10;

template <typename T>
class ScatterConv final : public Conv<T> {
 public:
  explicit ScatterConv(const ConvShape& shape)
      : shape_(shape),
        columns_(width().kernel * shape.in_channels),
        line_weights_(blocks_.PackedElements(shape.out_channels, columns_)),
        line_(shape.in_channels *
              (width().pad +
               std::max(width().input, width().InputAt(width().output - 1, width().kernel)))) {
    const int64_t stride = std::min(height().stride, height().input);
    const int64_t most =
        std::min(kBandElements / line_,
                 stride * (kUpstreamElements / (width().output * shape.out_channels)));
    band_lines_ = EvenLength(height().input, most);
    bands_ = DivideRoundingUp(height().input, band_lines_);
    for (int64_t filter = 0; filter < shape.out_channels; ++filter) depths_.push_back(filter);
    for (int64_t band = 0; band < bands_; ++band) {
      for (int64_t tap = 0; tap < height().kernel; ++tap) {
        const int64_t lines = LinesReaching(Piece(height().input, band_lines_, band), tap).size();
        if (!rows_.contains(lines)) rows_[lines] = ListRows(lines);
      }
    }
    const int64_t tasks = shape.batch * depth().input * bands_;
    this->needs_ = {
        .thread_scratch_bytes = (BandRoom() + WholeLines<T>(line_weights_)) * int64_t{sizeof(T)},
        .epilogue_parts = tasks,
        .splits = tasks > 1};
  }

  bool prefers_packed() const override { return true; }
  int64_t packed_elements() const override {
    return depth().kernel * height().kernel * line_weights_;
  }
  void Pack(const T* weights, T* packed, const Workers& /*workers*/) const override {
    for (int64_t line = 0; line < depth().kernel * height().kernel; ++line) {
      PackLine(weights, line, packed + line * line_weights_);
    }
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(this->needs_.epilogue_parts,
                     [&](int64_t task, std::byte* scratch) { RunTask(call, task, scratch); });
  }

 private:
  // The offsets of the pixels in some lines of dy, and of their stretches in a band.
  struct Rows {
    std::vector<int64_t> upstream;
    std::vector<int64_t> band;
  };

  const WindowAxis& depth() const { return shape_.window.axes[0]; }
  const WindowAxis& height() const { return shape_.window.axes[1]; }
  const WindowAxis& width() const { return shape_.window.axes[2]; }
  int64_t BandRoom() const { return WholeLines<T>(band_lines_ * line_); }

  Interval LinesReaching(Interval band, int64_t tap) const {
    return StepsInside(height().InputAt(0, tap) - band.begin, height().stride, height().output,
                       band.size());
  }

  // Stretches that overlap come far apart: a load waits long for a store that it partly covers.
  Rows ListRows(int64_t lines) const {
    const int64_t apart = DivideRoundingUp(width().kernel, width().stride);
    Rows rows;
    for (int64_t first = 0; first < apart; ++first) {
      for (int64_t y = 0; y < lines; ++y) {
        for (int64_t x = first; x < width().output; x += apart) {
          rows.upstream.push_back((y * width().output + x) * shape_.out_channels);
          rows.band.push_back(y * height().stride * line_ +
                              x * width().stride * shape_.in_channels);
        }
      }
    }
    return rows;
  }

  // One line of the window as panels of [filter][tap][channel].
  void PackLine(const T* weights, int64_t line, T* to) const {
    const int64_t channels = shape_.in_channels;
    const int64_t taps = shape_.window.taps();
    for (int64_t first = 0; first < columns_; first += blocks_.panel_columns) {
      const int64_t count =
          RoundUp(std::min<int64_t>(columns_ - first, blocks_.panel_columns), blocks_.lanes);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t column = std::min(first + j, columns_ - 1);
        const T* from =
            weights + column % channels * taps + line * width().kernel + column / channels;
        for (int64_t filter = 0; filter < shape_.out_channels; ++filter) {
          to[filter * count + j] = from[filter * channels * taps];
        }
      }
      to += count * shape_.out_channels;
    }
  }

  // Adds what one plane of dy gives through one plane of the window.
  void AddPlane(const ConvCall<T>& call, const T* dy, int64_t plane_tap, Interval lines,
                T* band) const {
    for (int64_t tap = 0; tap < height().kernel; ++tap) {
      const Interval reaching = LinesReaching(lines, tap);
      if (reaching.size() == 0) continue;
      const int64_t line = plane_tap * height().kernel + tap;
      if (!call.packed) PackLine(call.second, line, band + BandRoom());
      const T* weights = call.packed ? call.second + line * line_weights_ : band + BandRoom();
      const Rows& rows = rows_.at(reaching.size());
      for (int64_t first = 0; first < columns_; first += blocks_.panel_columns) {
        loops_.multiply(
            {.a = dy + reaching.begin * width().output * shape_.out_channels,
             .a_rows = rows.upstream.data(),
             .a_depths = depths_.data(),
             .b = weights + first * shape_.out_channels,
             .c = band + (height().InputAt(reaching.begin, tap) - lines.begin) * line_ + first,
             .c_rows = rows.band.data(),
             .rows = std::ssize(rows.band),
             .columns = std::min<int64_t>(columns_ - first, blocks_.panel_columns),
             .depth = shape_.out_channels,
             .accumulate = true});
      }
    }
  }

  void RunTask(const ConvCall<T>& call, int64_t task, std::byte* scratch) const {
    const int64_t plane = task / bands_;
    const Interval lines = Piece(height().input, band_lines_, task % bands_);
    T* band = reinterpret_cast<T*>(scratch);
    std::fill_n(band, lines.size() * line_, 0);
    for (int64_t tap = 0; tap < depth().kernel; ++tap) {
      const Interval z = StepsInside(depth().InputAt(0, tap) - plane % depth().input,
                                     depth().stride, depth().output, 1);
      if (z.size() == 0) continue;
      const int64_t dy_plane = plane / depth().input * depth().output + z.begin;
      AddPlane(call, call.first + dy_plane * height().output * width().output * shape_.out_channels,
               tap, lines, band);
    }
    const int64_t channels = shape_.in_channels;
    const int64_t first = (plane * height().input + lines.begin) * width().input;
    for (int64_t y = 0; y < lines.size(); ++y) {
      std::copy_n(band + y * line_ + width().pad * channels, width().input * channels,
                  call.result + (first + y * width().input) * channels);
    }
    if (call.epilogue == nullptr) return;
    call.epilogue->Run(task, {first, lines.size() * width().input, 0, channels}, scratch);
  }

  const GemmBlocks<T>& blocks_ = FindGemmBlocks<T>();
  IndexedLoops<T> loops_ = FindIndexedLoops();
  ConvShape shape_;
  int64_t columns_;
  int64_t line_weights_;  // Packed.
  int64_t line_;          // Elements in a line of a band.
  int64_t band_lines_ = 1;
  int64_t bands_ = 1;
  std::vector<int64_t> depths_;
  std::map<int64_t, Rows> rows_;  // By the number of lines.
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeScatterConv(const ConvShape& shape) {
  return std::make_unique<ScatterConv<T>>(shape);
}

template std::unique_ptr<Conv<float>> MakeScatterConv(const ConvShape&);
template std::unique_ptr<Conv<double>> MakeScatterConv(const ConvShape&);

}  // namespace flatgrad::kernels
