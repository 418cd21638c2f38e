// The cells of ops/primitives/recurrence.h, for one unit of one row at one step. Each ends the tile
// that has multiplied the state by the weights, so a step is one kernel. What is saved of a gate is
// its input.

// The weights' rows, in the order that gives a thread all kGates gates of a unit. Each unit has
// kPitch columns, of which those past its gates are 0.
template <int kGates, int kPitch, int kWidth, typename T>
DEVICE auto GatesOfUnits(const T* weights, Index hidden) {
  return OperandOf<true, kWidth>([=](Index column, Index step) {
    const unsigned gate = unsigned(column) % kPitch, unit = unsigned(column) / kPitch;
    if (gate >= kGates) return Pack<T, kWidth>{};
    return Load<kWidth>(weights + (Index(gate * hidden + unit) * hidden + step));
  });
}

// Each pointer is to the rows of this step, and one that a cell lacks is null.
template <typename T>
struct StepForward {
  Index hidden;
  const T *fed, *extra;
  const bool* active;
  const T *h, *c;
  T *next_h, *next_c, *saved;

  DEVICE bool Rests(Index row) const { return active != nullptr && !active[row]; }

  template <bool kRelu>
  DEVICE void Plain(Index row, Index unit, const Pack<T, 1>& sums) const {
    const Index at = row * hidden + unit;
    const T x = fed[at] + sums.at[0];
    next_h[at] = Rests(row) ? h[at] : kRelu ? Floats::kMaximum(x, T(0)) : tanh(x);
  }

  DEVICE void Lstm(Index row, Index column, Pack<T, 4> x) const {
    const Index unit = column / 4, at = row * hidden + unit, gates = 4 * row * hidden + unit;
    UNROLL for (int j = 0; j < 4; ++j) x.at[j] += fed[gates + j * hidden];
    const T cell = Floats::kSigmoid(x.at[2]) * c[at] + Floats::kSigmoid(x.at[0]) * tanh(x.at[3]);
    const bool rests = Rests(row);
    next_h[at] = rests ? h[at] : Floats::kSigmoid(x.at[1]) * tanh(cell);
    next_c[at] = rests ? c[at] : cell;
    Scatter(saved + gates, hidden, rests ? Pack<T, 4>{} : x);
  }

  DEVICE T Blend(Index row, Index at, T z, T n) const {
    const T kept = Floats::kSigmoid(z);
    return Rests(row) ? h[at] : (1 - kept) * tanh(n) + kept * h[at];
  }

  DEVICE void GruResetAfter(Index row, Index column, Pack<T, 4> x) const {
    const Index unit = column / 4, at = row * hidden + unit;
    const T* const given = fed + (3 * row * hidden + unit);
    x.at[0] += given[0];
    x.at[1] += given[hidden];
    x.at[3] = x.at[2] + (extra != nullptr ? extra[unit] : 0);
    x.at[2] = given[2 * hidden] + Floats::kSigmoid(x.at[1]) * x.at[3];
    next_h[at] = Blend(row, at, x.at[0], x.at[2]);
    Scatter(saved + (4 * row * hidden + unit), hidden, Rests(row) ? Pack<T, 4>{} : x);
  }

  // A GRU that resets before its last product takes two kernels.
  DEVICE void GruGates(Index row, Index column, Pack<T, 2> x) const {
    const Index unit = column / 2;
    UNROLL for (int j = 0; j < 2; ++j) x.at[j] += fed[(3 * row + j) * hidden + unit];
    const Pack<T, 4> all = {x.at[0], x.at[1], 0,
                            Floats::kSigmoid(x.at[1]) * h[row * hidden + unit]};
    Scatter(saved + (4 * row * hidden + unit), hidden, Rests(row) ? Pack<T, 4>{} : all);
  }
  DEVICE void GruState(Index row, Index unit, const Pack<T, 1>& sums) const {
    T* const gates = saved + (4 * row * hidden + unit);
    const T n = fed[(3 * row + 2) * hidden + unit] + sums.at[0];
    next_h[row * hidden + unit] = Blend(row, row * hidden + unit, gates[0], n);
    gates[2 * hidden] = Rests(row) ? 0 : n;
  }
};

