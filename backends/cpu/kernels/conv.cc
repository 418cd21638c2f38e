#include "backends/cpu/kernels/conv.h"

#include <cmath>

#include "backends/cpu/kernels/chunk_loops.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/winograd_loops.h"

namespace flatgrad::kernels {
namespace {

bool FitsWinograd(const ConvShape& shape) {
  const auto is_plain = [](const WindowAxis& axis, int64_t kernel) {
    return axis.kernel == kernel && axis.stride == 1 && axis.dilation == 1;
  };
  const auto& [depth, height, width] = shape.window.axes;
  return shape.groups == 1 && is_plain(height, 3) && is_plain(width, 3) && is_plain(depth, 1) &&
         depth.pad == 0 && depth.input == depth.output;
}

// The taps of a few channels must fit in cache, and for the weight gradient those of a vector of
// channels, for a whole panel of filters.
bool FitsChunks(const ConvShape& shape, ConvPass pass) {
  return shape.groups == 1 && shape.window.taps() <= (pass == ConvPass::kWeightGradient ? 32 : 256);
}

// Estimates of a method's time, counted in vector multiply-adds. The overheads in them are fitted
// to the times of each pass on layers of LeNet-5 and ResNet-18, and on thin and grouped ones.
class Costs {
 public:
  Costs(const ConvShape& shape, ConvPass pass, const ConvOperands& operands)
      : shape_(shape),
        pass_(pass),
        backward_(pass == ConvPass::kInputGradient),
        operands_(operands),
        lanes_(operands.element_bytes == 4 ? FindGemmBlocks<float>().lanes
                                           : FindGemmBlocks<double>().lanes) {}

  double Of(ConvMethod method) const {
    switch (method) {
      case ConvMethod::kDirect:
        return Direct();
      case ConvMethod::kWinograd:
        return 1.25 * Winograd() + Pack();  // A small gain is not worth the rounding.
      case ConvMethod::kDepthwise:
        return 0;
      case ConvMethod::kScatter:
        return Scatter();
      case ConvMethod::kPlanar:
        return Planar();
      case ConvMethod::kChunked:
        return Chunked(1);
      case ConvMethod::kRounded:
        return operands_.may_round ? Chunked(2) : HUGE_VAL;
    }
    return 0;
  }

 private:
  static double Real(int64_t count) { return static_cast<double>(count); }
  double Vectors(int64_t count) const { return Real(DivideRoundingUp(count, lanes_)); }
  int64_t summed() const { return backward_ ? shape_.out_channels : shape_.in_channels; }
  int64_t columns() const { return backward_ ? shape_.in_channels : shape_.out_channels; }

  // A panel of one vector is bound by its loads.
  double Product(double rows, int64_t width, double depth, double store) const {
    return rows * std::max(1.3, Vectors(width)) * (depth + store);
  }

  // Of weights that change from run to run, as they come from memory. Few are in cache.
  double Pack() const {
    if (operands_.constant_weights || pass_ == ConvPass::kWeightGradient) return 0;
    return shape_.weights() < (16 << 10) ? 0 : 40 * Vectors(shape_.weights());
  }

  double Chunked(int64_t word_size) const {
    constexpr double kNonzeros = 0.5;  // In ResNet-50 they are 0.4 on average.
    constexpr double kNonzeroPairs = 0.7;
    double rows = Real(shape_.batch);  // The pairs of a pixel and a tap.
    for (const WindowAxis& axis : shape_.window.axes) {
      int64_t meetings = 0;
      for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        meetings += StepsInside(axis.InputAt(0, tap), axis.stride, axis.output, axis.input).size();
      }
      rows *= Real(pass_ == ConvPass::kWeightGradient ? axis.kernel * axis.output : meetings);
    }
    const int64_t words = DivideRoundingUp(summed(), word_size);
    const double vectors = Vectors(columns());
    double word = std::max(1.5, vectors);
    if (operands_.rectified) {
      const double nonzeros = word_size == 1 ? kNonzeros : kNonzeroPairs;
      word = std::min(word, nonzeros * std::max(6.0, 1.1 * vectors + 2));
    }
    const double chunk = 20 * Real(word_size) + 2 * vectors;  // Starting a row, and adding it up.
    return rows * (Real(words) * word + Real(DivideRoundingUp(words, kChunkWords)) * chunk) +
           Pack();
  }

  double Direct() const {
    double pixels =
        Real(shape_.batch * (backward_ ? shape_.window.inputs() : shape_.window.outputs()));
    double depth = Real(summed() * shape_.window.taps());
    for (const WindowAxis& axis : shape_.window.axes) depth /= backward_ ? Real(axis.stride) : 1;
    // Its blocks have hundreds of pixels and a panel of 4 vectors, and few cannot be shared evenly.
    double positions = pixels;
    for (const WindowAxis& axis : shape_.window.axes)
      positions /= backward_ ? Real(axis.stride) : 1;
    constexpr double kSharedFlops = 4e6;  // Some 20 us.
    const bool coarse = shape_.flops() >= kSharedFlops && positions >= 32 &&
                        std::ceil(positions / 256) * Vectors(columns()) < 4 * 16;
    return (coarse ? 1.08 : 1) * Product(pixels, columns(), depth, 6) + Pack();
  }

