// Systems of linear equations, inverses, and the logarithms of determinants.
#include <cmath>

#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/support/factors.h"
#include "ops/support/matrices.h"

namespace flatgrad::ops {
namespace {

using primitives::Factoring;

// Calls solver(a, b) with operands that have the same leading axes. For a single a, all of b's
// matrices become the columns of one, so that it is factorised once.
Expr InOneBatch(Expr a, Expr b, absl::FunctionRef<Expr(Expr, Expr)> solver) {
  RequireMatrices(a, "a");
  RequireMatrices(b, "b");
  Require(a.dim(-2) == b.dim(-2), "a ", ToString(a), " and b ", ToString(b),
          " must have the same number of rows");
  const auto corner = [](Expr x) { return Full(x, {kFloat32, BatchOf(x)}, 0); };
  const Shape batch = (corner(a) + corner(b)).shape();
  const auto stretched = [&](Expr x) {
    return BroadcastTo(x, Joined(batch, Ints{x.dim(-2), x.dim(-1)}));
  };
  const Shape shape = Joined(batch, Ints{a.dim(-1), b.dim(-1)});
  if (a.size() == 0 || b.size() == 0) return Full(a, {a.dtype(), shape}, 0);
  if (ElementCount(BatchOf(a)) > 1) return solver(stretched(a), stretched(b));
  const Expr x = solver(Reshape(a, {a.dim(-2), a.dim(-1)}),
                        Reshape(MoveAxis(stretched(b), -2, 0), {b.dim(-2), -1}));
  return MoveAxis(Reshape(x, Joined(Joined(Ints{a.dim(-1)}, batch), Ints{b.dim(-1)})), 0, -2);
}

Expr Substitute(const Call& call) {
  Ints flip = Iota(call[0].rank());
  std::swap(flip.back(), flip.end()[-2]);
  const bool transposed = call[0].Transposed() == flip;
  if (call[1].size() == 0) return call[1];
  return Emit(primitives::Factorise{.kind = Factoring::kSubstitute,
                                    .lower = call.Bool("lower"),
                                    .unit = call.Bool("unit"),
                                    .transposed = transposed,
                                    .checks = call.Bool("checks"),
                                    .noise = call.Float("noise")},
              {transposed ? Flipped(call[0]) : call[0], call[1]})[0];
}

Exprs SubstituteBp(const Backward& b) {
  const bool lower = b.Bool("lower");
  const int64_t skip = b.Bool("unit") ? 1 : 0;
  const Expr by_b = SolveTriangle(Flipped(b[0]), b.upstream(), !lower, skip != 0);
  const Expr by_a = -MatMul(by_b, Flipped(b.output()));
  return {lower ? Lower(by_a, -skip) : Upper(by_a, skip), by_b};
}

Expr SolveChecked(Expr a, Expr b, bool lower, bool checks) {
  return Apply("substitute", {a, b}, {{"lower", lower}, {"checks", checks}});
}

// With P a = L U, a' is U' L' P.
Expr Eliminate(const Call& call) {
  const Exprs lu = ApplyAll("lu", {call[0]});
  const bool checks = call.Bool("checks");
  if (!call.Bool("flipped")) {
    const Expr half = SolveTriangle(lu[0], TakeRows(call[1], lu[1]), /*lower=*/true, /*unit=*/true);
    return SolveChecked(lu[0], half, /*lower=*/false, checks);
  }
  const Expr half = SolveChecked(Flipped(lu[0]), call[1], /*lower=*/true, checks);
  return PlaceRows(SolveTriangle(Flipped(lu[0]), half, /*lower=*/false, /*unit=*/true), lu[1]);
}

Exprs EliminateBp(const Backward& b) {
  const bool flipped = b.Bool("flipped");
  const Expr by_b = Apply("eliminate", {b[0], b.upstream()},
                          {{"flipped", !flipped}, {"checks", b.Bool("checks")}});
  return {flipped ? -MatMul(b.output(), Flipped(by_b)) : -MatMul(by_b, Flipped(b.output())), by_b};
}

Expr Solve(const Call& call) {
  RequireSquare(call[0], "a");
  return InOneBatch(call[0], call[1], [&](Expr a, Expr b) {
    return Apply("eliminate", {a, b}, {{"flipped", call.Bool("use_adjoint")}, {"checks", true}});
  });
}

Expr TriangularSolve(const Call& call) {
  RequireSquare(call[0], "a");
  const bool flipped = call.Bool("use_adjoint");
  return InOneBatch(call[0], call[1], [&](Expr a, Expr b) {
    return SolveTriangle(flipped ? Flipped(a) : a, b, call.Bool("is_lower") != flipped);
  });
}

Expr IdentityLike(Expr a) { return BroadcastTo(Identity(a, a.dim(-1)), a.shape()); }

// Solves with the r of a QR, or its transpose. A column that adds only rounding to the others would
// give a huge x, and one that does not minimise.
Expr SolveFullRank(Expr r, Expr b, bool lower) {
  return Apply("substitute", {r, b},
               {{"lower", lower}, {"checks", true}, {"noise", 16 * EpsilonOf(r)}});
}

// A penalty is more rows of a tall system, and more unknowns of a wide one.
Expr ByQr(Expr a, Expr b, double penalty) {
  const bool wide = a.dim(-2) < a.dim(-1);
  Expr tall = wide ? Flipped(a) : a;
  const int64_t rows = tall.dim(-2);
  if (penalty > 0) {
    const Expr ridge = Identity(a, tall.dim(-1)) * std::sqrt(penalty);
    tall = Concat({tall, BroadcastTo(ridge, Joined(BatchOf(a), ridge.shape()))}, -2);
  }
  const Exprs qr = ApplyAll("qr", {tall});
  const Expr q = Slice(qr[0], -2, 0, rows);
  return wide ? MatMul(q, SolveFullRank(Flipped(qr[1]), b, /*lower=*/true))
              : SolveFullRank(qr[1], MatMul(Flipped(q), b), /*lower=*/false);
}

Expr LeastSquares(const Call& call) {
  const double penalty = call.Float("l2_factor");
  Require(penalty >= 0, "l2_factor is ", penalty, ", but must not be negative");
  return InOneBatch(call[0], call[1], [&](Expr a, Expr b) { return ByQr(a, b, penalty); });
}

// The triangle of [a b] holds q' b beside r, so a tall system with few columns in b needs no q.
Expr FastLeastSquares(const Call& call) {
  if (call.Float("l2_factor") != 0) return {};
  return InOneBatch(call[0], call[1], [&](Expr a, Expr b) {
    const int64_t n = a.dim(-1);
    if (a.dim(-2) < n || 2 * b.dim(-1) > n) return ByQr(a, b, 0);
    const Expr both = Flipped(Concat({Flipped(a), Flipped(b)}, -2));
    const Expr r = Slice(Flipped(Factor({Factoring::kQrTriangle}, both)[0]), -2, 0, n);
    const Exprs parts = Split(r, -1, {n, b.dim(-1)});
    return SolveFullRank(parts[0], parts[1], /*lower=*/false);
  });
}

Expr Inverse(Expr a) {
  RequireSquare(a, "a");
  return Apply("eliminate", {a, IdentityLike(a)}, {{"checks", true}});
}

Exprs InverseBp(const Backward& b) {
  return {-MatMul(Flipped(b.output()), MatMul(b.upstream(), Flipped(b.output())))};
}

Expr LogOfDiagonal(Expr x) { return Sum(Log(Abs(Diagonal(x))), {-1}); }
Expr ForEachElement(Expr upstream) { return ExpandDims(ExpandDims(upstream, -1), -1); }

Exprs LogdetBp(const Backward& b) {
  const Expr half = SolveTriangle(Apply("cholesky", {b[0]}), IdentityLike(b[0]), /*lower=*/true);
  return {Chain(ForEachElement(b.upstream()), MatMul(Flipped(half), half))};
}

Exprs LogDeterminantBp(const Backward& b) {
  return {Chain(ForEachElement(b.upstream()), SolveFlipped(b[0], IdentityLike(b[0])))};
}

}  // namespace

void AddSolversOps(OpRegistry& registry) {
  registry.Add({
      .name = "substitute",
      .doc = "The solver of triangles beneath all others; see SolveTriangle.",
      .inputs = {"a", "b"},
      .attrs = {{"lower", true}, {"unit", false}, {"checks", false}, {"noise", 0.0}},
      .internal = true,
      .expand = Substitute,
      .bp = SubstituteBp,
  });
  registry.Add({
      .name = "eliminate",
      .doc = "solve, for operands with the same leading axes.",
      .inputs = {"a", "b"},
      .attrs = {{"flipped", false}, {"checks", false}},
      .internal = true,
      .expand = Eliminate,
      .bp = EliminateBp,
  });
  registry.Add({
      .name = "solve",
      .doc = "The x with a x = b, or a' x = b with use_adjoint. Both hold matrices, and their "
             "leading axes broadcast. A singular a is refused.",
      .inputs = {"a", "b"},
      .outputs = {"x"},
      .attrs = {{"use_adjoint", false}},
      .expand = Solve,
      .samples = {"[2,2]{0,2,4,1} [2,1]{2,9} -> [2,1]{2,1}",
                  "[2,2]{0,2,4,1} [2,1]{4,5} use_adjoint=true -> [2,1]{2,1}",
                  "[3,3]{1,0,3,4,1,0,1,5,1} [2,3,2] use_adjoint=true",
                  "[2,1,2,2]{1,3,2,1,4,1,0,2} [3,2,1]", "[0,2,2] [2,1]"},
      .rejects = {{"[2,2]{1,2,2,4} [2,1]", "singular"},
                  {"[2,2] [2]", "matrices"},
                  {"[2,2] [3,1]", "number of rows"}},
  });
  registry.Add({
      .name = "triangular_solve",
      .doc =
          "solve for one triangle of a, which is chosen before a is transposed. The other is not "
          "read. A zero on the diagonal gives results that are not finite.",
      .inputs = {"a", "b"},
      .outputs = {"x"},
      .attrs = {{"is_lower", true}, {"use_adjoint", false}},
      .expand = TriangularSolve,
      .samples = {"[2,2]{2,9,1,4} [2,1]{2,9} -> [2,1]{1,2}",
                  "[2,2]{2,1,9,4} [2,1]{2,9} is_lower=false use_adjoint=true -> [2,1]{1,2}",
                  "[2,3,3]~1..2 [3,5] is_lower=false"},
  });
  registry.Add({
      .name = "lstsq",
      .synonyms = {"solve_ls"},
      .doc = "The x with the least |a x - b|^2 + l2_factor |x|^2, and of several the shortest. It "
             "goes through QR, whatever fast_flag says. Without l2_factor, an a that lacks full "
             "rank is refused.",
      .inputs = {"a", "b"},
      .outputs = {"x"},
      .attrs = {{"l2_factor", 0.0}, {"fast_flag", true}},
      .expand = LeastSquares,
      .fast = FastLeastSquares,
      .samples = {"[2,1]{1,1} [2,1]{1,3} -> [1,1]{2}", "[1,2]{1,2} [1,1]{5} -> [2,1]{1,2}",
                  "[1,2]{1,2} [1,1]{8} l2_factor=3 -> [2,1]{1,2}", "[2,5,2] [5,3] l2_factor=0.5",
                  "[2,5,2] [2,5,1]", "[2,2]{0,2,4,1} [2,1]{2,9} -> [2,1]{2,1}"},
      .rejects = {{"[2,1]{0,0} [2,1]", "rank"}, {"[3,2]{0.1,0.3,0.7,2.1,0.3,0.9} [3,1]", "rank"}},
  });
  registry.Add({
      .name = "matrix_inverse",
      .doc = "The inverse of each matrix. A singular one is refused.",
      .inputs = {"a"},
      .expand = Inverse,
      .bp = InverseBp,
      .samples = {"[2,2]{1,2,3,4} -> [2,2]{-2,1,1.5,-0.5}", "[2,1,1]{2,4}", "[0,0]"},
      .rejects = {{"[2,2,2]{1,0,0,1,1,1,1,1}", "matrix 1 of a is singular"}},
  });
  registry.Add({
      .name = "logdet",
      .doc = "The logarithm of the determinant of each matrix that cholesky takes.",
      .inputs = {"a"},
      .expand = [](Expr a) { return 2 * LogOfDiagonal(Apply("cholesky", {a})); },
      .bp = LogdetBp,
      .samples = {"[2,2]{2,1,1,1.5} -> []{0.6931472} <- [2,2]{0.75,-0.5,-0.5,1}", "[0,0] -> []{0}"},
  });
  registry.Add({
      .name = "log_matrix_determinant",
      .doc = "log |det a| for each matrix, which stays finite where the determinant would not.",
      .inputs = {"a"},
      .expand = [](Expr a) { return LogOfDiagonal(Apply("lu", {a})); },
      .bp = LogDeterminantBp,
      .samples = {"[2,2]{1,2,3,4} -> []{0.6931472} <- [2,2]{-2,1.5,1,-0.5}"},
  });
}

}  // namespace flatgrad::ops
