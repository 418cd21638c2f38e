#include "flatgrad/ops/kernels/conv.h"

#include <vector>

#include "flatgrad/ops/kernels/conv_methods.h"

namespace flatgrad::kernels {
namespace {

// Calls term(x, w, y) with the indices of every product x * w that is a term of y.
template <typename Term>
void ForEachTerm(const ConvShape& shape, const Term& term) {
  const Window& window = shape.window;
  const int64_t taps = window.taps();
  const int64_t filters = shape.groups * shape.out_channels;
  for (int64_t pixel = 0; pixel < shape.batch * window.outputs(); ++pixel) {
    const int64_t image = pixel / window.outputs() * window.inputs();
    for (int64_t filter = 0; filter < filters; ++filter) {
      const int64_t group = filter / shape.out_channels;
      ForEachTap(window, pixel % window.outputs(), [&](int64_t tap, int64_t input) {
        const int64_t x = ((image + input) * shape.groups + group) * shape.in_channels;
        const int64_t w = filter * shape.in_channels * taps + tap;
        for (int64_t c = 0; c < shape.in_channels; ++c) {
          term(x + c, w + c * taps, pixel * filters + filter);
        }
      });
    }
  }
}

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeConv(const ConvShape& shape, ConvPass pass) {
  return MakeDirectConv<T>(shape, pass);
}

template <typename T>
void PlainConv(const ConvShape& shape, ConvPass pass, const T* first, const T* second, T* result) {
  const int64_t images = shape.batch * shape.groups;
  std::vector<double> sums;
  if (pass == ConvPass::kForward) {
    sums.resize(images * shape.window.outputs() * shape.out_channels);
    ForEachTerm(shape,
                [&](int64_t x, int64_t w, int64_t y) { sums[y] += double{first[x]} * second[w]; });
  } else if (pass == ConvPass::kInputGradient) {
    sums.resize(images * shape.window.inputs() * shape.in_channels);
    ForEachTerm(shape,
                [&](int64_t x, int64_t w, int64_t y) { sums[x] += double{first[y]} * second[w]; });
  } else {
    sums.resize(shape.weights());
    ForEachTerm(shape,
                [&](int64_t x, int64_t w, int64_t y) { sums[w] += double{first[x]} * second[y]; });
  }
  std::ranges::transform(sums, result, [](double sum) { return static_cast<T>(sum); });
}

template std::unique_ptr<Conv<float>> MakeConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakeConv(const ConvShape&, ConvPass);
template void PlainConv(const ConvShape&, ConvPass, const float*, const float*, float*);
template void PlainConv(const ConvShape&, ConvPass, const double*, const double*, double*);

}  // namespace flatgrad::kernels
