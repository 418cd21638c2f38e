// The way down through decision trees.
#pragma once

#include <cmath>

#include "ops/primitives/indexed.h"

namespace flatgrad::primitives {

// x [rows, features] of float32 or float64, int64 branches, a float64 split for each, an int64 link
// to each tree's root -> the int64 leaf [1, rows, trees] that each row reaches. A link is a branch,
// or ~leaf.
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

  void Reference(const Arrays& arrays) const {
    const int64_t trees = arrays.input_types[3].size();
    for (int64_t walk = 0, walks = arrays.output_types[0].size(); walk < walks; ++walk) {
      arrays.output<int64_t>(0)[walk] = LeafOf(arrays, walk / trees, walk % trees);
    }
  }

  int64_t LeafOf(const Arrays& arrays, int64_t row, int64_t tree) const {
    const int64_t features = arrays.input_types[0].shape[1];
    const int64_t branches = arrays.input_types[2].size();
    int64_t link = arrays.input<int64_t>(3)[tree];
    for (int64_t steps = 0; link >= 0; ++steps) {
      if (link >= branches) Refuse("branch ", link, " is not among the ", branches);
      if (steps == branches) Refuse("the branches form a cycle through branch ", link);
      const Branch& branch = arrays.input<Branch>(1)[link];
      if (branch.feature < 0 || branch.feature >= features) {
        Refuse("a tree tests feature ", branch.feature, ", but x has ", features);
      }
      const double x = arrays.Get(0, row * features + branch.feature);
      const bool passes = Passes(branch.test, x, arrays.input<double>(2)[link]) ||
                          (branch.nan_passes != 0 && std::isnan(x));
      link = passes ? branch.if_true : branch.if_false;
    }
    if (~link >= leaves) Refuse("leaf ", ~link, " is not among the ", leaves);
    return ~link;
  }

  static bool Passes(int64_t test, double x, double split) {
    const bool results[] = {x <= split, x < split, split <= x, split < x, x == split, x != split};
    if (test < 0 || test >= std::ssize(results)) Refuse("there is no test number ", test);
    return results[test];
  }
};

// The operands of FindLeaves, the leaves' values [leaves, width], [an int64 target for each leaf]
// -> [rows, targets]: each row's leaves combined in the trees' order, from 0 or the infinity that
// always loses. With targets the width is 1, and else it is their number.
struct CombineLeaves {
  Combine combine;
  int64_t targets;

  const char* name() const { return "combine_leaves"; }
  Attrs Parameters() const {
    return {{"combine", static_cast<int>(combine)}, {"targets", targets}};
  }
  double Flops(TypeSpan inputs) const { return FindLeaves().Flops(inputs); }
  Types Infer(TypeSpan inputs) const { return {{inputs[4].dtype, {inputs[0].shape[0], targets}}}; }

  static double StartOf(Combine combine) {
    return combine == Combine::kAdd ? 0 : combine == Combine::kMinimum ? HUGE_VAL : -HUGE_VAL;
  }

  template <typename T>
  void Add(const Arrays& arrays, int64_t row, int64_t leaf) const {
    const int64_t width = arrays.input_types[4].shape[1];
    const T* const values = arrays.input<T>(4) + leaf * width;
    T* held = arrays.output<T>(0) + row * targets;
    if (arrays.input_types.size() > 5) held += Resolve(arrays.input<int64_t>(5)[leaf], targets);
    if (combine == Combine::kAdd) {
      for (int64_t i = 0; i < width; ++i) held[i] += values[i];
      return;
    }
    for (int64_t i = 0; i < width; ++i) {
      const bool wins = combine == Combine::kMinimum ? values[i] < held[i] : values[i] > held[i];
      if (wins || std::isnan(values[i])) held[i] = values[i];
    }
  }

  void Reference(const Arrays& arrays) const {
    const FindLeaves find = {arrays.input_types[4].shape[0]};
    VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) {
      std::fill_n(arrays.output<T>(0), arrays.output_types[0].size(), StartOf(combine));
      for (int64_t row = 0; row < arrays.input_types[0].shape[0]; ++row) {
        for (int64_t tree = 0; tree < arrays.input_types[3].size(); ++tree) {
          Add<T>(arrays, row, find.LeafOf(arrays, row, tree));
        }
      }
    });
  }
};

}  // namespace flatgrad::primitives
