// The way down through decision trees.
#pragma once

#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// float64 x [rows, features], int64 branches, a float64 split for each, an int64 link to each
// tree's root -> the int64 leaf [1, rows, trees] that each row reaches. A link is a branch, or
// ~leaf.
struct FindLeaves {
  // One row of the operand `branches`.
  struct Branch {
    int64_t feature;
    int64_t test;
    int64_t nan_passes;
    int64_t if_true;
    int64_t if_false;
  };
  int64_t leaves;

  const char* name() const { return "find_leaves"; }
  Attrs Parameters() const { return {{"leaves", leaves}}; }
  double Flops(TypeSpan inputs) const {
    return 1024 * static_cast<double>(Infer(inputs)[0].size());
  }
  Types Infer(TypeSpan inputs) const {
    return {{kInt64, {1, inputs[0].shape[0], inputs[3].size()}}};
  }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, arrays.output_types[0].size()); }
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    const int64_t features = arrays.input_types[0].shape[1];
    const int64_t branches = arrays.input_types[2].size();
    const int64_t trees = arrays.input_types[3].size();
    for (int64_t walk = begin; walk < end; ++walk) {
      const double* row = arrays.input<double>(0) + walk / trees * features;
      int64_t link = arrays.input<int64_t>(3)[walk % trees];
      for (int64_t steps = 0; link >= 0; ++steps) {
        if (link >= branches) Refuse("branch ", link, " is not among the ", branches);
        if (steps == branches) Refuse("the branches form a cycle through branch ", link);
        const Branch& branch = arrays.input<Branch>(1)[link];
        if (branch.feature < 0 || branch.feature >= features) {
          Refuse("a tree tests feature ", branch.feature, ", but x has ", features);
        }
        const double x = row[branch.feature];
        const bool passes = Passes(branch.test, x, arrays.input<double>(2)[link]) ||
                            (branch.nan_passes != 0 && std::isnan(x));
        link = passes ? branch.if_true : branch.if_false;
      }
      if (~link >= leaves) Refuse("leaf ", ~link, " is not among the ", leaves);
      arrays.output<int64_t>(0)[walk] = ~link;
    }
  }

  static bool Passes(int64_t test, double x, double split) {
    const bool results[] = {x <= split, x < split, split <= x, split < x, x == split, x != split};
    if (test < 0 || test >= std::ssize(results)) Refuse("there is no test number ", test);
    return results[test];
  }
};

}  // namespace flatgrad::primitives
