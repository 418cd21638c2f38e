#include "backends/cpu/kernels/recurrence_cells.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/recurrence_cells.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = kLanesOf<float>;

// One vector of units, or what is left of them.
struct Units {
  int64_t first;
  int64_t count;

  HWY_INLINE V Load(const float* row) const { return LoadUpTo(D(), row + first, count); }
  HWY_INLINE void Store(V value, float* row) const { StoreUpTo(value, D(), row + first, count); }
};

// Several short loops overlap their iterations better than one long chain of divisions does.
template <typename Row, void (*... kPasses)(const Row&, Units)>
void ForEachVector(const Row& shared_row) {
  if constexpr (sizeof...(kPasses) > 1) {
    (ForEachVector<Row, kPasses>(shared_row), ...);
  } else {
    const Row row = shared_row;  // A copy, which no store can alias.
    int64_t first = 0;
    for (; first + kLanes <= row.units; first += kLanes) (kPasses(row, {first, kLanes}), ...);
    if (first < row.units) (kPasses(row, {first, row.units - first}), ...);
  }
}

struct Sloped {
  V value;
  V slope;
};

HWY_INLINE V One() { return hn::Set(D(), 1.0F); }
HWY_INLINE V TanhSlope(V y) { return hn::NegMulAdd(y, y, One()); }
HWY_INLINE V SigmoidSlope(V y) { return hn::NegMulAdd(y, y, y); }

HWY_INLINE V GateInput(const ForwardRow& row, Units at, int gate) {
  return hn::Add(at.Load(row.fed + gate * row.hidden), at.Load(row.sums + gate * row.units));
}

template <typename Row>
HWY_INLINE V Saved(const Row& row, Units at, int index) {
  return at.Load(row.saved + index * row.hidden);
}

HWY_INLINE V StateGradient(const BackwardRow& row, Units at) {
  return row.d_state == nullptr ? at.Load(row.dh) : hn::Add(at.Load(row.dh), at.Load(row.d_state));
}

HWY_INLINE void TanhCell(const ForwardRow& row, Units at) {
  at.Store(Tanh(D(), GateInput(row, at, 0)), row.h_after);
}

HWY_INLINE void TanhCellBp(const BackwardRow& row, Units at) {
  at.Store(Chain(StateGradient(row, at), TanhSlope(at.Load(row.h_after))), row.d_fed);
  at.Store(hn::Zero(D()), row.dh);
}

HWY_INLINE void ReluCell(const ForwardRow& row, Units at) {
  at.Store(AtLeast(GateInput(row, at, 0), hn::Zero(D())), row.h_after);
}

HWY_INLINE void ReluCellBp(const BackwardRow& row, Units at) {
  const auto passes = hn::Gt(at.Load(row.h_after), hn::Zero(D()));
  at.Store(hn::IfThenElseZero(passes, StateGradient(row, at)), row.d_fed);
  at.Store(hn::Zero(D()), row.dh);
}

template <int kGate>
HWY_INLINE void SigmoidGate(const ForwardRow& row, Units at) {
  at.Store(Sigmoid(D(), GateInput(row, at, kGate)), row.saved + kGate * row.hidden);
}

// c = f c + i g
HWY_INLINE void LstmCell(const ForwardRow& row, Units at) {
  const V g = Tanh(D(), GateInput(row, at, 3));
  at.Store(g, row.saved + 3 * row.hidden);
  at.Store(hn::MulAdd(Saved(row, at, 0), g, hn::Mul(Saved(row, at, 2), at.Load(row.c_before))),
           row.c_after);
}

// h = o tanh c
HWY_INLINE void LstmState(const ForwardRow& row, Units at) {
  at.Store(hn::Mul(Saved(row, at, 1), Tanh(D(), at.Load(row.c_after))), row.h_after);
}

HWY_INLINE void LstmCellBp(const BackwardRow& row, Units at) {
  const V i = Saved(row, at, 0);
  const V o = Saved(row, at, 1);
  const V f = Saved(row, at, 2);
  const V g = Saved(row, at, 3);
  const V squashed = Tanh(D(), at.Load(row.c_after));
  const V dh = StateGradient(row, at);
  const V dc = hn::Add(at.Load(row.dc), Chain(dh, hn::Mul(o, TanhSlope(squashed))));
  at.Store(Chain(dc, hn::Mul(g, SigmoidSlope(i))), row.d_fed);
  at.Store(Chain(dh, hn::Mul(squashed, SigmoidSlope(o))), row.d_fed + row.hidden);
  at.Store(Chain(dc, hn::Mul(at.Load(row.c_before), SigmoidSlope(f))), row.d_fed + 2 * row.hidden);
  at.Store(Chain(dc, hn::Mul(i, TanhSlope(g))), row.d_fed + 3 * row.hidden);
  at.Store(Chain(dc, f), row.dc);
  at.Store(hn::Zero(D()), row.dh);
}

