// The recurrence of linear attention. Each head keeps a state S [depth, width], and for each token
//   D = gates * S, by rows;  e = v - D' k if it corrects, and else v;  S = D + k (rate * e)';
//   y = S' q for each of the head's queries.
// The columns of a state never meet, so both passes take a few at a time, which stay in the cache.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// What both passes share.
struct DeltaPass {
  enum Input : uint8_t { kQ, kK, kV, kGates, kRates, kState };
  static constexpr bool kFused = true;

  bool corrects;

  Attrs Parameters() const { return {{"corrects", corrects}}; }
};

// q [heads, tokens, queries, depth], k and gates [heads, tokens, depth], v [heads, tokens, width],
// rates [heads, tokens, 1], the first state [heads, depth, width] -> y [heads, tokens, queries,
// width], the last state, and e, which only the partner reads. None is empty.
struct DeltaRule : DeltaPass {
  static constexpr int kWidest = 64;  // Columns at a time: their sums fill 8 registers of AVX2.

  struct Sizes {
    explicit Sizes(TypeSpan inputs)
        : heads(inputs[kQ].shape[0]),
          tokens(inputs[kQ].shape[1]),
          queries(inputs[kQ].shape[2]),
          depth(inputs[kQ].shape[3]),
          width(inputs[kV].shape[2]) {}

    int64_t heads, tokens, queries, depth, width;
  };

  const char* name() const { return "delta_rule"; }
  Types Infer(TypeSpan inputs) const {
    const TensorType y = {inputs[kQ].dtype, WithSize(inputs[kQ].shape, 3, Sizes(inputs).width)};
    return {y, inputs[kState], inputs[kV]};
  }
  double Flops(TypeSpan inputs) const {
    const Sizes n(inputs);
    return static_cast<double>(inputs[kState].size()) *
           static_cast<double>(n.tokens * (5 + 2 * n.queries));
  }

  static int64_t ScratchElements(const Sizes& n) { return n.depth * kWidest; }

  void Reference(const Arrays& arrays) const { ForEachHead(*this, arrays); }

  template <typename T>
  void RunHead(const ops::Buffers& x, const Sizes& n, int64_t head, T* scratch) const {
    int64_t at = 0;
    for (; at + kWidest <= n.width; at += kWidest) RunColumns<kWidest>(x, n, head, at, scratch);
    for (; at + 16 <= n.width; at += 16) RunColumns<16>(x, n, head, at, scratch);
    for (; at < n.width; ++at) RunColumns<1>(x, n, head, at, scratch);
  }

  template <typename Pass>
  static void ForEachHead(const Pass& pass, const Arrays& arrays) {
    const Sizes n(arrays.input_types);
    VisitFloat(arrays.input_types[kQ].dtype, [&]<typename T>(T) {
      std::vector<T> scratch(Pass::ScratchElements(n));
      for (int64_t head = 0; head < n.heads; ++head) pass.RunHead(arrays, n, head, scratch.data());
    });
  }

 private:
  template <int kCount, typename T>
  void RunColumns(const ops::Buffers& x, const Sizes& n, int64_t head, int64_t first,
                  T* __restrict state) const {
    const int64_t corner = head * n.depth * n.width + first;
    for (int64_t i = 0; i < n.depth; ++i)
      std::copy_n(x.input<T>(kState) + corner + i * n.width, kCount, state + i * kCount);
    for (int64_t token = head * n.tokens; token < (head + 1) * n.tokens; ++token) {
      const T* k = x.input<T>(kK) + token * n.depth;
      const T* gates = x.input<T>(kGates) + token * n.depth;
      T update[kCount] = {};
      for (int64_t i = 0; corrects && i < n.depth; ++i) {
        for (int j = 0; j < kCount; ++j) update[j] += gates[i] * k[i] * state[i * kCount + j];
      }
      for (int j = 0; j < kCount; ++j)
        update[j] = x.input<T>(kV)[token * n.width + first + j] - update[j];
      std::copy_n(update, kCount, x.output<T>(2) + token * n.width + first);
      for (int j = 0; j < kCount; ++j) update[j] *= x.input<T>(kRates)[token];
      for (int64_t i = 0; i < n.depth; ++i) {
        for (int j = 0; j < kCount; ++j)
          state[i * kCount + j] = gates[i] * state[i * kCount + j] + k[i] * update[j];
      }
      for (int64_t query = token * n.queries; query < (token + 1) * n.queries; ++query) {
        const T* q = x.input<T>(kQ) + query * n.depth;
        T y[kCount] = {};
        for (int64_t i = 0; i < n.depth; ++i) {
          for (int j = 0; j < kCount; ++j) y[j] += q[i] * state[i * kCount + j];
        }
        std::copy_n(y, kCount, x.output<T>(0) + query * n.width + first);
      }
    }
    for (int64_t i = 0; i < n.depth; ++i)
      std::copy_n(state + i * kCount, kCount, x.output<T>(1) + corner + i * n.width);
  }
};

