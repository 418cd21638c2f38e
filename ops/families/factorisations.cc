// Factorisations of matrices. LAPACK gives the factors, and their partners are written in products
// and solvers, so every order of derivative follows.
#include <algorithm>
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/support/factors.h"
#include "ops/support/matrices.h"

namespace flatgrad::ops {
namespace {

using primitives::Factoring;

// x / y, but 0 where `skips` holds, to every order.
Expr Unless(Expr skips, Expr x, Expr y) { return Where(skips, 0, x / Where(skips, 1, y)); }

// x a^-T, for an upper triangle a.
Expr OverFlipped(Expr x, Expr a) { return Flipped(SolveTriangle(a, Flipped(x), /*lower=*/false)); }

Expr Cholesky(Expr a) {
  RequireSquare(a, "a");
  return Factor({Factoring::kCholesky}, Flipped(0.5 * a + 0.5 * Flipped(a)))[0];
}

// l^-T p l^-1, where p is half of the lower triangle of l' upstream, mirrored.
Exprs CholeskyBp(const Backward& b) {
  const Expr upper = Flipped(b.output());
  const Expr inner = MatMul(upper, Lower(b.upstream()));
  const Expr mirrored = 0.5 * Where(Band(inner, -kMaxElements, 0), inner, Flipped(inner));
  const Expr half = SolveTriangle(upper, mirrored, /*lower=*/false);
  return {SolveTriangle(upper, Flipped(half), /*lower=*/false)};  // It is symmetric.
}

Exprs Lu(const Call& call) {
  RequireSquare(call[0], "a");
  const Exprs results = Factor({Factoring::kLu}, call[0]);
  return {Flipped(results[0]), results[1]};
}

Exprs LuBp(const Backward& b) {
  const Expr lu = b.output();
  const Expr by_lower = Lower(b.upstream(), -1);
  const Expr inner =
      Where(Band(lu, 0, kMaxElements), MatMul(Upper(b.upstream()), Flipped(Upper(lu))),
            by_lower + MatMul(Flipped(Lower(lu, -1)), by_lower));
  return {
      PlaceRows(SolveTriangle(Flipped(lu), OverFlipped(inner, lu), /*lower=*/false, /*unit=*/true),
                b.output(1))};
}

// An orthonormal basis, as the primitive gives it. That of an empty matrix may still have elements.
Expr Basis(Expr a, Expr found) {
  return a.size() > 0 || found.size() == 0 ? found
                                           : BroadcastTo(Identity(a, found.dim(-1)), found.shape());
}

Exprs Qr(const Call& call) {
  RequireMatrices(call[0], "a");
  const Exprs results = Factor({Factoring::kQr, call.Bool("full_matrices")}, call[0]);
  return {Flipped(Basis(call[0], results[0])), Flipped(results[1])};
}

// The first k columns of an orthogonal result, and their gradient. The further ones are any basis
// of the rest, and are taken to turn no more than they must to stay orthogonal to the first.
struct Columns {
  Columns(const Backward& b, size_t index, int64_t k) : value(Slice(b.output(index), -1, 0, k)) {
    if (!b.HasUpstream(index)) return;
    gradient = Slice(b.upstream(index), -1, 0, k);
    const int64_t more = b.output(index).dim(-1) - k;
    if (more == 0) return;
    gradient = gradient - MatMul(Slice(b.output(index), -1, k, more),
                                 MatMul(Flipped(Slice(b.upstream(index), -1, k, more)), value));
  }

