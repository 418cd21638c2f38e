// The input gradient of a convolution with too few input channels to fill a vector.
//
// One line of a window covers kernel * in_channels adjacent elements of dx, so these are the
// columns of the product. Each pixel of dy adds such a stretch to a band of dx that has a margin
// for the window, and the stretches overlap. A task is one band: some lines, or a segment of them.
// It takes the groups in turn.
#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/indexed_product.h"

namespace flatgrad::kernels {
namespace {

// A band, and the lines of dy that reach it, stay in the L1 and the L2 cache at these sizes.
constexpr int64_t kBandElements = 6 << 10;
constexpr int64_t kUpstreamElements = 32 << 10;
// A segment has at least so many pixels of dy, to pay for reading the weights.
constexpr int64_t kSegmentPixels = 48;

template <typename T>
class ScatterConv final : public Conv<T> {
 public:
  explicit ScatterConv(const ConvShape& shape)
      : shape_(shape),
        columns_(width().kernel * shape.in_channels),
        line_weights_(blocks_.PackedElements(shape.out_channels, columns_)),
        segment_(EvenLength(width().input,
                            std::max({kBandElements / shape.in_channels,
                                      kSegmentPixels * width().stride, 8 * width().kernel}))),
        segments_(DivideRoundingUp(width().input, segment_)),
        line_(shape.in_channels * (segment_ + 2 * margin())) {
    const int64_t stride = std::min(height().stride, height().input);
    const int64_t most =
        std::min(kBandElements / line_,
                 stride * (kUpstreamElements /
                           (DivideRoundingUp(width().output, segments_) * shape.out_channels)));
    band_lines_ = EvenLength(height().input, most);
    bands_ = DivideRoundingUp(height().input, band_lines_);
    for (int64_t filter = 0; filter < shape.out_channels; ++filter) depths_.push_back(filter);
    std::set<int64_t> widths;
    for (int64_t segment = 0; segment < segments_; ++segment) {
      widths.insert(ColumnsReaching(Piece(width().input, segment_, segment)).size());
    }
    for (int64_t band = 0; band < bands_; ++band) {
      for (int64_t tap = 0; tap < height().kernel; ++tap) {
        const int64_t lines = LinesReaching(Piece(height().input, band_lines_, band), tap).size();
        for (const int64_t columns : widths) {
          if (!rows_.contains({lines, columns})) rows_[{lines, columns}] = ListRows(lines, columns);
        }
      }
    }
    const int64_t tasks = shape.batch * depth().input * bands_ * segments_;
    this->needs_ = {.thread_scratch_bytes = WholeLines<T>(band_lines_ * line_) * int64_t{sizeof(T)},
                    .epilogue_parts = tasks,
                    .splits = tasks > 1};
  }

  Packing packing() const override {
    return {.elements = shape_.groups * window_lines() * line_weights_, .always = true};
  }
  void Pack(const T* weights, T* packed, const Workers& workers) const override {
    const int64_t panels = DivideRoundingUp(columns_, blocks_.panel_columns);
    workers.For(shape_.groups * window_lines() * panels, [&](int64_t task, std::byte*) {
      const int64_t first = task % panels * blocks_.panel_columns;
      PackPanel(weights, task / panels, first,
                packed + task / panels * line_weights_ + first * shape_.out_channels);
    });
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(this->needs_.epilogue_parts,
                     [&](int64_t task, std::byte* scratch) { RunTask(call, task, scratch); });
  }

 private:
  static constexpr int64_t kMostColumns = 64;  // In a panel.

  // The offsets of the pixels in some lines of dy, and of their stretches in a band.
  struct Rows {
    std::vector<int64_t> upstream;
    std::vector<int64_t> band;
  };

  const WindowAxis& depth() const { return shape_.window.axes[0]; }
  const WindowAxis& height() const { return shape_.window.axes[1]; }
  const WindowAxis& width() const { return shape_.window.axes[2]; }
  int64_t window_lines() const { return depth().kernel * height().kernel; }
  int64_t filters() const { return shape_.groups * shape_.out_channels; }
  int64_t margin() const { return width().kernel - 1; }

  Interval LinesReaching(Interval band, int64_t tap) const {
    return StepsInside(height().InputAt(0, tap) - band.begin, height().stride, height().output,
                       band.size());
  }

  Interval ColumnsReaching(Interval segment) const {
    return StepsInside(width().InputAt(0, margin()) - segment.begin, width().stride, width().output,
                       segment.size() + margin());
  }

  // Stretches that overlap come far apart: a load waits long for a store that it partly covers.
  Rows ListRows(int64_t lines, int64_t columns) const {
    const int64_t apart = DivideRoundingUp(width().kernel, width().stride);
    Rows rows;
    for (int64_t first = 0; first < apart; ++first) {
      for (int64_t y = 0; y < lines; ++y) {
        for (int64_t x = first; x < columns; x += apart) {
          rows.upstream.push_back((y * width().output + x) * filters());
          rows.band.push_back(y * height().stride * line_ +
                              x * width().stride * shape_.in_channels);
        }
      }
    }
    return rows;
  }

