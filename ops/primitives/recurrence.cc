#include "ops/primitives/recurrence.h"

#include <algorithm>
#include <cmath>

namespace flatgrad::primitives {
namespace {

using Vector = std::vector<double>;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Sloped {
  double value;
  double slope;
};

Sloped Clipped(double x, double low, double high) {
  return {std::clamp(x, low, high), x < low || x > high ? 0.0 : 1.0};
}

Sloped Activated(const Activation& activation, double x) {
  const auto [curve, alpha, beta] = activation;
  switch (curve) {
    case Curve::kSigmoid:
      return {Sigmoid(x), Sigmoid(x) * Sigmoid(-x)};
    case Curve::kTanh:
      return Activated({Curve::kScaledTanh, 1, 1}, x);
    case Curve::kRelu:
      return x > 0 ? Sloped{x, 1} : Sloped{std::isnan(x) ? x : 0, 0};
    case Curve::kAffine:
      return {alpha * x + beta, alpha};
    case Curve::kLeakyRelu:
      return x > 0 ? Sloped{x, 1} : Sloped{alpha * x, alpha};
    case Curve::kThresholdedRelu:
      return x > alpha ? Sloped{x, 1} : Sloped{0, 0};
    case Curve::kScaledTanh:
      return {alpha * std::tanh(beta * x), alpha * beta / std::pow(std::cosh(beta * x), 2)};
    case Curve::kHardSigmoid:
      return {Clipped(alpha * x + beta, 0, 1).value, alpha * Clipped(alpha * x + beta, 0, 1).slope};
    case Curve::kElu:
      return x > 0 ? Sloped{x, 1} : Sloped{alpha * std::expm1(x), alpha * std::exp(x)};
    case Curve::kSoftsign:
      return {x / (1 + std::abs(x)), 1 / std::pow(1 + std::abs(x), 2)};
    case Curve::kSoftplus:
      break;
  }
  return {std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))), Sigmoid(x)};
}

Variation VariationOf(const RecurrenceShape& shape) {
  const Curve first = shape.cell == Cell::kTanh   ? Curve::kTanh
                      : shape.cell == Cell::kRelu ? Curve::kRelu
                                                  : Curve::kSigmoid;
  return shape.variation.value_or(Variation{{{{first}, {Curve::kTanh}, {Curve::kTanh}}}});
}

// One row of the batch, as both passes see it.
struct Row {
  // `count` elements of an operand, which are the `index`th such run in it.
  Vector Read(int operand, int64_t index, int64_t count) const {
    Vector values(count);
    for (int64_t i = 0; i < count && places[operand] >= 0; ++i) {
      values[i] = arrays.Get(places[operand], index * count + i);
    }
    return values;
  }

  // Likewise, unless the output is empty.
  void Write(int output, int64_t index, const Vector& values) const {
    if (arrays.output_types[output].size() == 0) return;
    for (size_t i = 0; i < values.size(); ++i)
      arrays.Set(output, index * values.size() + i, values[i]);
  }

  // Where it lies in an array of steps, at its turn'th step; and in one of states, before that
  // step.
  int64_t At(int64_t turn) const {
    return (shape.reverse ? shape.steps - 1 - turn : turn) * shape.batch + row;
  }
  int64_t Before(int64_t turn) const { return At(turn) + (shape.reverse ? shape.batch : 0); }
  bool IsActive(int operand, int64_t turn) const {
    return places[operand] < 0 || arrays.input<bool>(places[operand])[At(turn)];
  }

  // Of the gate whose input is element `at` of what is saved.
  Sloped Gate(const Vector& saved, int64_t at) const {
    const int gates = GateCount(shape.cell);
    const Sloped input = Clipped(saved[at], -how.clip, how.clip);
    const Sloped gate = Activated(
        how.activations[gates > 1 && at / shape.hidden == gates - 1 ? 1 : 0], input.value);
    return {gate.value, Chain(input.slope, gate.slope)};
  }
  Sloped Forget(const Vector& saved, int64_t i) const {
    return how.input_forget ? Sloped{1 - Gate(saved, i).value, 0}
                            : Gate(saved, 2 * shape.hidden + i);
  }
  Sloped NextCell(const Vector& saved, int64_t i, double c) const {
    const double added = Gate(saved, i).value * Gate(saved, 3 * shape.hidden + i).value;
    return Clipped(Forget(saved, i).value * c + added, -how.cell_clip, how.cell_clip);
  }

  const Arrays& arrays;
  const RecurrenceShape& shape;
  const Ints& places;
  int64_t row;
  Variation how = VariationOf(shape);
};