// `sums` is the state's gradient through the next step's product, and `dh` that by any other way.
template <typename T>
struct StepBack {
  Index hidden;
  const bool* active;
  const T *h, *c, *after;  // `after` is an LSTM's next cell, or else the next state.
  const T *saved, *d_states;
  T *d_fed, *d_recurrent, *dh, *dc;

  // The state's whole gradient. A row that rests passes it on, and its gates get none.
  DEVICE T Upstream(Index row, Index at, const Pack<T, 1>& sums, bool& rests) const {
    const T d = sums.at[0] + dh[at] + (d_states != nullptr ? d_states[at] : 0);
    rests = active != nullptr && !active[row];
    dh[at] = rests ? d : 0;
    return rests ? 0 : d;
  }

  template <bool kRelu>
  DEVICE void Plain(Index row, Index unit, const Pack<T, 1>& sums) const {
    const Index at = row * hidden + unit;
    bool rests;
    const T y = after[at], d = Upstream(row, at, sums, rests);
    d_fed[at] = ChainOf<T>(d, kRelu ? y > 0 : 1 - y * y);
  }

  DEVICE void Lstm(Index row, Index unit, const Pack<T, 1>& sums) const {
    using namespace Floats;
    const Index at = row * hidden + unit, gates = 4 * row * hidden + unit;
    const auto [i, o, f, g] = Gather<4>(saved + gates, hidden).at;
    const T before = c[at], cell = after[at], carried = dc[at];
    bool rests;
    const T d = Upstream(row, at, sums, rests);
    const T d_cell = rests ? 0 : carried + kChainTanh(ChainOf(d, kSigmoid(o)), cell);
    Scatter(d_fed + gates, hidden,
            Pack<T, 4>{kChainSigmoid(ChainOf(d_cell, tanh(g)), i),
                       kChainSigmoid(ChainOf(d, tanh(cell)), o),
                       kChainSigmoid(ChainOf(d_cell, before), f),
                       kChainTanh(ChainOf(d_cell, kSigmoid(i)), g)});
    if (!rests) dc[at] = ChainOf(d_cell, kSigmoid(f));
  }

  template <bool kResetAfter>
  DEVICE void Gru(Index row, Index unit, const Pack<T, 1>& sums) const {
    using namespace Floats;
    const Index at = row * hidden + unit, gates = 3 * row * hidden + unit;
    const auto [z, r, n, inner] = Gather<4>(saved + (4 * row * hidden + unit), hidden).at;
    bool rests;
    const T d = Upstream(row, at, sums, rests);
    const T dz = d_fed[gates] = kChainSigmoid(ChainOf(d, h[at] - tanh(n)), z);
    const T dn = d_fed[gates + 2 * hidden] = kChainTanh(ChainOf(d, 1 - kSigmoid(z)), n);
    dh[at] += ChainOf(d, kSigmoid(z));
    if constexpr (kResetAfter) {
      d_recurrent[gates] = dz;
      d_recurrent[gates + hidden] = d_fed[gates + hidden] = kChainSigmoid(ChainOf(dn, inner), r);
      d_recurrent[gates + 2 * hidden] = ChainOf(dn, kSigmoid(r));
    }
  }
  // Here `sums` is the gradient of the state after its reset.
  DEVICE void GruReset(Index row, Index unit, const Pack<T, 1>& sums) const {
    const Index at = row * hidden + unit;
    const T r = saved[(4 * row + 1) * hidden + unit];
    d_fed[(3 * row + 1) * hidden + unit] = Floats::kChainSigmoid(ChainOf(sums.at[0], h[at]), r);
    dh[at] += ChainOf(sums.at[0], Floats::kSigmoid(r));
  }

  DEVICE void Initial(Index row, Index unit, const Pack<T, 1>& sums) const {
    dh[row * hidden + unit] += sums.at[0];
  }
};