  // The panel that starts at column `first` of one line of the groups' windows, as
  // [filter][tap][channel].
  void PackPanel(const T* weights, int64_t line, int64_t first, T* to) const {
    const int64_t channels = shape_.in_channels;
    const int64_t taps = shape_.window.taps();
    const int64_t count =
        RoundUp(std::min<int64_t>(columns_ - first, blocks_.panel_columns), blocks_.lanes);
    weights += line / window_lines() * shape_.out_channels * channels * taps;
    int64_t offsets[kMostColumns];
    for (int64_t j = 0; j < count; ++j) {
      const int64_t column = std::min(first + j, columns_ - 1);
      offsets[j] =
          column % channels * taps + line % window_lines() * width().kernel + column / channels;
    }
    for (int64_t filter = 0; filter < shape_.out_channels; ++filter, weights += channels * taps) {
      for (int64_t j = 0; j < count; ++j) *to++ = weights[offsets[j]];
    }
  }

  // Adds what one plane of dy gives through one plane of the groups' windows.
  void AddPlane(const ConvCall<T>& call, const T* dy, int64_t plane_tap, Interval lines,
                Interval segment, T* band) const {
    const Interval columns = ColumnsReaching(segment);
    if (columns.size() == 0) return;
    dy += columns.begin * filters();
    band += (width().InputAt(columns.begin, margin()) - segment.begin) * shape_.in_channels;
    for (int64_t tap = 0; tap < height().kernel; ++tap) {
      const Interval reaching = LinesReaching(lines, tap);
      if (reaching.size() == 0) continue;
      const T* weights = call.second + (plane_tap * height().kernel + tap) * line_weights_;
      const Rows& rows = rows_.at({reaching.size(), columns.size()});
      for (int64_t first = 0; first < columns_; first += blocks_.panel_columns) {
        loops_.multiply(
            {.a = dy + reaching.begin * width().output * filters(),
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
    const int64_t plane = task / segments_ / bands_;
    const Interval lines = Piece(height().input, band_lines_, task / segments_ % bands_);
    const Interval segment = Piece(width().input, segment_, task % segments_);
    T* band = reinterpret_cast<T*>(scratch);
    const int64_t own = shape_.in_channels;
    const int64_t channels = shape_.groups * own;
    const int64_t first = (plane * height().input + lines.begin) * width().input + segment.begin;
    for (int64_t group = 0; group < shape_.groups; ++group) {
      std::fill_n(band, lines.size() * line_, 0);
      for (int64_t tap = 0; tap < depth().kernel; ++tap) {
        const Interval z = StepsInside(depth().InputAt(0, tap) - plane % depth().input,
                                       depth().stride, depth().output, 1);
        if (z.size() == 0) continue;
        const int64_t dy_plane = plane / depth().input * depth().output + z.begin;
        const T* dy = call.first + dy_plane * height().output * width().output * filters();
        AddPlane(call, dy + group * shape_.out_channels, group * depth().kernel + tap, lines,
                 segment, band);
      }
      for (int64_t y = 0; y < lines.size(); ++y) {
        CopyMatrix<T>(copy_, call.result + (first + y * width().input) * channels + group * own,
                      {channels, 1}, {band + y * line_ + margin() * own, {own, 1}}, segment.size(),
                      own);
      }
    }
    if (call.epilogue == nullptr) return;
    const int64_t together = segments_ == 1 ? lines.size() : 1;
    for (int64_t y = 0; y < lines.size(); y += together) {
      const int64_t pixel = first + y * width().input;
      FinishInPieces(*call.epilogue, task, {pixel, pixel + together * segment.size()},
                     {0, channels}, scratch);
    }
  }

  const GemmBlocks<T>& blocks_ = FindGemmBlocks<T>();
  IndexedLoops<T> loops_ = FindIndexedLoops();
  CopyLoop copy_ = FindCopyLoop(sizeof(T));
  ConvShape shape_;
  int64_t columns_;
  int64_t line_weights_;  // Packed.
  int64_t segment_;       // Pixels.
  int64_t segments_;
  int64_t line_;  // Elements in a line of a band.
  int64_t band_lines_ = 1;
  int64_t bands_ = 1;
  std::vector<int64_t> depths_;
  std::map<std::pair<int64_t, int64_t>, Rows> rows_;  // By the numbers of lines and columns.
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeScatterConv(const ConvShape& shape) {
  return std::make_unique<ScatterConv<T>>(shape);
}

template std::unique_ptr<Conv<float>> MakeScatterConv(const ConvShape&);
template std::unique_ptr<Conv<double>> MakeScatterConv(const ConvShape&);

}  // namespace flatgrad::kernels