double Dot(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// Moves h and c one step on, and returns what is saved, which for a gate is its input.
Vector Step(const Row& row, const Vector& x, Vector& h, Vector& c) {
  using enum Recurrence::Operand;
  const Cell cell = row.shape.cell;
  const int64_t hidden = row.shape.hidden;
  const auto fed = [&](int64_t at) {
    return Dot(x, row.Read(kInputWeights, at, x.size())) + row.Read(kBias, at, 1)[0];
  };
  const auto recurrent = [&](int64_t at, const Vector& state) {
    return Dot(state, row.Read(kWeights, at, state.size()));
  };
  const Vector before = h;
  Vector saved(4 * hidden);
  for (int64_t at = 0; at < GateCount(cell) * hidden; ++at)
    saved[at] = fed(at) + recurrent(at, before);
  if (cell < Cell::kGru) {
    for (int64_t i = 0; i < hidden; ++i) h[i] = row.Gate(saved, i).value;
    return {saved.begin(), saved.begin() + hidden};
  }
  if (cell == Cell::kLstm) {
    const Vector peepholes = row.Read(kExtra, 0, 3 * hidden);
    for (int64_t i = 0; i < hidden; ++i) {
      for (const int64_t at : {i, 2 * hidden + i}) saved[at] += Chain(peepholes[at], c[i]);
      c[i] = row.NextCell(saved, i, c[i]).value;
      saved[hidden + i] += Chain(peepholes[hidden + i], c[i]);
      h[i] = row.Gate(saved, hidden + i).value * Activated(row.how.activations[2], c[i]).value;
    }
    return saved;
  }
  Vector reset(hidden);
  for (int64_t i = 0; i < hidden; ++i) reset[i] = row.Gate(saved, hidden + i).value * before[i];
  for (int64_t i = 0; i < hidden; ++i) {
    const int64_t at = 2 * hidden + i;
    const double inner = saved[3 * hidden + i] =
        cell == Cell::kGru ? reset[i] : recurrent(at, before) + row.Read(kExtra, i, 1)[0];
    saved[at] = fed(at) + (cell == Cell::kGru ? recurrent(at, reset)
                                              : row.Gate(saved, hidden + i).value * inner);
    const double z = row.Gate(saved, i).value;
    h[i] = (1 - z) * row.Gate(saved, at).value + z * before[i];
  }
  return saved;
}

// Moves dh and dc one step back, and gives the gradients of the input's and the recurrent product.
void StepBack(const Row& row, int64_t turn, Vector& dh, Vector& dc, Vector& d_fed,
              Vector& d_recurrent) {
  using enum RecurrenceBp::Operand;
  const Cell cell = row.shape.cell;
  const int64_t hidden = row.shape.hidden;
  const Vector saved = row.Read(kSaved, row.At(turn), row.shape.saved() * hidden);
  const Vector peepholes = row.Read(kPeepholes, 0, 3 * hidden);
  const Vector h = row.Read(kStates, row.Before(turn), hidden);
  const Vector c = row.Read(kCells, row.Before(turn), hidden);
  const Vector after =
      row.Read(cell == Cell::kLstm ? kCells : kStates, row.Before(turn + 1), hidden);
  const auto gate = [&](int64_t at) { return row.Gate(saved, at).value; };
  const auto through_gate = [&](int64_t at, double d) {
    d_fed[at] = Chain(d, row.Gate(saved, at).slope);
  };
  // The gradient of unit i of what some gates' weights multiply.
  const auto through_weights = [&](const Vector& d, int first_gate, int end_gate, int64_t i) {
    double sum = 0;
    for (int64_t at = first_gate * row.shape.hidden; at < end_gate * row.shape.hidden; ++at) {
      sum += d[at] * row.Read(kWeights, at * row.shape.hidden + i, 1)[0];
    }
    return sum;
  };
  for (int64_t i = 0; i < hidden; ++i) {
    const double d = std::exchange(dh[i], 0);
    if (cell == Cell::kLstm) {
      const Sloped squashed = Activated(row.how.activations[2], after[i]);
      const auto peep = [&](int64_t at) { return Chain(d_fed[at], peepholes[at]); };
      through_gate(hidden + i, Chain(d, squashed.value));
      const double d_cell =
          Chain(row.NextCell(saved, i, c[i]).slope,
                dc[i] + Chain(d, gate(hidden + i) * squashed.slope) + peep(hidden + i));
      through_gate(i, Chain(d_cell, gate(3 * hidden + i) - (row.how.input_forget ? c[i] : 0)));
      d_fed[2 * hidden + i] = Chain(Chain(d_cell, row.Forget(saved, i).slope), c[i]);
      through_gate(3 * hidden + i, Chain(d_cell, gate(i)));
      dc[i] = Chain(d_cell, row.Forget(saved, i).value) + peep(i) + peep(2 * hidden + i);
    } else if (cell >= Cell::kGru) {
      through_gate(i, Chain(d, h[i] - gate(2 * hidden + i)));
      through_gate(2 * hidden + i, Chain(d, 1 - gate(i)));
      dh[i] = Chain(d, gate(i));
    } else if (!saved.empty()) {
      through_gate(i, d);
    } else {
      d_fed[i] = Chain(d, cell == Cell::kTanh ? 1 - after[i] * after[i] : after[i] > 0 ? 1 : 0);
    }
  }
  for (int64_t i = 0; i < hidden && cell == Cell::kGru; ++i) {
    const double d_reset = through_weights(d_fed, 2, 3, i);
    through_gate(hidden + i, Chain(d_reset, h[i]));
    dh[i] += Chain(d_reset, gate(hidden + i));
  }
  d_recurrent = d_fed;
  for (int64_t i = 0; i < hidden && cell == Cell::kGruResetAfter; ++i) {
    through_gate(hidden + i, Chain(d_fed[2 * hidden + i], saved[3 * hidden + i]));
    d_recurrent[hidden + i] = d_fed[hidden + i];
    d_recurrent[2 * hidden + i] = Chain(d_fed[2 * hidden + i], gate(hidden + i));
  }
  for (int64_t i = 0; i < hidden; ++i) {
    dh[i] += through_weights(d_recurrent, 0, cell == Cell::kGru ? 2 : GateCount(cell), i);
  }
}

}  // namespace

