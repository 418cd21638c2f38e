// What all forms of rotary embedding come down to: turning the pairs of a row's elements.
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/mix_pairs.h"

namespace flatgrad::ops {
namespace {

// x, with the two elements of each pair exchanged.
Expr Mates(const Call& call, Expr x) {
  const bool interleaved = call.Bool("interleaved");
  const int64_t half = x.dim(-1) / 2;
  const Shape split = Joined(Shape(x.shape().begin(), x.shape().end() - 1),
                             interleaved ? Shape{half, 2} : Shape{2, half});
  return Reshape(Slice(Reshape(x, split), interleaved ? -1 : -2, 1, 2, -1), x.shape());
}

// The sines, negated for the first of each pair.
Expr SignedSines(const Call& call, Expr sines) {
  const int64_t count = call[0].dim(-1);
  std::vector<double> signs(count);
  for (int64_t i = 0; i < count; ++i) {
    signs[i] = (call.Bool("interleaved") ? i % 2 == 0 : i < count / 2) ? -1 : 1;
  }
  return sines * call.Constant(Tensor::FromDoubles({sines.dtype(), {count}}, signs));
}

Expr Turn(const Call& call) {
  return call[0] * call[1] + Mates(call, call[0]) * SignedSines(call, call[2]);
}

// Nothing where the back end lacks it.
Expr Mix(const Call& call, Expr x, Expr other, bool chains) {
  const primitives::MixPairs mix = {call.Bool("interleaved"), chains};
  if (!Supports(mix, x) || x.size() == 0) return {};
  return Emit(mix, {x, BroadcastTo(call[1], x.shape()), BroadcastTo(other, x.shape())})[0];
}

Expr FastTurn(const Call& call) {
  return Mix(call, call[0], SignedSines(call, call[2]), /*chains=*/false);
}

Exprs FastTurnBp(const Backward& b) {
  const Expr dx = Mix(b, b.upstream(), Mates(b, SignedSines(b, b[2])), /*chains=*/true);
  if (!dx) return {};
  return {dx, Chain(b.upstream(), b[0]), SignedSines(b, Chain(b.upstream(), Mates(b, b[0])))};
}

}  // namespace

void AddPairsOps(OpRegistry& registry) {
  registry.Add({
      .name = "turn_pairs",
      .doc =
          "Turns each pair (a, b) of x's last axis into (a cos - b sin, b cos + a sin). A pair is "
          "one from each half, or two neighbours if interleaved. Each element has its own cosine "
          "and sine, which broadcast to x.",
      .inputs = {"x", "cosines", "sines"},
      .attrs = {{"interleaved", false}},
      .internal = true,
      .expand = Turn,
      .fast = FastTurn,
      .fast_bp = FastTurnBp,
  });
}

}  // namespace flatgrad::ops
