// Softmax, its relatives and their gradients, along rows of floats that are not empty. A row that
// holds NaN or +inf, or only -inf, gives NaN, but a zero gradient where its upstream is all zero.
#pragma once

#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// The softmax of the `columns` elements of input 0 from `first` on is exp(x - largest) / sum.
struct SoftmaxTerms {
  SoftmaxTerms(const Arrays& arrays, int64_t first, int64_t columns) {
    for (int64_t i = first; i < first + columns; ++i)
      largest = std::fmax(largest, arrays.Get(0, i));
    for (int64_t i = first; i < first + columns; ++i) sum += std::exp(arrays.Get(0, i) - largest);
  }

  double largest = -HUGE_VAL;
  double sum = 0;
};

// What all four have in common.
struct OverRows {
  static constexpr bool kFused = true;
  double Flops(TypeSpan inputs) const { return 32 * static_cast<double>(inputs[0].size()); }
};

// x -> y
struct Softmax : OverRows {
  int64_t columns;
  bool logarithm;

  const char* name() const { return logarithm ? "log_softmax" : "softmax"; }
  Attrs Parameters() const { return {{"columns", columns}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    for (int64_t first = 0; first < arrays.input_types[0].size(); first += columns) {
      const SoftmaxTerms row(arrays, first, columns);
      for (int64_t i = first; i < first + columns; ++i) {
        const double shifted = arrays.Get(0, i) - row.largest;
        arrays.Set(0, i, logarithm ? shifted - std::log(row.sum) : std::exp(shifted) / row.sum);
      }
    }
  }
};

// y, upstream -> dx
struct SoftmaxBp : OverRows {
  int64_t columns;
  bool logarithm;

  const char* name() const { return logarithm ? "log_softmax_bp" : "softmax_bp"; }
  Attrs Parameters() const { return {{"columns", columns}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    for (int64_t first = 0; first < arrays.input_types[0].size(); first += columns) {
      double sum = 0;
      for (int64_t i = first; i < first + columns; ++i) {
        sum += Chain(arrays.Get(1, i), logarithm ? 1 : arrays.Get(0, i));
      }
      for (int64_t i = first; i < first + columns; ++i) {
        const double y = arrays.Get(0, i);
        const double upstream = arrays.Get(1, i);
        arrays.Set(0, i, logarithm ? upstream - Chain(sum, std::exp(y)) : Chain(upstream - sum, y));
      }
    }
  }
};

// logits [..., classes], int64 labels [...] -> losses, and [rows, 2] for the partner. A label of -1
// has no loss and no gradient.
struct CrossEntropy : OverRows {
  const char* name() const { return "cross_entropy"; }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, inputs[1].shape}, {inputs[0].dtype, {inputs[1].size(), 2}}};
  }

  void Reference(const Arrays& arrays) const {
    const int64_t classes = arrays.input_types[0].shape.back();
    for (int64_t row = 0; row < arrays.input_types[1].size(); ++row) {
      const SoftmaxTerms terms(arrays, row * classes, classes);
      const int64_t label = arrays.input<int64_t>(1)[row];
      const bool counts = label >= 0 && label < classes;
      arrays.Set(0, row,
                 counts
                     ? std::log(terms.sum) - (arrays.Get(0, row * classes + label) - terms.largest)
                     : 0);
      arrays.Set(1, 2 * row, terms.largest);
      arrays.Set(1, 2 * row + 1, 1 / terms.sum);
    }
  }
};

// logits, labels, what CrossEntropy kept, upstream -> the gradient of the logits
struct CrossEntropyBp : OverRows {
  const char* name() const { return "cross_entropy_bp"; }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    const int64_t classes = arrays.input_types[0].shape.back();
    for (int64_t i = 0; i < arrays.input_types[0].size(); ++i) {
      const int64_t row = i / classes;
      const int64_t label = arrays.input<int64_t>(1)[row];
      const double p =
          std::exp(arrays.Get(0, i) - arrays.Get(2, 2 * row)) * arrays.Get(2, 2 * row + 1);
      const double upstream = label >= 0 && label < classes ? arrays.Get(3, row) : 0;
      arrays.Set(0, i, Chain(upstream, i % classes == label ? p - 1 : p));
    }
  }
};

}  // namespace flatgrad::primitives