  double Winograd() const {
    constexpr double kImageTransform = 300;
    constexpr double kWeightTransform = 200;
    double tiles = Real(shape_.batch * shape_.window.axes[0].output);
    for (const WindowAxis& axis : {shape_.window.axes[1], shape_.window.axes[2]}) {
      tiles *= Real(DivideRoundingUp(backward_ ? axis.input : axis.output, kWinogradTile));
    }
    return Product(tiles * kWinogradPlanes + kWeightTransform, columns(), Real(summed()), 2) +
           tiles * (Vectors(summed()) + Vectors(columns())) * kImageTransform;
  }

  double Scatter() const {
    const int64_t width = shape_.window.axes.back().kernel;
    const double rows =
        Real(shape_.batch * shape_.window.outputs()) * Real(shape_.window.taps() / width);
    return 1.1 * Product(rows, width * columns(), Real(summed()), 12) + Pack();
  }

  double Planar() const {
    constexpr double kTranspose = 1.2;             // For each element.
    if (columns() >= 2 * lanes_) return HUGE_VAL;  // Its vectors are nearly full already.
    double plane = 1;
    for (const WindowAxis& axis : shape_.window.axes) {
      plane *= Real(plane > 1 ? axis.output + axis.reach() - 1 : axis.output);
    }
    const double products = std::max(2.0, Real(columns())) * Real(summed() * shape_.window.taps());
    return Real(shape_.batch) * plane *
           (1.1 * products / lanes_ + kTranspose * Real(summed() + columns()));
  }

  const ConvShape& shape_;
  ConvPass pass_;
  bool backward_;
  const ConvOperands& operands_;
  int lanes_;
};

}  // namespace

bool MethodFits(ConvMethod method, const ConvShape& shape, ConvPass pass, int element_bytes) {
  switch (method) {
    case ConvMethod::kDirect:
      return true;
    case ConvMethod::kWinograd:
      return FitsWinograd(shape);
    case ConvMethod::kDepthwise:
      return shape.groups > 1 && shape.in_channels == 1 && shape.out_channels == 1;
    case ConvMethod::kScatter:
      return pass == ConvPass::kInputGradient && shape.window.axes.back().dilation == 1;
    case ConvMethod::kPlanar:
      return pass != ConvPass::kInputGradient && shape.groups == 1 &&
             std::ranges::all_of(shape.window.axes,
                                 [](const WindowAxis& axis) { return axis.stride == 1; });
    case ConvMethod::kChunked:
      return element_bytes == 4 && FitsChunks(shape, pass);
    case ConvMethod::kRounded:
      return element_bytes == 4 && FitsChunks(shape, pass) && FindPairBlocks() != nullptr;
  }
  return false;
}

ConvMethod ChooseMethod(const ConvShape& shape, ConvPass pass, const ConvOperands& operands) {
  using enum ConvMethod;
  const Costs costs(shape, pass, operands);
  ConvMethod best = kDirect;
  for (const ConvMethod method : {kWinograd, kDepthwise, kScatter, kPlanar, kChunked, kRounded}) {
    if (!MethodFits(method, shape, pass, operands.element_bytes)) continue;
    if (costs.Of(method) < costs.Of(best)) best = method;
  }
  return best;
}

template <typename T>
std::unique_ptr<Conv<T>> MakeConv(const ConvShape& shape, ConvPass pass, ConvMethod method) {
  switch (method) {
    case ConvMethod::kDirect:
      return MakeDirectConv<T>(shape, pass);
    case ConvMethod::kWinograd:
      return MakeWinogradConv<T>(shape, pass);
    case ConvMethod::kDepthwise:
      return MakeDepthwiseConv<T>(shape, pass);
    case ConvMethod::kScatter:
      return MakeScatterConv<T>(shape);
    case ConvMethod::kPlanar:
      return MakePlanarConv<T>(shape, pass);
    case ConvMethod::kChunked:
    case ConvMethod::kRounded:
      if constexpr (std::is_same_v<T, float>) {
        return MakeChunkedConv(shape, pass, /*pairs=*/method == ConvMethod::kRounded);
      }
  }
  return nullptr;
}

template std::unique_ptr<Conv<float>> MakeConv(const ConvShape&, ConvPass, ConvMethod);
template std::unique_ptr<Conv<double>> MakeConv(const ConvShape&, ConvPass, ConvMethod);

}  // namespace flatgrad::kernels