// DeltaRule's operands, its e, and the upstreams of y and of the last state -> a gradient for each
// operand. It keeps the state at the start of each span of tokens, and on its way back computes
// those within a span again. A column of a state is contiguous here.
struct DeltaRuleBp : DeltaPass {
  using Sizes = DeltaRule::Sizes;
  static constexpr int kErrors = 6, kUpstream = 7, kStateUpstream = 8;
  // With a depth of 128, the float32 states of a span take 36 KiB.
  static constexpr int64_t kColumns = 8, kSpan = 8;

  const char* name() const { return "delta_rule_bp"; }
  Types Infer(TypeSpan inputs) const { return {inputs.begin(), inputs.begin() + kErrors}; }
  double Flops(TypeSpan inputs) const { return 4 * DeltaRule{{corrects}}.Flops(inputs); }

  static int64_t ScratchElements(const Sizes& n) {
    return (n.tokens / kSpan + kSpan + 3) * kColumns * n.depth;
  }

  void Reference(const Arrays& arrays) const { DeltaRule::ForEachHead(*this, arrays); }

  template <typename T>
  void RunHead(const ops::Buffers& x, const Sizes& n, int64_t head, T* scratch) const {
    const auto clear = [&](int input, int64_t each) {
      std::fill_n(x.output<T>(input) + head * n.tokens * each, n.tokens * each, 0);
    };
    clear(kQ, n.queries * n.depth);
    clear(kK, n.depth);
    clear(kGates, n.depth);
    clear(kRates, 1);
    for (int64_t first = 0; first < n.width; first += kColumns)
      RunColumns(x, n, head, first, std::min(kColumns, n.width - first), scratch);
  }

 private:
  template <typename T>
  void RunColumns(const ops::Buffers& x, const Sizes& n, int64_t head, int64_t first, int64_t count,
                  T* scratch) const {
    const int64_t block = count * n.depth;
    T* const back = scratch;                         // The gradient of the state.
    T* const states = back + block;                  // Before each token of a span, and after it.
    T* const starts = states + (kSpan + 1) * block;  // Of the spans.
    const auto place = [&](int64_t at) {
      return (head * n.depth + at % n.depth) * n.width + first + at / n.depth;
    };
    for (int64_t at = 0; at < block; ++at) {
      starts[at] = x.input<T>(kState)[place(at)];
      back[at] = x.input<T>(kStateUpstream)[place(at)];
    }
    const auto length = [&](int64_t span) { return std::min(kSpan, n.tokens - span * kSpan); };
    const auto replay = [&](int64_t span) {
      std::copy_n(starts + span * block, block, states);
      for (int64_t t = 0; t < length(span); ++t) {
        for (int64_t j = 0; j < count; ++j) {
          T* const before = states + t * block + j * n.depth;
          Advance(x, n, head * n.tokens + span * kSpan + t, first + j, before, before + block);
        }
      }
    };
    const int64_t last = (n.tokens - 1) / kSpan;
    for (int64_t span = 0; span < last; ++span) {
      replay(span);
      std::copy_n(states + kSpan * block, block, starts + (span + 1) * block);
    }
    for (int64_t span = last; span >= 0; --span) {
      replay(span);
      for (int64_t t = length(span); t-- > 0;) {
        for (int64_t j = 0; j < count; ++j) {
          const T* before = states + t * block + j * n.depth;
          Retreat(x, n, head * n.tokens + span * kSpan + t, first + j, before, before + block,
                  back + j * n.depth);
        }
      }
    }
    for (int64_t at = 0; at < block; ++at) x.output<T>(kState)[place(at)] = back[at];
  }