  Expr value;
  Expr gradient;  // If there is one.
};

// A wide a is a square one, and then more columns, of which r holds q' times them.
Exprs QrBp(const Backward& b) {
  const Expr a = b[0];
  if (a.size() == 0) return {};
  const int64_t k = std::min(a.dim(-2), a.dim(-1));
  const Columns q(b, 0, k);
  const Exprs r = Split(Slice(b.output(1), -2, 0, k), -1, {k, a.dim(-1) - k});
  const Exprs by_r = Split(Slice(b.upstream(1), -2, 0, k), -1, {k, a.dim(-1) - k});
  Expr by_q = q.gradient ? q.gradient : ZerosLike(q.value);
  const bool wide = r[1].size() > 0;
  if (wide) by_q = by_q + MatMul(Slice(a, -1, k, a.dim(-1) - k), Flipped(by_r[1]));
  Expr inner = -MatMul(Flipped(q.value), by_q);
  if (b.HasUpstream(1)) inner = inner + MatMul(Upper(by_r[0]), Flipped(r[0]));
  const Expr mirrored = Where(Band(inner, 0, kMaxElements), inner, Flipped(inner));
  const Expr square = OverFlipped(MatMul(q.value, mirrored) + by_q, r[0]);
  return {wide ? Concat({square, MatMul(q.value, by_r[1])}, -1) : square};
}

Exprs Svd(const Call& call) {
  const Expr a = call[0];
  RequireMatrices(a, "a");
  if (!call.Bool("calc_uv")) {
    Require(call.output_count() == 1, "without calc_uv there is only s, but the node lists ",
            call.output_count(), " results");
    return Factor({Factoring::kSingularValues}, a);
  }
  const Exprs results = Factor({Factoring::kSvd, call.Bool("full_uv")}, a);
  return {results[0], Flipped(Basis(a, results[1])), Basis(a, results[2])};
}

Exprs SvdBp(const Backward& b) {
  const Expr a = b[0];
  if (a.size() == 0) return {};
  const Expr by_s = ExpandDims(b.upstream(), -2);
  if (!b.Bool("calc_uv") || (!b.HasUpstream(1) && !b.HasUpstream(2))) {
    const Exprs usv = ApplyAll("svd", {a}, {{"full_uv", b.Bool("calc_uv") && b.Bool("full_uv")}});
    const auto thin = [&](Expr x) { return Slice(x, -1, 0, by_s.dim(-1)); };
    return {MatMul(thin(usv[1]) * by_s, Flipped(thin(usv[2])))};
  }
  const Expr across = ExpandDims(b.output(), -2);
  const Expr down = Flipped(across);
  const int64_t k = across.dim(-1);
  const Columns sides[] = {{b, 1, k}, {b, 2, k}};
  Expr turns[2];    // Within the span of u, and of v.
  Expr outside[2];  // The gradient that leaves it, over s.
  for (const int side : {0, 1}) {
    const auto& [basis, gradient] = sides[side];
    turns[side] = Scalar(a, 0);
    if (!gradient) continue;
    const Expr within = MatMul(Flipped(basis), gradient);
    turns[side] = within - Flipped(within);
    if (basis.dim(-2) > k)
      outside[side] = Unless(Equal(across, 0), gradient - MatMul(basis, within), across);
  }
  // Values that agree but for rounding leave the choice of their vectors free.
  const double noise =
      EpsilonOf(a) * (16 + std::sqrt(static_cast<double>(std::max(a.dim(-2), a.dim(-1)))));
  const Expr agree = Abs(across - down) <= noise * Slice(across, -1, 0, 1);
  const Expr mixed = Unless(agree, turns[0] + turns[1], across - down) +
                     Unless(Equal(across + down, 0), turns[0] - turns[1], across + down);
  Expr left = MatMul(sides[0].value, Where(Band(mixed, 0, 0), by_s, 0.5 * mixed));
  if (outside[0]) left = left + outside[0];
  const Expr gradient = MatMul(left, Flipped(sides[1].value));
  return {outside[1] ? gradient + MatMul(sides[0].value, Flipped(outside[1])) : gradient};
}

Exprs Eig(const Call& call) {
  RequireSquare(call[0], "a");
  const Exprs results = Factor({Factoring::kEigen}, call[0]);
  return {results[0], SwapAxes(results[1], -3, -2)};
}

struct Complex {
  static Complex Of(Expr pairs) {
    return {Squeeze(Slice(pairs, -1, 0, 1), -1), Squeeze(Slice(pairs, -1, 1, 1), -1)};
  }
  Complex Adjoint() const { return {Flipped(real), -Flipped(imaginary)}; }
  Complex Times(const Complex& other) const {
    return {MatMul(real, other.real) - MatMul(imaginary, other.imaginary),
            MatMul(real, other.imaginary) + MatMul(imaginary, other.real)};
  }

