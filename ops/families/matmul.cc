// The matrix product, and the affine layer that ONNX calls Gemm.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/product.h"

namespace flatgrad::ops {
namespace {

Expr Flip(Expr x) { return SwapAxes(x, -1, -2); }

IntSpan BatchShape(Expr x) { return primitives::BatchOf(x.shape()); }
bool IsOneMatrix(Expr x) { return ElementCount(BatchShape(x)) == 1; }

// Whether x is a view in which the elements of a column are adjacent.
bool IsColumnMajor(Expr x) {
  const std::optional<Ints> permutation = x.rank() >= 2 ? x.Transposed() : std::nullopt;
  return permutation && permutation->end()[-2] == x.rank() - 1;
}

// An operand as a stack of matrices, with its attribute applied.
struct Factor {
  Expr matrices;
  bool flipped;
  bool column_major;
};

// A vector is a row on the left, and a column on the right.
Factor FactorOf(const Call& call, int index) {
  const Expr x = call[index];
  if (x.rank() == 1) return {ExpandDims(x, index), false, false};
  const bool flipped = call.Bool(index == 0 ? "transpose_a" : "transpose_b");
  return {flipped ? Flip(x) : x, flipped, flipped != IsColumnMajor(x)};
}

struct Product {
  Factor a;
  Factor b;
  Shape stack;   // [..., m, n]
  Shape result;  // Without the axes that vectors were given.
};

[[noreturn]] void RefuseMisfit(const Call& call, const Product& product, absl::string_view why) {
  Refuse("cannot multiply a: ", ToString(call[0]), product.a.flipped ? " (transposed)" : "",
         " by b: ", ToString(call[1]), product.b.flipped ? " (transposed)" : "", ". ", why);
}

Product CheckProduct(const Call& call) {
  if (call[0].rank() == 0 || call[1].rank() == 0) {
    RefuseMisfit(call, {}, "Each needs at least one axis; for a scalar, use multiply.");
  }
  Product product = {FactorOf(call, 0), FactorOf(call, 1)};
  const Expr a = product.a.matrices;
  const Expr b = product.b.matrices;
  if (a.dim(-1) != b.dim(-2)) {
    RefuseMisfit(call, product,
                 absl::StrCat("A row of a has ", a.dim(-1), " elements, but a column of b has ",
                              b.dim(-2), ".",
                              a.dim(-1) == b.dim(-1) && call[1].rank() > 1
                                  ? " They would fit with the other value of transpose_b."
                                  : ""));
  }
  const std::optional<Shape> batch = BroadcastShapes(BatchShape(a), BatchShape(b));
  if (!batch) {
    RefuseMisfit(call, product,
                 absl::StrCat("Their leading axes, ", flatgrad::ToString(BatchShape(a)), " and ",
                              flatgrad::ToString(BatchShape(b)), ", do not broadcast."));
  }
  product.stack = Joined(*batch, {a.dim(-2), b.dim(-1)});
  CheckShape(product.stack);
  product.result = *batch;
  if (call[0].rank() > 1) product.result.push_back(a.dim(-2));
  if (call[1].rank() > 1) product.result.push_back(b.dim(-1));
  return product;
}

Expr MatMulOp(const Call& call) {
  const Product product = CheckProduct(call);
  const Expr a = product.a.matrices;
  const Expr b = product.b.matrices;
  if (a.size() == 0 || b.size() == 0) return Full(a, {a.dtype(), product.result}, 0);
  if (b.dim(-1) == 1 && IsOneMatrix(a) && !IsOneMatrix(b)) {
    // One matrix times many columns is a single product, with the columns as its rows.
    return Reshape(MatMul(Flip(b), Flip(a)), product.result);
  }
  return Reshape(Emit(primitives::Product(), {a, b})[0], product.result);
}

// x [..., depth, p] with its `summed` leading axes made part of the depth.
Expr FoldIntoDepth(Expr x, const Ints& summed) {
  Ints order;
  Shape shape;
  int64_t depth = x.dim(-2);
  for (int axis = 0; axis < x.rank() - 2; ++axis) {
    if (std::ranges::count(summed, axis) > 0) {
      depth *= x.dim(axis);
    } else {
      order.push_back(axis);
      shape.push_back(x.dim(axis));
    }
  }
  order.insert(order.end(), summed.begin(), summed.end());
  order.insert(order.end(), {x.rank() - 2, x.rank() - 1});
  shape.insert(shape.end(), {depth, x.dim(-1)});
  return Reshape(Transpose(x, order), shape);
}

// x' y, summed over the leading axes along which a factor of shape `target` was broadcast. Where
// those can join the depth cheaply, it is one product, with no stack of results to sum.
Expr SummedProduct(Expr x, Expr y, const Shape& target) {
  const int rank = std::max(x.rank(), y.rank());
  const int missing = rank - static_cast<int>(target.size());
  Ints summed;
  for (int axis = 0; axis < rank - 2; ++axis) {
    if (axis < missing || target[axis - missing] == 1) summed.push_back(axis);
  }
  const auto sum = [&] { return SumTo(MatMul(Flip(x), y), target); };
  const auto stacked = [&](Expr side) {
    return std::ranges::any_of(summed,
                               [&](int64_t axis) { return WithRank(side, rank).dim(axis) > 1; });
  };
  if (!stacked(x) && !stacked(y)) return sum();
  const bool only_reshapes =
      summed.front() + std::ssize(summed) == rank - 2 && !IsColumnMajor(x) && !IsColumnMajor(y);
  if (!only_reshapes && x.dim(-2) > std::min(x.dim(-1), y.dim(-1))) return sum();
  return Reshape(MatMul(Flip(FoldIntoDepth(WithRank(x, rank), summed)),
                        FoldIntoDepth(WithRank(y, rank), summed)),
                 target);
}

// The gradient of `operand`, given that x' y is that of its factor. It is computed in the order in
// which the operand lies in memory, so that the transposes around it cancel.
Expr FactorGradient(Expr operand, const Factor& factor, Expr x, Expr y) {
  Shape target = factor.matrices.shape();
  if (factor.column_major) {
    std::swap(x, y);
    std::swap(target.end()[-1], target.end()[-2]);
  }
  const Expr gradient = SummedProduct(x, y, target);
  return Reshape(factor.column_major != factor.flipped ? Flip(gradient) : gradient,
                 operand.shape());
}

// For y = a b, da = upstream b' and db = a' upstream.
Exprs MatMulBp(const Backward& call) {
  const Product product = CheckProduct(call);
  if (call[0].size() == 0 || call[1].size() == 0) return {};
  const Expr upstream = Reshape(call.upstream(), product.stack);
  return {FactorGradient(call[0], product.a, Flip(upstream), Flip(product.b.matrices)),
          FactorGradient(call[1], product.b, product.a.matrices, upstream)};
}

Expr Scaled(Expr x, double factor) { return factor == 1 ? x : x * factor; }

Expr GemmOp(const Call& call) {
  Require(call[1].rank() == 2, "b must be a matrix, but is ", ToString(call[1]),
          ". For a vector or a stack of matrices, use matmul.");
  const Expr product =
      Apply("matmul", {call[0], call[1]},
            {{"transpose_a", call.Bool("transpose_a")}, {"transpose_b", call.Bool("transpose_b")}});
  const Expr c = call[2];
  if (c && BroadcastShapes(c.shape(), product.shape()) != product.shape()) {
    Refuse("cannot broadcast c: ", ToString(c), " to the product, which is ", ToString(product),
           ".");
  }
  const double alpha = call.Float("alpha");
  const double beta = call.Float("beta");
  const bool whole = std::trunc(alpha) == alpha && std::trunc(beta) == beta;
  const DType dtype = IsFloat(product.dtype()) || whole ? product.dtype() : kFloat64;
  Expr y = Scaled(Cast(product, dtype), alpha);
  if (c && beta != 0) y = y + Scaled(Cast(c, dtype), beta);
  return Cast(y, product.dtype());
}

}  // namespace

void AddMatmulOps(OpRegistry& registry) {
  registry.Add({
      .name = "matmul",
      .synonyms = {"mmul"},
      .doc = "Multiplies matrices as NumPy does: a vector is a row on the left and a column on "
             "the right, and leading axes broadcast. The attributes swap an operand's last two "
             "axes first, and do nothing to a vector.",
      .kind = OpKind::kLayer,
      .inputs = {Weight("a", Port::kLeftFactor), Weight("b", Port::kRightFactor)},
      .attrs = {{"transpose_a", false}, {"transpose_b", false}},
      .dtypes = kNumbers,
      .expand = MatMulOp,
      .bp = MatMulBp,
      .samples = {("[2,3]{1,2,3,4,5,6} [3,2]{1,0,2,1,0,3} -> [2,2]{5,11,14,23} "
                   "<- [2,3]{1,3,3,1,3,3} [3,2]{5,5,7,7,9,9}"),
                  "[3]{1,2,3} [3]{4,5,6} -> []{32} <- [3]{4,5,6} [3]{1,2,3}",
                  ("[2,2]{1,2,3,4} [2,2]{5,6,7,8} transpose_a=true transpose_b=true "
                   "-> [2,2]{23,31,34,46}"),
                  "int8[1,2]{100,100} int8[2,1]{2,1} -> int8[1,1]{44}",
                  "[2,0] [0,3] -> [2,3]{0,0,0,0,0,0}", "[0,4] [4,3]",
                  "[7,5] [19,5] transpose_b=true", "[5,7] [5,3] transpose_a=true", "[4] [2,4,3]",
                  "[2,3,4] [4]", "[2,3,4] [4,5]", "[2,4,3] [5,4] transpose_a=true transpose_b=true",
                  "[3,4] [2,4,2]", "[3,4] [2,4,1]", "[2,1,3,2] [3,2,4]", "[2,2,5,2] [2,1,2,3]"},
      .rejects = {{"[2,3] [4,3]", "A row of a has 3 elements, but a column of b has 4"},
                  {"[] [3]", "at least one axis"},
                  {"[2,2,3] [3,3,2]", "do not broadcast"}},
  });
  registry.Add({
      .name = "gemm",
      .doc = "Computes alpha * a b + beta * c for a matrix b, where the product and the "
             "transposes are matmul's. c broadcasts to the product, and is not read if beta is 0.",
      .kind = OpKind::kLayer,
      .inputs = {Weight("a", Port::kLeftFactor), Weight("b", Port::kRightFactor),
                 Optional(Weight("c"))},
      .attrs = {{"alpha", 1.0}, {"beta", 1.0}, {"transpose_a", false}, {"transpose_b", false}},
      .dtypes = kNumbers,
      .expand = GemmOp,
      .samples = {("[1,2]{1,2} [2,2]{1,2,3,4} [2]{1,2} alpha=2 beta=3 transpose_b=true "
                   "-> [1,2]{13,28}"),
                  "int32[1,1]{3} int32[1,1]{3} int32[]{3} alpha=0.5 beta=0.5 -> int32[1,1]{6}",
                  "[2]{1,2} [2,1]{3,4} []{1} transpose_a=true -> [1]{12}",
                  "[2,4,3] [4,5] [5] transpose_a=true", "[4,3] [4,5] transpose_a=true",
                  "[3,4] [4,5] [3,1] beta=0.5"},
      .rejects = {{"[2,3] [3]", "must be a matrix"}, {"[1,3] [3,2] [4,2]", "cannot broadcast c"}},
  });
}

}  // namespace flatgrad::ops