// h = (1 - z) n + z h, for n = tanh(n_input).
HWY_INLINE void GruState(const ForwardRow& row, Units at, V n_input) {
  const V n = Tanh(D(), n_input);
  const V z = Saved(row, at, 0);
  at.Store(n, row.saved + 2 * row.hidden);
  at.Store(hn::MulAdd(z, at.Load(row.h_before), hn::Mul(hn::Sub(One(), z), n)), row.h_after);
}

HWY_INLINE void GruReset(const ForwardRow& row, Units at) {
  at.Store(hn::Mul(Saved(row, at, 1), at.Load(row.h_before)), row.saved + 3 * row.hidden);
}

HWY_INLINE void GruCandidate(const ForwardRow& row, Units at) {
  GruState(row, at, GateInput(row, at, 2));
}

// n's input, whose recurrent part it saves.
HWY_INLINE V InputResetAfter(const ForwardRow& row, Units at, V r) {
  V recurrent = at.Load(row.sums + 2 * row.units);
  if (row.bias != nullptr) recurrent = hn::Add(recurrent, at.Load(row.bias));
  at.Store(recurrent, row.saved + 3 * row.hidden);
  return hn::MulAdd(r, recurrent, at.Load(row.fed + 2 * row.hidden));
}

HWY_INLINE void GruCandidateResetAfter(const ForwardRow& row, Units at) {
  GruState(row, at, InputResetAfter(row, at, Saved(row, at, 1)));
}

// The gradients of z's and n's inputs.
HWY_INLINE void GruStateBpOf(const BackwardRow& row, Units at, Sloped z, Sloped n) {
  const V dh = StateGradient(row, at);
  at.Store(Chain(dh, hn::Mul(hn::Sub(at.Load(row.h_before), n.value), z.slope)), row.d_fed);
  at.Store(Chain(dh, hn::Mul(hn::Sub(One(), z.value), n.slope)), row.d_fed + 2 * row.hidden);
  at.Store(Chain(dh, z.value), row.dh);
}

// `sums` is the gradient of r h.
HWY_INLINE void GruResetBpOf(const BackwardRow& row, Units at, Sloped r) {
  const V upstream = at.Load(row.sums);
  at.Store(Chain(upstream, hn::Mul(at.Load(row.h_before), r.slope)), row.d_fed + row.hidden);
  at.Store(hn::Add(at.Load(row.dh), Chain(upstream, r.value)), row.dh);
}

HWY_INLINE void GruResetAfterBpOf(const BackwardRow& row, Units at, Sloped r) {
  const V dn = at.Load(row.d_fed + 2 * row.hidden);
  const V dr = Chain(dn, hn::Mul(Saved(row, at, 3), r.slope));
  at.Store(dr, row.d_fed + row.hidden);
  at.Store(at.Load(row.d_fed), row.d_recurrent);
  at.Store(dr, row.d_recurrent + row.hidden);
  at.Store(Chain(dn, r.value), row.d_recurrent + 2 * row.hidden);
}

HWY_INLINE Sloped SavedSigmoid(const BackwardRow& row, Units at, int gate) {
  return {Saved(row, at, gate), SigmoidSlope(Saved(row, at, gate))};
}

HWY_INLINE void GruStateBp(const BackwardRow& row, Units at) {
  const V n = Saved(row, at, 2);
  GruStateBpOf(row, at, SavedSigmoid(row, at, 0), {n, TanhSlope(n)});
}

HWY_INLINE void GruResetBp(const BackwardRow& row, Units at) {
  GruResetBpOf(row, at, SavedSigmoid(row, at, 1));
}

HWY_INLINE void GruResetAfterBp(const BackwardRow& row, Units at) {
  GruStateBp(row, at);
  GruResetAfterBpOf(row, at, SavedSigmoid(row, at, 1));
}

// Cells that vary.

HWY_INLINE V Set(double number) { return hn::Set(D(), static_cast<float>(number)); }

HWY_INLINE Sloped Clipped(V x, double low, double high) {
  return {AtMost(AtLeast(x, Set(low)), Set(high)),
          hn::IfThenZeroElse(hn::Or(hn::Lt(x, Set(low)), hn::Gt(x, Set(high))), One())};
}