  Expr real;
  Expr imaginary;
};

// What the upstream of the vectors v adds beside the diagonal, in their own basis.
Complex TurnsOf(const Backward& b, const Complex& v) {
  Complex by_v = Complex::Of(b.upstream(1));
  const auto down = [](Expr x) { return Sum(x, {-2}, /*keep_dims=*/true); };
  // Each vector keeps its length, and its largest element stays real.
  const Expr along = down(v.real * by_v.real + v.imaginary * by_v.imaginary);
  const Expr around = down(v.real * by_v.imaginary - v.imaginary * by_v.real);
  const Expr place = Apply("argmax", {Where(Equal(v.imaginary, 0), Abs(v.real), 0)},
                           {{"axis", -2}, {"keep_dims", true}});
  const Expr others = NotEqual(ArangeAlong(place, v.real.dim(-1), 0, 2), place);
  by_v = {by_v.real - along * v.real,
          by_v.imaginary - along * v.imaginary - Unless(others, around, v.real)};
  const Complex inner = v.Adjoint().Times(by_v);
  const Complex values = Complex::Of(b.output());
  const auto gaps = [](Expr x) { return ExpandDims(x, -2) - ExpandDims(x, -1); };
  const Complex gap = {gaps(values.real), gaps(values.imaginary)};
  const Expr size = Square(gap.real) + Square(gap.imaginary);
  return {Unless(Equal(size, 0), inner.real * gap.real - inner.imaginary * gap.imaginary, size),
          Unless(Equal(size, 0), inner.real * gap.imaginary + inner.imaginary * gap.real, size)};
}

// The real part of v^-H inner v^H. For a conjugate pair of vectors, the real and imaginary parts
// span the same, so v is w times blocks of two rows, with a real w.
Exprs EigBp(const Backward& b) {
  if (b[0].size() == 0) return {};
  const Complex v = Complex::Of(b.output(1));
  const Complex by_values = Complex::Of(b.upstream());
  const Complex turns = b.HasUpstream(1) ? TurnsOf(b, v) : Complex{};
  const auto with_diagonal = [&](Expr diagonal, Expr rest) {
    return Where(Band(b[0], 0, 0), ExpandDims(diagonal, -1), rest ? rest : Scalar(diagonal, 0));
  };
  const Complex inner = {with_diagonal(by_values.real, turns.real),
                         with_diagonal(by_values.imaginary, turns.imaginary)};
  const Complex right = inner.Times(v.Adjoint());
  const Expr part = ExpandDims(Complex::Of(b.output()).imaginary, -1);
  const auto rolled = [&](Expr x, int64_t shift) {
    return Apply("roll", {x, IntConstant(x, shift), IntConstant(x, -2)});
  };
  const Expr rows =
      Where(part > 0, 0.5 * (right.real + rolled(right.real, -1)),
            Where(part < 0, 0.5 * (right.imaginary - rolled(right.imaginary, 1)), right.real));
  return {SolveFlipped(Where(Flipped(part) < 0, -v.imaginary, v.real), rows)};
}

// z' and r', where the root is z r z'. They are float64 whatever a is.
Exprs RootFactors(Expr a) {
  const double noise = EpsilonOf(a) * static_cast<double>(4 + a.dim(-1));
  return Factor({.kind = Factoring::kRoot, .noise = noise}, Cast(a, kFloat64));
}

Expr Root(Expr a) {
  RequireSquare(a, "a");
  const Exprs factors = RootFactors(a);
  return Cast(MatMul(MatMul(Flipped(factors[0]), Flipped(factors[1])), factors[0]), a.dtype());
}

// The x with y' x + x y' = upstream, for the root y of a. Transposed, that is an equation in r.
Expr RootSlope(Expr a, Expr upstream) {
  if (a.size() == 0) return a;
  const Exprs factors = RootFactors(a);
  const Expr z = Flipped(factors[0]);
  const Expr turned = MatMul(MatMul(factors[0], Cast(upstream, kFloat64)), z);
  const Expr solved = Emit(primitives::Factorise{Factoring::kSylvester}, {factors[1], turned})[0];
  return Cast(MatMul(MatMul(z, solved), factors[0]), a.dtype());
}

Exprs RootSlopeBp(const Backward& b) {
  const Expr flipped = Apply("root_slope", {b[0], Flipped(b.upstream())});
  const Expr by_root = -(MatMul(b.output(), flipped) + MatMul(flipped, b.output()));
  return {Apply("root_slope", {b[0], by_root}), Flipped(flipped)};
}

}  // namespace

void AddFactorisationsOps(OpRegistry& registry) {
  registry.Add({
      .name = "cholesky",
      .doc = "The lower triangular l with l l' = a and a positive diagonal, for each matrix. a is "
             "taken as the mean of itself and its transpose, and must be positive definite.",
      .inputs = {"a"},
      .outputs = {"l"},
      .expand = Cholesky,
      .bp = CholeskyBp,
      .samples = {"[2,2]{4,2,2,10} -> [2,2]{2,0,1,3}", "[1,3,3]{4,1,0,2,5,-1,1,0,3}", "[0,2,2]",
                  "[1,1]{nan} kink -> [1,1]{nan}"},
      .rejects = {{"[2,2]{1,2,2,1}", "not positive definite"}, {"[2,3]", "square"}},
  });
  registry.Add({
      .name = "lu",
      .doc = "One matrix holds U, and below it L, whose diagonal is 1. Row i of L U is row p[i] of "
             "the square a. Each pivot is the largest in its column, and p is int32.",
      .inputs = {"a"},
      .outputs = {"lu", "p"},
      .expand = Lu,
      .bp = LuBp,
      .samples = {"[2,2]{1,3,2,4} -> [2,2]{2,4,0.5,1} int32[2]{1,0}", "[1,3,3]{1,0,3,4,1,0,2,5,1}"},
  });
  registry.Add({
      .name = "qr",
      .doc = "a = q r, with orthonormal columns in q and an upper triangular r. With full_matrices "
             "q is square, and its further columns are taken to turn no more than they must.",
      .inputs = {"a"},
      .outputs = {"q", "r"},
      .attrs = {{"full_matrices", false}},
      .expand = Qr,
      .bp = QrBp,
      .samples = {"[2,1]{3,4} -> [2,1]{-0.6,-0.8} [1,1]{-5}", "[2,5,2]", "[2,3]{2,1,0,-1,3,1}",
                  "[3,2]{2,1,1,-3,0.5,1} full_matrices=true",
                  "[2,0] full_matrices=true -> [2,2]{1,0,0,1}"},
  });
  registry.Add({
      .name = "svd",
      .doc = "a = u diag(s) v', with s descending. u and v are square with full_uv, as in qr, and "
             "left out without calc_uv. Where values repeat, the gradient is that of a loss which "
             "does not depend on the choice of their vectors. switch_num is ignored.",
      .inputs = {"a"},
      .outputs = {"s", Optional("u"), Optional("v")},
      .attrs = {{"full_uv", false}, {"calc_uv", true}, {"switch_num", 0}},
      .expand = Svd,
      .bp = SvdBp,
      .samples = {"[2,2]{3,0,4,5} calc_uv=false -> [2]{6.7082039,2.236068}",
                  "[3,2]{2,1,1,-3,0.5,1} full_uv=true outputs:3",
                  "[1,2,4]{2,1,1,-3,0.5,1,0,1} outputs:3",
                  "[2,2]{0,2,2,0} kink -> [2]{2,2} <- [2,2]{0,1,1,0}", "[0,2] outputs:3"},
      .rejects = {{"[2,2] calc_uv=false outputs:3", "only s"}},
  });
  registry.Add({
      .name = "eig",
      .doc = "The eigenvalues [n, 2] and eigenvectors [n, n, 2] of each real matrix, with their "
             "real and imaginary parts last. Column j goes with value j. It has length 1, and its "
             "largest element is real and positive. The gradient needs a full set of eigenvectors.",
      .inputs = {"a"},
      .outputs = {"values", "vectors"},
      .expand = Eig,
      .bp = EigBp,
      .samples = {"[2,2]{1,-4,1,1} kink -> [2,2]{1,2,1,-2}", "[2,2]{1,-4,1,2}",
                  "[1,3,3]{1,-3,0.5,2,1.5,1,0.25,1,4}"},
  });
  registry.Add({
      .name = "sqrtm",
      .doc = "The principal root y of each matrix, with y y = a. An eigenvalue that is real and "
             "negative by more than rounding is refused.",
      .inputs = {"a"},
      .expand = Root,
      .bp =
          [](const Backward& b) {
            return Exprs{Apply("root_slope", {b[0], b.upstream()})};
          },
      .samples = {"[2,2]{4,4,0,4} -> [2,2]{2,1,0,2}", "[2,2]{3,-4,4,3} -> [2,2]{2,-1,1,2}",
                  "[1,3,3]{1,-3,0.5,2,1.5,1,0.25,1,4}"},
      .rejects = {{"[1,1]{-1}", "negative eigenvalue"}},
  });
  registry.Add({
      .name = "root_slope",
      .doc = "The partner of sqrtm.",
      .inputs = {"a", "upstream"},
      .internal = true,
      .expand = RootSlope,
      .bp = RootSlopeBp,
  });
}

}  // namespace flatgrad::ops
