// Arithmetic on numbers that are held as their logarithms.
#include <cmath>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// x - y, but 0 for equal infinities.
Expr Gap(Expr x, Expr y) { return Where(And(Equal(x, y), Equal(Abs(x), HUGE_VAL)), 0, x - y); }

Expr LogAddExp(Expr x, Expr y) { return Maximum(x, y) + Log1p(Exp(-Abs(Gap(x, y)))); }

// The op is smooth at x = y, but its pieces are not, so it states its partner.
Exprs LogAddExpBp(const Backward& b) {
  const Expr gap = Gap(b[0], b[1]);
  return {Chain(b.upstream(), Sigmoid(gap)), Chain(b.upstream(), Sigmoid(-gap))};
}

}  // namespace

void AddLogSpaceOps(OpRegistry& registry) {
  registry.Add({
      .name = "logaddexp",
      .doc = "log(exp(x) + exp(y)) with no overflow, broadcasting x against y. Equal infinities "
             "each get half of the gradient.",
      .inputs = {"x", "y"},
      .expand = LogAddExp,
      .bp = LogAddExpBp,
      .samples = {"[4,1] [67]",  // Both stretch, and 67 leaves a vector's tail.
                  "[2]{0,1} []{1} -> [2]{1.3132617,1.6931472} <- [2]{0.2689414,0.5} []{1.2310586}",
                  "[2]{1000,-1000} [2]{1000,0} -> [2]{1000.6931,0}",
                  "[2]{-inf,-inf} [2]{-inf,2} kink -> [2]{-inf,2} <- [2]{0.5,0} [2]{0.5,1}"},
      .rejects = {{"[2] [3]", "cannot broadcast"}, {"int32[2] int32[2]", "int32"}},
  });
}

}  // namespace flatgrad::ops
