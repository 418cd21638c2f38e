// One direction of a float32 recurrent layer, forward and backward. The products for the gradients
// of the weights and the input have no order in time, and are left to the caller. So is the input's
// own product, if the caller likes.
//
// Nothing is allocated, and the bits do not depend on the number of workers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/recurrence.h"

namespace flatgrad::kernels {

using primitives::Cell;
// If its features are not 0, Forward multiplies the input by its weights, step by step.
using primitives::RecurrenceShape;

// Whether that saves much memory and costs no time, against one product for all steps.
bool FeedingStepByStepPays(const RecurrenceShape& shape, int64_t features);

// `states` and `cells` are [steps + 1, batch, hidden] in order of time, so the initial value comes
// first, or last in reverse. A row that is not active at a step keeps its state.
struct RecurrenceForward {
  // [steps, batch, gates * hidden]: the input's product, with the biases. For a shape with
  // features, the input itself.
  const float* fed;
  const float* weights;  // Each gate's R', from PackGates.
  // Each of the rest may be null.
  const float* bias;       // [hidden], for kGruResetAfter; or an LSTM's peepholes [3 * hidden].
  const float* initial_h;  // [batch, hidden]
  const float* initial_c;
  const bool* active;  // [steps, batch]
  float* states;       // Never null.
  float* cells;
  float* saved;  // [steps, batch, saved() * hidden]
  // For a shape with features: each gate's W' from PackGates, and [gates * hidden] or null.
  const float* input_weights;
  const float* input_bias;
};

struct RecurrenceBackward {
  const float* weights;  // Each gate's R, from PackGates.
  const float* states;
  const float* cells;
  const float* saved;
  // Each of the rest may be null.
  const bool* active;
  const float* d_states;  // [steps, batch, hidden]
  const float* d_last_h;  // [batch, hidden]
  const float* d_last_c;
  float* d_fed;  // Never null.
  // For kGruResetAfter, where the gradient of h R' is not d_fed. Never null then.
  float* d_recurrent;
  float* d_initial_h;
  float* d_initial_c;
  const float* peepholes;
};

struct CellLoops;

class Recurrence {
 public:
  explicit Recurrence(const RecurrenceShape& shape);

  Needs needs() const;
  void Forward(const RecurrenceForward& buffers, std::byte* scratch, const Workers& workers) const;
  void Backward(const RecurrenceBackward& buffers, std::byte* scratch,
                const Workers& workers) const;

 private:
  RecurrenceShape shape_;
  const GemmBlocks<float>* blocks_;
  const CellLoops* loops_;
};

// Packs `gates` matrices, `gate_step` apart, each into PackedElements(depth, hidden).
void PackGates(const Matrix<float>& first, int64_t gate_step, int64_t gates, int64_t depth,
               int64_t hidden, float* packed, const Workers& workers);

}  // namespace flatgrad::kernels
