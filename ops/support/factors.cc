#include "ops/support/factors.h"

#include "ops/language/emit.h"
#include "ops/support/indexing.h"
#include "ops/support/matrices.h"

namespace flatgrad::ops {
namespace {

Expr AsTable(Expr x) { return Reshape(x, {ElementCount(BatchOf(x)), 1, x.dim(-2), x.dim(-1)}); }
Expr AsPlaces(Expr rows) { return Reshape(AsIndices(rows), {-1, 1, rows.dim(-1), 1}); }

}  // namespace

Exprs Factor(const primitives::Factorise& how, Expr a) {
  const Types operands = {Flipped(a).type()};
  if (a.size() > 0) {
    how.WorkBytes(operands);
    return Emit(how, {Flipped(a)});
  }
  Exprs results;
  for (const TensorType& type : how.Infer(operands)) results.push_back(Full(a, type, 0));
  return results;
}

Expr SolveTriangle(Expr a, Expr b, bool lower, bool unit) {
  return Apply("substitute", {a, b}, {{"lower", lower}, {"unit", unit}});
}

Expr SolveFlipped(Expr a, Expr b) { return Apply("eliminate", {a, b}, {{"flipped", true}}); }

Expr TakeRows(Expr x, Expr rows) {
  return x.size() == 0 ? x : Reshape(Take(AsTable(x), AsPlaces(rows)), x.shape());
}

Expr PlaceRows(Expr x, Expr rows) {
  if (x.size() == 0) return x;
  return Reshape(PlaceOnZeros(x.dim(-2), AsPlaces(rows), AsTable(x)), x.shape());
}

}  // namespace flatgrad::ops
