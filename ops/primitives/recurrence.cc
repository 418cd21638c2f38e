#include "ops/primitives/recurrence.h"

#include <cmath>

namespace flatgrad::primitives {
namespace {

using Vector = std::vector<double>;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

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

  const Arrays& arrays;
  const RecurrenceShape& shape;
  const Ints& places;
  int64_t row;
};

double Dot(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// Moves h and c one step on, and returns what is saved.
Vector Step(const Row& row, const Vector& x, Vector& h, Vector& c) {
  using enum Recurrence::Operand;
  const auto [cell, steps, batch, hidden, reverse, features] = row.shape;
  const auto fed = [&](int64_t at) {
    return Dot(x, row.Read(kInputWeights, at, x.size())) + row.Read(kBias, at, 1)[0];
  };
  const auto recurrent = [&](int64_t at, const Vector& state) {
    return Dot(state, row.Read(kWeights, at, state.size()));
  };
  const Vector before = h;
  Vector saved(4 * hidden);
  for (int64_t at = 0; at < (GateCount(cell) - 1) * hidden; ++at) {
    saved[at] = Sigmoid(fed(at) + recurrent(at, before));
  }
  Vector reset(hidden);
  for (int64_t i = 0; i < hidden; ++i) reset[i] = saved[hidden + i] * before[i];
  for (int64_t i = 0; i < hidden; ++i) {
    const int64_t at = (GateCount(cell) - 1) * hidden + i;  // In the last gate.
    double sum = recurrent(at, cell == Cell::kGru ? reset : before);
    if (cell == Cell::kGru) saved[3 * hidden + i] = reset[i];
    if (cell == Cell::kGruResetAfter) {
      saved[3 * hidden + i] = sum + row.Read(kExtra, i, 1)[0];
      sum = saved[hidden + i] * saved[3 * hidden + i];
    }
    sum += fed(at);
    h[i] = saved[at] = cell != Cell::kRelu ? std::tanh(sum) : sum <= 0 ? 0 : sum;
    if (cell == Cell::kLstm) {
      c[i] = saved[2 * hidden + i] * c[i] + saved[i] * saved[at];
      h[i] = saved[hidden + i] * std::tanh(c[i]);
    } else if (cell >= Cell::kGru) {
      h[i] = (1 - saved[i]) * saved[at] + saved[i] * before[i];
    }
  }
  return saved;
}

// Moves dh and dc one step back, and gives the gradients of the input's and the recurrent product.
void StepBack(const Row& row, int64_t turn, Vector& dh, Vector& dc, Vector& d_fed,
              Vector& d_recurrent) {
  using enum RecurrenceBp::Operand;
  const auto [cell, steps, batch, hidden, reverse, features] = row.shape;
  const Vector saved = row.Read(kSaved, row.At(turn), 4 * hidden);
  const Vector h = row.Read(kStates, row.Before(turn), hidden);
  const Vector c = row.Read(kCells, row.Before(turn), hidden);
  const Vector after =
      row.Read(cell == Cell::kLstm ? kCells : kStates, row.Before(turn + 1), hidden);
  const auto through_sigmoid = [&](int64_t at, double d) {
    d_fed[at] = Chain(d, saved[at] * (1 - saved[at]));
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
      const double squashed = std::tanh(after[i]);
      const double g = saved[3 * hidden + i];
      const double d_cell = dc[i] + Chain(d, saved[hidden + i] * (1 - squashed * squashed));
      through_sigmoid(i, Chain(d_cell, g));
      through_sigmoid(hidden + i, Chain(d, squashed));
      through_sigmoid(2 * hidden + i, Chain(d_cell, c[i]));
      d_fed[3 * hidden + i] = Chain(d_cell, saved[i] * (1 - g * g));
      dc[i] = Chain(d_cell, saved[2 * hidden + i]);
    } else if (cell >= Cell::kGru) {
      const double n = saved[2 * hidden + i];
      through_sigmoid(i, Chain(d, h[i] - n));
      d_fed[2 * hidden + i] = Chain(d, (1 - saved[i]) * (1 - n * n));
      dh[i] = Chain(d, saved[i]);
    } else {
      d_fed[i] = Chain(d, cell == Cell::kTanh ? 1 - after[i] * after[i] : after[i] > 0 ? 1 : 0);
    }
  }
  for (int64_t i = 0; i < hidden && cell == Cell::kGru; ++i) {
    const double d_reset = through_weights(d_fed, 2, 3, i);
    through_sigmoid(hidden + i, Chain(d_reset, h[i]));
    dh[i] += Chain(d_reset, saved[hidden + i]);
  }
  d_recurrent = d_fed;
  for (int64_t i = 0; i < hidden && cell == Cell::kGruResetAfter; ++i) {
    through_sigmoid(hidden + i, Chain(d_fed[2 * hidden + i], saved[3 * hidden + i]));
    d_recurrent[hidden + i] = d_fed[hidden + i];
    d_recurrent[2 * hidden + i] = Chain(d_fed[2 * hidden + i], saved[hidden + i]);
  }
  for (int64_t i = 0; i < hidden; ++i) {
    dh[i] += through_weights(d_recurrent, 0, cell == Cell::kGru ? 2 : GateCount(cell), i);
  }
}

}  // namespace

Types Recurrence::Infer(TypeSpan inputs) const {
  const DType dtype = inputs[0].dtype;
  const TensorType states = {dtype, {shape.steps + 1, shape.batch, shape.hidden}};
  return {states,
          shape.cell == Cell::kLstm ? states : TensorType{dtype, {0}},
          {dtype, {shape.steps, shape.batch, SavedCount(shape.cell) * shape.hidden}}};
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
      row.Write(2, row.At(turn),
                row.IsActive(kActive, turn) ? Step(row, x, h, c) : Vector(4 * shape.hidden));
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