HWY_NOINLINE Sloped Activated(const primitives::Activation& activation, V x) {
  using enum primitives::Curve;
  const V alpha = Set(activation.alpha);
  const V beta = Set(activation.beta);
  const V zero = hn::Zero(D());
  const auto x_if_over = [&](V threshold, V value, V slope) {
    const auto over = hn::Gt(x, threshold);
    return Sloped{hn::IfThenElse(over, x, value), hn::IfThenElse(over, One(), slope)};
  };
  switch (activation.curve) {
    case kSigmoid: {
      const V y = Sigmoid(D(), x);
      return {y, SigmoidSlope(y)};
    }
    case kTanh: {
      const V y = Tanh(D(), x);
      return {y, TanhSlope(y)};
    }
    case kRelu:
      return x_if_over(zero, AtLeast(x, zero), zero);
    case kAffine:
      return {hn::MulAdd(alpha, x, beta), alpha};
    case kLeakyRelu:
      return x_if_over(zero, hn::Mul(alpha, x), alpha);
    case kThresholdedRelu:
      return x_if_over(alpha, zero, zero);
    case kScaledTanh: {
      const Sloped y = Activated({kTanh}, hn::Mul(beta, x));
      return {hn::Mul(alpha, y.value), hn::Mul(hn::Mul(alpha, beta), y.slope)};
    }
    case kHardSigmoid: {
      const Sloped y = Clipped(hn::Add(hn::Mul(alpha, x), beta), 0, 1);
      return {y.value, hn::Mul(alpha, y.slope)};
    }
    case kElu: {
      const V y = hn::Mul(alpha, Expm1(D(), AtMost(x, zero)));
      return x_if_over(zero, y, hn::Add(y, alpha));
    }
    case kSoftsign: {
      const V share = hn::Div(One(), hn::Add(One(), hn::Abs(x)));
      return {hn::Mul(x, share), hn::Mul(share, share)};
    }
    case kSoftplus:
      break;
  }
  return {hn::Add(AtLeast(x, zero), Log1p(D(), Exp(D(), hn::Neg(hn::Abs(x))))),
          Activated({kSigmoid}, x).value};
}

// By which of the activations.
HWY_INLINE Sloped Gate(const Variation& how, int activation, V input) {
  const Sloped clipped = Clipped(input, -how.clip, how.clip);
  const Sloped gate = Activated(how.activations[activation], clipped.value);
  return {gate.value, Chain(clipped.slope, gate.slope)};
}

// Saves its input.
HWY_INLINE V OpenGate(const ForwardRow& row, Units at, int gate, int activation, V input) {
  at.Store(input, row.saved + gate * row.hidden);
  return Gate(*row.variation, activation, input).value;
}

template <typename Row>
HWY_INLINE Sloped SavedGate(const Row& row, Units at, int gate, int activation) {
  return Gate(*row.variation, activation, Saved(row, at, gate));
}

HWY_INLINE void VariedCell(const ForwardRow& row, Units at) {
  at.Store(OpenGate(row, at, 0, 0, GateInput(row, at, 0)), row.h_after);
}

HWY_INLINE void VariedCellBp(const BackwardRow& row, Units at) {
  at.Store(Chain(StateGradient(row, at), SavedGate(row, at, 0, 0).slope), row.d_fed);
  at.Store(hn::Zero(D()), row.dh);
}

HWY_INLINE void VariedGruState(const ForwardRow& row, Units at, V n_input) {
  const V z = SavedGate(row, at, 0, 0).value;
  const V n = OpenGate(row, at, 2, 1, n_input);
  at.Store(hn::MulAdd(z, at.Load(row.h_before), hn::Mul(hn::Sub(One(), z), n)), row.h_after);
}

HWY_INLINE V VariedResetGate(const ForwardRow& row, Units at) {
  at.Store(GateInput(row, at, 0), row.saved);
  return OpenGate(row, at, 1, 0, GateInput(row, at, 1));
}

HWY_INLINE void VariedGruReset(const ForwardRow& row, Units at) {
  at.Store(hn::Mul(VariedResetGate(row, at), at.Load(row.h_before)), row.saved + 3 * row.hidden);
}

HWY_INLINE void VariedGruCandidate(const ForwardRow& row, Units at) {
  VariedGruState(row, at, GateInput(row, at, 2));
}

HWY_INLINE void VariedGruResetAfter(const ForwardRow& row, Units at) {
  const V r = VariedResetGate(row, at);
  VariedGruState(row, at, InputResetAfter(row, at, r));
}

HWY_INLINE void VariedGruStateBp(const BackwardRow& row, Units at) {
  GruStateBpOf(row, at, SavedGate(row, at, 0, 0), SavedGate(row, at, 2, 1));
}

HWY_INLINE void VariedGruResetBp(const BackwardRow& row, Units at) {
  GruResetBpOf(row, at, SavedGate(row, at, 1, 0));
}

HWY_INLINE void VariedGruResetAfterBp(const BackwardRow& row, Units at) {
  VariedGruStateBp(row, at);
  GruResetAfterBpOf(row, at, SavedGate(row, at, 1, 0));
}

// sum + value * the gate's peephole, if it has one.
HWY_INLINE V Peeped(V sum, V value, const float* peepholes, int64_t offset, Units at) {
  return peepholes == nullptr ? sum : hn::MulAdd(value, at.Load(peepholes + offset), sum);
}