  // One token's work on one column.
  template <typename T>
  static void Advance(const ops::Buffers& x, const Sizes& n, int64_t token, int64_t column,
                      const T* before, T* __restrict after) {
    const T* k = x.input<T>(kK) + token * n.depth;
    const T* gates = x.input<T>(kGates) + token * n.depth;
    const T update = x.input<T>(kRates)[token] * x.input<T>(kErrors)[token * n.width + column];
    for (int64_t i = 0; i < n.depth; ++i) after[i] = gates[i] * before[i] + k[i] * update;
  }

  // Its partner. `back` is the gradient of `after`, and becomes that of `before`.
  template <typename T>
  void Retreat(const ops::Buffers& x, const Sizes& n, int64_t token, int64_t column,
               const T* __restrict before, const T* __restrict after, T* __restrict back) const {
    for (int64_t query = token * n.queries; query < (token + 1) * n.queries; ++query) {
      const T dy = x.input<T>(kUpstream)[query * n.width + column];
      AddScaled(n.depth, dy, x.input<T>(kQ) + query * n.depth, back);
      AddScaled(n.depth, dy, after, x.output<T>(kQ) + query * n.depth);
    }
    const T* k = x.input<T>(kK) + token * n.depth;
    const T* gates = x.input<T>(kGates) + token * n.depth;
    const T rate = x.input<T>(kRates)[token];
    const T error = x.input<T>(kErrors)[token * n.width + column];
    const T d_update = Dot(n.depth, k, back);
    x.output<T>(kRates)[token] += d_update * error;
    x.output<T>(kV)[token * n.width + column] = d_update * rate;
    const T update = rate * error;
    T* const dk = x.output<T>(kK) + token * n.depth;
    T* const d_gates = x.output<T>(kGates) + token * n.depth;
    if (corrects) {
      Undo<true>(n.depth, update, -d_update * rate, k, gates, before, back, dk, d_gates);
    } else {
      Undo<false>(n.depth, update, T{0}, k, gates, before, back, dk, d_gates);
    }
  }

  // `d_recalled` is the gradient of D' k.
  template <bool kCorrects, typename T>
  static void Undo(int64_t depth, T update, T d_recalled, const T* k, const T* gates,
                   const T* before, T* __restrict back, T* __restrict dk, T* __restrict d_gates) {
    for (int64_t i = 0; i < depth; ++i) {
      const T d_decayed = kCorrects ? back[i] + d_recalled * k[i] : back[i];
      dk[i] += kCorrects ? update * back[i] + d_recalled * gates[i] * before[i] : update * back[i];
      d_gates[i] += d_decayed * before[i];
      back[i] = d_decayed * gates[i];
    }
  }

  template <typename T>
  static void AddScaled(int64_t count, T factor, const T* x, T* __restrict sums) {
    for (int64_t i = 0; i < count; ++i) sums[i] += factor * x[i];
  }

  // Separate sums let the compiler use vectors.
  template <typename T>
  static T Dot(int64_t count, const T* x, const T* y) {
    constexpr int kLanes = 16;
    T sums[kLanes] = {};
    for (; count >= kLanes; count -= kLanes, x += kLanes, y += kLanes) {
      for (int i = 0; i < kLanes; ++i) sums[i] += x[i] * y[i];
    }
    T total = 0;
    for (int64_t i = 0; i < count; ++i) total += x[i] * y[i];
    for (int i = 0; i < 4; ++i) total += (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
    return total;
  }
};

}  // namespace flatgrad::primitives
