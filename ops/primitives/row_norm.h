// Layer and RMS normalisation of rows of floats that are not empty, and their gradients.
#pragma once

#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// x, [scale, bias] -> y, moments [rows, 3]. The moments are the mean in two parts, which keeps
// x - mean accurate where the mean is far larger than the deviation, and the inverse deviation.
struct RowNorm {
  static constexpr bool kFused = true;
  int64_t columns;
  bool centred;  // False for RMS normalisation, which takes the mean as 0.
  double epsilon;

  const char* name() const { return "row_norm"; }
  Attrs Parameters() const {
    return {{"columns", columns}, {"centred", centred}, {"epsilon", epsilon}};
  }
  double Flops(TypeSpan inputs) const { return 16 * static_cast<double>(inputs[0].size()); }
  bool KeepsRowsApart(TypeSpan inputs) const { return inputs[0].shape.back() == columns; }
  Types Infer(TypeSpan inputs) const {
    return {inputs[0], {inputs[0].dtype, {inputs[0].size() / columns, 3}}};
  }

  void Reference(const Arrays& arrays) const {
    const auto count = static_cast<double>(columns);
    for (int64_t row = 0; row < arrays.output_types[1].shape[0]; ++row) {
      const auto x = [&](int64_t i) { return arrays.Get(0, row * columns + i); };
      double sum = 0;
      double squares = 0;
      for (int64_t i = 0; centred && i < columns; ++i) sum += x(i);
      const double mean = sum / count;
      for (int64_t i = 0; i < columns; ++i) squares += (x(i) - mean) * (x(i) - mean);
      const double inverse = 1 / std::sqrt(squares / count + epsilon);
      for (int64_t i = 0; i < columns; ++i) {
        const double y = (x(i) - mean) * inverse;
        arrays.Set(0, row * columns + i,
                   arrays.input_types.size() > 1 ? y * arrays.Get(1, i) + arrays.Get(2, i) : y);
      }
      const double rounded =
          arrays.input_types[0].dtype == kFloat32 ? static_cast<float>(mean) : mean;
      arrays.Set(1, 3 * row, rounded);
      arrays.Set(1, 3 * row + 1, mean - rounded);
      arrays.Set(1, 3 * row + 2, inverse);
    }
  }
};

// x, moments, upstream, [scale] -> dx, [dscale, dbias]. A row whose upstream is all zero adds
// nothing to any of them, even if it is not finite.
struct RowNormBp {
  static constexpr bool kFused = true;
  RowNorm forward;

  const char* name() const { return "row_norm_bp"; }
  Attrs Parameters() const { return forward.Parameters(); }
  double Flops(TypeSpan inputs) const { return forward.Flops(inputs); }
  Types Infer(TypeSpan inputs) const {
    return inputs.size() > 3 ? Types{inputs[0], inputs[3], inputs[3]} : Types{inputs[0]};
  }

  // With n the normalised row and g its gradient, dx = (g - mean(g) - n mean(g n)) / deviation.
  void Reference(const Arrays& arrays) const {
    const int64_t columns = forward.columns;
    const bool affine = arrays.input_types.size() > 3;
    std::vector<double> d_scale(columns);
    std::vector<double> d_bias(columns);
    for (int64_t row = 0; row < arrays.input_types[1].shape[0]; ++row) {
      const auto moment = [&](int index) { return arrays.Get(1, 3 * row + index); };
      const auto upstream = [&](int64_t i) { return arrays.Get(2, row * columns + i); };
      const auto g = [&](int64_t i) { return Chain(upstream(i), affine ? arrays.Get(3, i) : 1); };
      const auto n = [&](int64_t i) {
        return (arrays.Get(0, row * columns + i) - moment(0) - moment(1)) * moment(2);
      };
      double mean_g = 0;
      double mean_gn = 0;
      for (int64_t i = 0; i < columns; ++i) {
        if (forward.centred) mean_g += g(i) / static_cast<double>(columns);
        mean_gn += Chain(g(i), n(i)) / static_cast<double>(columns);
        d_scale[i] += Chain(upstream(i), n(i));
        d_bias[i] += upstream(i);
      }
      for (int64_t i = 0; i < columns; ++i) {
        arrays.Set(0, row * columns + i, Chain(g(i) - mean_g - Chain(mean_gn, n(i)), moment(2)));
      }
    }
    for (int64_t i = 0; affine && i < columns; ++i) {
      arrays.Set(1, i, d_scale[i]);
      arrays.Set(2, i, d_bias[i]);
    }
  }
};

}  // namespace flatgrad::primitives
