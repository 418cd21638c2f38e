// One direction of a recurrent layer, and its way back through time. The
// gradients of the weights and of the input have no order in time, so they are ordinary products.
#pragma once

#include <array>
#include <cmath>
#include <optional>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Gates are in ONNX's order: z r n for a GRU, and i o f g for an LSTM.
enum class Cell : uint8_t {
  kTanh,
  kRelu,
  kGru,            // n = tanh(fed + (r h) R')
  kGruResetAfter,  // n = tanh(fed + r (h R' + extra))
  kLstm,
};
constexpr int GateCount(Cell cell) { return cell == Cell::kLstm ? 4 : cell >= Cell::kGru ? 3 : 1; }

enum class Curve : uint8_t {
  kSigmoid,
  kTanh,
  kRelu,
  kAffine,
  kLeakyRelu,
  kThresholdedRelu,
  kScaledTanh,
  kHardSigmoid,
  kElu,
  kSoftsign,
  kSoftplus,
};

// As ONNX defines it.
struct Activation {
  Curve curve;
  double alpha = 0;
  double beta = 0;
};

// How a cell departs from the usual one. With this an LSTM may have peepholes, and Cell::kTanh
// stands for any cell of one gate.
struct Variation {
  // Of the gates but the last, of the last, and of an LSTM's cell. A lone gate has the first.
  std::array<Activation, 3> activations;
  double clip = HUGE_VAL;  // Bounds each gate's input.
  double cell_clip = HUGE_VAL;
  bool input_forget = false;  // An LSTM's f is 1 - i.
};

struct RecurrenceShape {
  Cell cell;
  int64_t steps;  // These three are positive.
  int64_t batch;
  int64_t hidden;
  bool reverse;
  int64_t features = 0;  // Of the input.
  std::optional<Variation> variation;

  // Values kept for each unit and step: one for each gate, and for a GRU then r h or h R' + extra.
  int saved() const { return cell >= Cell::kGru ? 4 : variation ? 1 : 0; }

  // The activations cost each gate about as much as 30 more steps of depth.
  double flops() const {
    return 2.0 * GateCount(cell) * static_cast<double>(steps * batch * hidden) *
           static_cast<double>(hidden + features + 30);
  }
};

// Some operands may be left out, so this gives each one's place among the inputs, or -1.
template <typename Operands>
Ints DropAbsent(Operands& operands, const auto& absent) {
  Ints places;
  int64_t count = 0;
  for (const auto& operand : operands) {
    places.push_back(absent(operand) ? -1 : count);
    if (!absent(operand)) operands[count++] = operand;
  }
  operands.resize(count);
  return places;
}

// The results are the states and an LSTM's cells, [steps + 1, batch, hidden] in order of time, so
// that the initial value comes first, or last in reverse; and `saved`, [steps, batch, saved() *
// hidden], which is 0 for a row that is not active.
struct Recurrence {
  static constexpr bool kFused = true;
  enum Operand : uint8_t {
    kInput,         // [steps, batch, features]
    kInputWeights,  // [gates * hidden, features]
    kWeights,       // [gates * hidden, hidden]. All the rest may be left out, for zeros.
    kBias,          // [gates * hidden], added to the input's product.
    kInitialH,      // [batch, hidden]
    kInitialC,
    kExtra,   // [hidden], the bias inside a GRU's reset; or an LSTM's peepholes [3 * hidden].
    kActive,  // bool [steps, batch, 1]. A row keeps its state at a step where it is false.
  };
  RecurrenceShape shape;
  Ints places;  // From DropAbsent.

  const char* name() const { return "recurrence"; }
  Attrs Parameters() const;
  double Flops(TypeSpan /*inputs*/) const { return shape.flops(); }
  Types Infer(TypeSpan inputs) const;
  void Reference(const Arrays& arrays) const;
};

// The results are the gradients of the input's product; of the recurrent one, for kGruResetAfter,
// where that differs; and of the initial state and cell.
struct RecurrenceBp {
  static constexpr bool kFused = true;
  // The weights, what Recurrence gave, the upstreams of all states and of the last ones, and
  // the peepholes.
  enum Operand : uint8_t {
    kWeights,
    kStates,
    kCells,
    kSaved,
    kActive,
    kDStates,
    kDLastH,
    kDLastC,
    kPeepholes
  };
  RecurrenceShape shape;
  Ints places;

  const char* name() const { return "recurrence_bp"; }
  Attrs Parameters() const { return Recurrence{shape, places}.Parameters(); }
  double Flops(TypeSpan /*inputs*/) const { return shape.flops(); }
  Types Infer(TypeSpan inputs) const;
  void Reference(const Arrays& arrays) const;
};

}  // namespace flatgrad::primitives
