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

  HWY_INLINE V Load(const float* row) const {
    return count == kLanes ? hn::LoadU(D(), row + first) : LoadPartial(D(), row + first, count);
  }
  HWY_INLINE void Store(V value, float* row) const {
    if (count == kLanes) return hn::StoreU(value, D(), row + first);
    StorePartial(value, D(), row + first, count);
  }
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

HWY_INLINE void GruCandidateResetAfter(const ForwardRow& row, Units at) {
  V recurrent = at.Load(row.sums + 2 * row.units);
  if (row.bias != nullptr) recurrent = hn::Add(recurrent, at.Load(row.bias));
  at.Store(recurrent, row.saved + 3 * row.hidden);
  GruState(row, at, hn::MulAdd(Saved(row, at, 1), recurrent, at.Load(row.fed + 2 * row.hidden)));
}

// The gradients of z's and n's inputs.
HWY_INLINE void GruStateBp(const BackwardRow& row, Units at) {
  const V z = Saved(row, at, 0);
  const V n = Saved(row, at, 2);
  const V dh = StateGradient(row, at);
  at.Store(Chain(dh, hn::Mul(hn::Sub(at.Load(row.h_before), n), SigmoidSlope(z))), row.d_fed);
  at.Store(Chain(dh, hn::Mul(hn::Sub(One(), z), TanhSlope(n))), row.d_fed + 2 * row.hidden);
  at.Store(Chain(dh, z), row.dh);
}

// `sums` is the gradient of r h.
HWY_INLINE void GruResetBp(const BackwardRow& row, Units at) {
  const V r = Saved(row, at, 1);
  const V upstream = at.Load(row.sums);
  at.Store(Chain(upstream, hn::Mul(at.Load(row.h_before), SigmoidSlope(r))),
           row.d_fed + row.hidden);
  at.Store(hn::Add(at.Load(row.dh), Chain(upstream, r)), row.dh);
}

HWY_INLINE void GruResetAfterBp(const BackwardRow& row, Units at) {
  GruStateBp(row, at);
  const V r = Saved(row, at, 1);
  const V dn = at.Load(row.d_fed + 2 * row.hidden);
  const V dr = Chain(dn, hn::Mul(Saved(row, at, 3), SigmoidSlope(r)));
  at.Store(dr, row.d_fed + row.hidden);
  at.Store(at.Load(row.d_fed), row.d_recurrent);
  at.Store(dr, row.d_recurrent + row.hidden);
  at.Store(Chain(dn, r), row.d_recurrent + 2 * row.hidden);
}

template <void (*... kPasses)(const ForwardRow&, Units)>
constexpr auto kForward = ForEachVector<ForwardRow, kPasses...>;
template <void (*kPass)(const BackwardRow&, Units)>
constexpr auto kBackward = ForEachVector<BackwardRow, kPass>;

const CellLoops* CellLoopsOf(Cell cell) {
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
  return &kLoops[static_cast<int>(cell)];
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(CellLoopsOf);

const CellLoops& FindCellLoops(Cell cell) { return *HWY_DYNAMIC_DISPATCH(CellLoopsOf)(cell); }

}  // namespace flatgrad::kernels
#endif