HWY_INLINE Sloped NextCell(const Variation& how, V i, V f, V g, V c) {
  return Clipped(hn::MulAdd(i, g, hn::Mul(f, c)), -how.cell_clip, how.cell_clip);
}

HWY_INLINE void VariedLstm(const ForwardRow& row, Units at) {
  const Variation& how = *row.variation;
  const auto open = [&](int gate, V c) {
    return OpenGate(row, at, gate, 0,
                    Peeped(GateInput(row, at, gate), c, row.bias, gate * row.hidden, at));
  };
  const V before = at.Load(row.c_before);
  const V i = open(0, before);
  const V own_f = open(2, before);
  const V g = OpenGate(row, at, 3, 1, GateInput(row, at, 3));
  const V c = NextCell(how, i, how.input_forget ? hn::Sub(One(), i) : own_f, g, before).value;
  at.Store(c, row.c_after);
  at.Store(hn::Mul(open(1, c), Activated(how.activations[2], c).value), row.h_after);
}

HWY_INLINE void VariedLstmBp(const BackwardRow& row, Units at) {
  const Variation& how = *row.variation;
  const V zero = hn::Zero(D());
  const V before = at.Load(row.c_before);
  const Sloped i = SavedGate(row, at, 0, 0);
  const Sloped o = SavedGate(row, at, 1, 0);
  const Sloped f =
      how.input_forget ? Sloped{hn::Sub(One(), i.value), zero} : SavedGate(row, at, 2, 0);
  const Sloped g = SavedGate(row, at, 3, 1);
  const Sloped squashed = Activated(how.activations[2], at.Load(row.c_after));
  // Stores a gate's gradient, and adds its share through the peephole to `sum`.
  const auto through = [&](int gate, V gradient, V sum) {
    at.Store(gradient, row.d_fed + gate * row.hidden);
    return Peeped(sum, gradient, row.peepholes, gate * row.hidden, at);
  };
  const V dh = StateGradient(row, at);
  const V unclipped =
      through(1, Chain(dh, hn::Mul(squashed.value, o.slope)),
              hn::Add(at.Load(row.dc), Chain(dh, hn::Mul(o.value, squashed.slope))));
  const V dc = Chain(NextCell(how, i.value, f.value, g.value, before).slope, unclipped);
  const V gain = hn::Sub(g.value, how.input_forget ? before : zero);
  const V d_before = through(0, Chain(dc, hn::Mul(gain, i.slope)), Chain(dc, f.value));
  at.Store(through(2, Chain(Chain(dc, f.slope), before), d_before), row.dc);
  at.Store(Chain(dc, hn::Mul(i.value, g.slope)), row.d_fed + 3 * row.hidden);
  at.Store(zero, row.dh);
}

template <void (*... kPasses)(const ForwardRow&, Units)>
constexpr auto kForward = ForEachVector<ForwardRow, kPasses...>;
template <void (*kPass)(const BackwardRow&, Units)>
constexpr auto kBackward = ForEachVector<BackwardRow, kPass>;

const CellLoops* CellLoopsOf(Cell cell, bool varies) {
  static constexpr CellLoops kLoops[] = {
      {{kForward<TanhCell>}, {kBackward<TanhCellBp>}},
      {{kForward<ReluCell>}, {kBackward<ReluCellBp>}},
      {{kForward<SigmoidGate<0>, SigmoidGate<1>, GruReset>, kForward<GruCandidate>},
       {kBackward<GruStateBp>, kBackward<GruResetBp>}},
      {{kForward<SigmoidGate<0>, SigmoidGate<1>, GruCandidateResetAfter>},
       {kBackward<GruResetAfterBp>}},
      {{kForward<SigmoidGate<0>, SigmoidGate<1>, SigmoidGate<2>, LstmCell, LstmState>},
       {kBackward<LstmCellBp>}},
  };
  static constexpr CellLoops kVaried[] = {
      {{kForward<VariedCell>}, {kBackward<VariedCellBp>}},
      {},
      {{kForward<VariedGruReset>, kForward<VariedGruCandidate>},
       {kBackward<VariedGruStateBp>, kBackward<VariedGruResetBp>}},
      {{kForward<VariedGruResetAfter>}, {kBackward<VariedGruResetAfterBp>}},
      {{kForward<VariedLstm>}, {kBackward<VariedLstmBp>}},
  };
  return &(varies ? kVaried : kLoops)[static_cast<int>(cell)];
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(CellLoopsOf);

const CellLoops& FindCellLoops(Cell cell, bool varies) {
  return *HWY_DYNAMIC_DISPATCH(CellLoopsOf)(cell, varies);
}

}  // namespace flatgrad::kernels
#endif