Attrs Recurrence::Parameters() const {
  Attrs attrs = {{"cell", static_cast<int>(shape.cell)},
                 {"sizes", Ints{shape.steps, shape.batch, shape.hidden, shape.features}},
                 {"reverse", shape.reverse},
                 {"places", places}};
  if (const std::optional<Variation>& how = shape.variation) {
    std::vector<double> numbers = {how->clip, how->cell_clip, how->input_forget ? 1.0 : 0.0};
    for (const auto& [curve, alpha, beta] : how->activations) {
      numbers.insert(numbers.end(), {static_cast<double>(curve), alpha, beta});
    }
    attrs.Set("variation", numbers);
  }
  return attrs;
}

Types Recurrence::Infer(TypeSpan inputs) const {
  const DType dtype = inputs[0].dtype;
  const TensorType states = {dtype, {shape.steps + 1, shape.batch, shape.hidden}};
  return {states,
          shape.cell == Cell::kLstm ? states : TensorType{dtype, {0}},
          {dtype, {shape.steps, shape.batch, shape.saved() * shape.hidden}}};
}

void Recurrence::Reference(const Arrays& arrays) const {
  for (Row row{arrays, shape, places, 0}; row.row < shape.batch; ++row.row) {
    Vector h = row.Read(kInitialH, row.row, shape.hidden);
    Vector c = row.Read(kInitialC, row.row, shape.hidden);
    for (int64_t turn = 0; turn <= shape.steps; ++turn) {
      row.Write(0, row.Before(turn), h);
      row.Write(1, row.Before(turn), c);
      if (turn == shape.steps) break;
      const Vector x = row.Read(kInput, row.At(turn), shape.features);
      row.Write(
          2, row.At(turn),
          row.IsActive(kActive, turn) ? Step(row, x, h, c) : Vector(shape.saved() * shape.hidden));
    }
  }
}

Types RecurrenceBp::Infer(TypeSpan inputs) const {
  const DType dtype = inputs[0].dtype;
  const TensorType fed = {dtype, {shape.steps, shape.batch, GateCount(shape.cell) * shape.hidden}};
  const TensorType state = {dtype, {shape.batch, shape.hidden}};
  return {fed, shape.cell == Cell::kGruResetAfter ? fed : TensorType{dtype, {0}}, state, state};
}

void RecurrenceBp::Reference(const Arrays& arrays) const {
  for (Row row{arrays, shape, places, 0}; row.row < shape.batch; ++row.row) {
    Vector dh = row.Read(kDLastH, row.row, shape.hidden);
    Vector dc = row.Read(kDLastC, row.row, shape.hidden);
    for (int64_t turn = shape.steps; turn-- > 0;) {
      const Vector d_state = row.Read(kDStates, row.At(turn), shape.hidden);
      for (int64_t i = 0; i < shape.hidden; ++i) dh[i] += d_state[i];
      Vector d_fed(GateCount(shape.cell) * shape.hidden);
      Vector d_recurrent = d_fed;
      if (row.IsActive(kActive, turn)) StepBack(row, turn, dh, dc, d_fed, d_recurrent);
      row.Write(0, row.At(turn), d_fed);
      row.Write(1, row.At(turn), d_recurrent);
    }
    row.Write(2, row.row, dh);
    row.Write(3, row.row, dc);
  }
}

}  // namespace flatgrad::primitives
