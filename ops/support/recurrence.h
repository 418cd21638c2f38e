// The internal op `recurrence`: the part of a recurrent layer that must run step by step, in one
// direction. rnn, gru and lstm expand into a product with the input and then this.
//
// Its operands are
//   fed        [steps, batch, gates * hidden], the input's product with the biases added
//   r          [gates * hidden, hidden]
//   initial_h, initial_c   [batch, hidden]; zeros if left out
//   extra      an LSTM's peepholes [3 * hidden], or the bias inside a GRU's reset [hidden]
//   active     bool [steps, batch, 1]; a row keeps its state at a step where it is false
// and its results are every state [steps, batch, hidden], the last one, and an LSTM's last cell.
#pragma once

#include "flatgrad/ops/op.h"

namespace flatgrad::ops::recurrence {

enum Operand : uint8_t { kFed, kWeights, kInitialH, kInitialC, kExtra, kActive };

Exprs Unrolled(const Call& call);
// For float32 with the usual activations, and no clip, coupling or peepholes.
Exprs Fused(const Call& call);
Exprs FusedBp(const Backward& call);

// An activation by its lowercase ONNX name, with the parameters that it takes by default.
struct Activation {
  const char* name;
  int parameter_count;  // alpha, then beta.
  double alpha;
  double beta;
  Expr (*apply)(Expr x, double alpha, double beta);
};

// Ignores case, and refuses an unknown name.
const Activation& FindActivation(absl::string_view name);

}  // namespace flatgrad::ops::recurrence
