// Adds what the taps of a sliding window saw back up into images.
#pragma once

#include "ops/primitives/primitive.h"
#include "ops/primitives/window.h"

namespace flatgrad::primitives {

// x [images, taps, places] of float32, float64, int64 or uint64 -> [images, pixels]. What falls on
// the padding is dropped, and each pixel's terms are added in the order of their taps.
struct Fold {
  Window window;

  const char* name() const { return "fold"; }
  Attrs Parameters() const { return {{"window", EncodeWindow(window)}}; }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, {inputs[0].shape[0], window.inputs()}}};
  }

  void Reference(const Arrays& arrays) const {
    const TensorType& x = arrays.input_types[0];
    VisitWide(x.dtype, [&]<typename T>(T) {
      std::fill_n(arrays.output<T>(0), arrays.output_types[0].size(), 0);
      for (int64_t image = 0; image < x.shape[0]; ++image) {
        for (int64_t place = x.shape[2]; place-- > 0;) {
          ForEachTap(window, place, [&](int64_t tap, int64_t pixel) {
            arrays.output<Wrapping<T>>(0)[image * window.inputs() + pixel] +=
                arrays.input<T>(0)[(image * x.shape[1] + tap) * x.shape[2] + place];
          });
        }
      }
    });
  }
};

}  // namespace flatgrad::primitives
