// The internal op `recurrence`: one direction of a recurrent layer, into which rnn, gru and lstm
// expand.
//
// Its operands are
//   x          [steps, batch, features]
//   w          [gates * hidden, features]
//   r          [gates * hidden, hidden]
//   bias       [gates * hidden], added to x w'; zeros if left out
//   initial_h, initial_c   [batch, hidden]; zeros if left out
//   extra      an LSTM's peepholes [3 * hidden], or the bias inside a GRU's reset [hidden]
//   active     bool [steps, batch, 1]; a row keeps its state at a step where it is false
// and its results are every state [steps, batch, hidden], the last one, and an LSTM's last cell.
#pragma once

#include "ops/language/op.h"
#include "ops/primitives/recurrence.h"

namespace flatgrad::ops::recurrence {

using enum primitives::Recurrence::Operand;

Exprs Unrolled(const Call& call);
Exprs Fused(const Call& call);
Exprs FusedBp(const Backward& call);

// An activation by its lowercase ONNX name, with the parameters that it takes by default.
struct Activation {
  const char* name;
  primitives::Curve curve;
  int parameter_count;  // alpha, then beta.
  double alpha;
  double beta;
  Expr (*apply)(Expr x, double alpha, double beta);
};

// Ignores case, and refuses an unknown name.
const Activation& FindActivation(absl::string_view name);

}  // namespace flatgrad::ops::recurrence
