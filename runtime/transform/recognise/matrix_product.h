// Reads a `matmul`, or an `einsum` that is one but for the order of its axes, as a piece of a
// pattern. Internal.
#pragma once

#include <string>

#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {

class MatrixProduct {
 public:
  // For a product whose result has the axes [heads..., rows, columns].
  bool TakeMaking(Match& match, ValueId value);
  // For one whose left operand has [heads..., rows, depth], and pleases `take_left`.
  bool TakeUsing(Match& match, ValueId value, absl::FunctionRef<bool(ValueId)> take_left);

  // An operand as MatMul takes it, or nothing if it has too few axes.
  ops::Expr Left(ops::Expr x) const { return left_axes_.Arrange(x); }
  ops::Expr Right(ops::Expr x) const { return right_axes_.Arrange(x); }
  // MatMul's result as the node gives it.
  ops::Expr Result(ops::Expr y) const { return result_axes_.Arrange(y); }

  ValueId left = kNoValue;
  ValueId right = kNoValue;
  ValueId result = kNoValue;

 private:
  // The last axes of an array, a letter for each.
  struct Reordering {
    std::string from;
    std::string to;

    bool IsValid() const;
    ops::Expr Arrange(ops::Expr x) const;
  };

  // Tries each reading of the node. `using_left` says whose axes give the order of the heads.
  bool Take(Match& match, ValueId value, bool using_left, absl::FunctionRef<bool()> accept);

  Reordering left_axes_;
  Reordering right_axes_;
  Reordering result_axes_;
};

}  // namespace flatgrad::runtime
