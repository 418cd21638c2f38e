// Products in which each row belongs to a group, and meets only that group's matrix.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// The first operand is x [rows, k], and the last int64[rows] names their groups. A row whose group
// does not exist is zeros, or adds nothing. None is empty.
struct GroupedProduct {
  enum Form : uint8_t {
    kPlain,       // x, matrices [groups, k, n] -> [rows, n]
    kTransposed,  // x, matrices [groups, n, k] -> [rows, n]
    kOuter,       // x, y [rows, n] -> [groups, k, n], which is x' y over the rows of each group
  };
  static constexpr bool kFused = true;

  Form form;
  int64_t groups;

  const char* name() const { return "grouped_product"; }
  Attrs Parameters() const { return {{"form", static_cast<int>(form)}, {"groups", groups}}; }
  int64_t Columns(TypeSpan inputs) const { return inputs[1].shape[form == kPlain ? 2 : 1]; }
  Types Infer(TypeSpan inputs) const {
    const Shape& x = inputs[0].shape;
    const int64_t n = Columns(inputs);
    return {{inputs[0].dtype, form == kOuter ? Shape{groups, x[1], n} : Shape{x[0], n}}};
  }
  double Flops(TypeSpan inputs) const {
    return 2 * static_cast<double>(inputs[0].size()) * static_cast<double>(Columns(inputs));
  }

  void Reference(const Arrays& arrays) const {
    const int64_t k = arrays.input_types[0].shape[1];
    const int64_t n = Columns(arrays.input_types);
    VisitFloat(arrays.input_types[0].dtype, [&]<typename T>(T) {
      std::fill_n(arrays.output<T>(0), arrays.output_types[0].size(), 0);
      for (int64_t row = 0; row < arrays.input_types[0].shape[0]; ++row) {
        const int64_t group = arrays.input<int64_t>(2)[row];
        for (int64_t i = 0; i < k && group >= 0 && group < groups; ++i) {
          for (int64_t j = 0; j < n; ++j) {
            const int64_t in_row = row * n + j;
            const int64_t in_matrix = group * k * n + (form == kTransposed ? j * k + i : i * n + j);
            arrays.output<T>(0)[form == kOuter ? in_matrix : in_row] +=
                arrays.input<T>(0)[row * k + i] *
                arrays.input<T>(1)[form == kOuter ? in_row : in_matrix];
          }
        }
      }
    });
  }
};

}  // namespace flatgrad::primitives
