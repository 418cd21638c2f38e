// The matrix product, and the affine layer that ONNX calls Gemm.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/kernels/gemm.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {
namespace {

using kernels::GemmShape;

// The primitives take a [..., m, k] and b [..., k, n], whose leading axes broadcast.

// The step of an operand along the result's axis that lies `from_end` before its end.
int64_t BatchStep(const Layout& x, size_t from_end) {
  if (from_end > x.shape.size()) return 0;
  const size_t axis = x.shape.size() - from_end;
  return x.shape[axis] == 1 ? 0 : x.strides[axis];
}

kernels::Steps MatrixSteps(const Layout& x) { return {x.strides.end()[-2], x.strides.back()}; }

// Without a `b`, it is packed.
GemmShape ShapeOf(const Layout& a, const Layout* b, const Shape& result) {
  GemmShape shape = {.m = result.end()[-2], .n = result.back(), .k = a.shape.back()};
  shape.a = MatrixSteps(a);
  shape.b_packed = b == nullptr;
  if (b != nullptr) shape.b = MatrixSteps(*b);
  for (size_t from_end = result.size(); from_end > 2; --from_end) {
    shape.batch.push_back({result[result.size() - from_end], BatchStep(a, from_end),
                           b != nullptr ? BatchStep(*b, from_end) : 0});
  }
  return shape;
}

// Plain loops with wide sums: the kernel for integers, which wrap, and the oracle for floats.
template <typename T, typename Wide>
void PlainProduct(const GemmShape& shape, const std::byte* a_bytes, const std::byte* b_bytes,
                  std::byte* c_bytes) {
  constexpr int64_t kColumns = 128;
  int64_t rows = shape.m;
  for (const kernels::GemmBatchAxis& axis : shape.batch) rows *= axis.count;
  for (int64_t row = 0; row < rows; ++row) {
    const T* a = reinterpret_cast<const T*>(a_bytes) + row % shape.m * shape.a.row;
    const T* b = reinterpret_cast<const T*>(b_bytes);
    int64_t rest = row / shape.m;
    for (auto axis = shape.batch.rbegin(); axis != shape.batch.rend(); ++axis) {
      a += rest % axis->count * axis->a_step;
      b += rest % axis->count * axis->b_step;
      rest /= axis->count;
    }
    for (int64_t first = 0; first < shape.n; first += kColumns) {
      const int64_t count = std::min(kColumns, shape.n - first);
      Wide sums[kColumns];
      std::fill_n(sums, count, 0);
      for (int64_t k = 0; k < shape.k; ++k) {
        const Wide left = a[k * shape.a.column];
        const T* right = b + k * shape.b.row + first * shape.b.column;
        for (int64_t j = 0; j < count; ++j) sums[j] += left * right[j * shape.b.column];
      }
      T* c = reinterpret_cast<T*>(c_bytes) + row * shape.n + first;
      for (int64_t j = 0; j < count; ++j) c[j] = static_cast<T>(sums[j]);
    }
  }
}

// Signed and unsigned integers wrap to the same bits.
auto PlainProductOf(DType dtype) {
  if (dtype == kFloat32) return PlainProduct<float, double>;
  if (dtype == kFloat64) return PlainProduct<double, double>;
  if (SizeOf(dtype) == 1) return PlainProduct<uint8_t, uint64_t>;
  if (SizeOf(dtype) == 2) return PlainProduct<uint16_t, uint64_t>;
  return SizeOf(dtype) == 4 ? PlainProduct<uint32_t, uint64_t> : PlainProduct<uint64_t, uint64_t>;
}

Layout DenseLayout(const TensorType& type) {
  return {type.dtype, type.shape, DenseStrides(type.shape)};
}

void ReferenceProduct(absl::Span<const Tensor> inputs, const Attrs& /*attrs*/,
                      absl::Span<Tensor> outputs) {
  const Layout b = DenseLayout(inputs[1].type());
  PlainProductOf(b.dtype)(ShapeOf(DenseLayout(inputs[0].type()), &b, outputs[0].shape()),
                          inputs[0].data(), inputs[1].data(), outputs[0].mutable_data());
}

template <typename T>
Kernel FloatKernel(GemmShape shape) {
  const kernels::Gemm<T> gemm(std::move(shape));
  return {.run =
              [gemm](const KernelCall& call) {
                gemm.Run(call.input<T>(0), call.input<T>(1), call.output<T>(0), call.scratch,
                         call.workers, call.epilogue);
              },
          .scratch_bytes = gemm.scratch_bytes(),
          .thread_scratch_bytes = gemm.thread_scratch_bytes(),
          .flops = gemm.flops(),
          .splits = gemm.splits(),
          .epilogue_parts = gemm.epilogue_parts()};
}

Kernel ProductKernel(const TensorType& result, GemmShape shape) {
  if (result.dtype == kFloat32) return FloatKernel<float>(std::move(shape));
  if (result.dtype == kFloat64) return FloatKernel<double>(std::move(shape));
  const double flops = 2 * static_cast<double>(result.size()) * static_cast<double>(shape.k);
  return {.run =
              [product = PlainProductOf(result.dtype), shape](const KernelCall& call) {
                product(shape, call.inputs[0], call.inputs[1], call.outputs[0]);
              },
          .flops = flops};
}

// Against one matrix, a's leading axes become rows. If its strides keep them apart, b would be
// packed again for each short run of rows, and copying a is cheaper.
bool ReadsInPlace(int index, const Layout& layout, const Attrs& attrs) {
  constexpr int64_t kEnoughRows = 128;
  if (index != 0 || !attrs.at("one_matrix").AsBool()) return true;
  int64_t rows = 1;
  int64_t row_step = 0;
  for (size_t axis = layout.shape.size() - 1; axis-- > 0;) {
    if (layout.shape[axis] == 1) continue;
    if (rows == 1) row_step = layout.strides[axis];
    if (layout.strides[axis] != rows * row_step) return rows >= kEnoughRows;
    rows *= layout.shape[axis];
  }
  return true;
}

constexpr Primitive kProduct = {
    .name = "matmul",
    .make_kernel =
        [](const KernelSpec& spec) {
          return ProductKernel(spec.outputs[0],
                               ShapeOf(spec.inputs[0], &spec.inputs[1], spec.outputs[0].shape));
        },
    .takes_layout = ReadsInPlace,
    .reference = ReferenceProduct,
};

constexpr Primitive kPackedProduct = {
    .name = "packed_matmul",
    .make_kernel =
        [](const KernelSpec& spec) {
          return ProductKernel(spec.outputs[0],
                               ShapeOf(spec.inputs[0], nullptr, spec.outputs[0].shape));
        },
    .takes_layout = [](int index, const Layout& layout,
                       const Attrs& attrs) { return index == 0 && ReadsInPlace(0, layout, attrs); },
};

template <typename T>
Kernel PackingKernel(const Layout& b) {
  return {
      .run =
          [steps = MatrixSteps(b), k = b.shape.end()[-2],
           n = b.shape.back()](const KernelCall& call) {
            kernels::PackRight<T>({call.input<T>(0), steps}, k, n, call.output<T>(0), call.workers);
          },
      .splits = true};
}

constexpr Primitive kPackRight = {
    .name = "pack_matrix",
    .make_kernel =
        [](const KernelSpec& spec) {
          const Layout& b = spec.inputs[0];
          return b.dtype == kFloat32 ? PackingKernel<float>(b) : PackingKernel<double>(b);
        },
    .takes_layout = [](int, const Layout&, const Attrs&) { return true; },
};

Expr Flip(Expr x) { return SwapAxes(x, -1, -2); }

IntSpan BatchShape(Expr x) { return IntSpan(x.shape()).first(x.rank() - 2); }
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
  TensorType stack;  // [..., m, n]
  Shape result;      // Without the axes that vectors were given.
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
  product.stack = {a.dtype(), *batch};
  product.stack.shape.insert(product.stack.shape.end(), {a.dim(-2), b.dim(-1)});
  CheckShape(product.stack.shape);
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
  const Attrs attrs = {{"one_matrix", IsOneMatrix(b)}};
  return Reshape(Emit(kProduct, {a, b}, {product.stack}, attrs)[0], product.result);
}

// A constant b is packed by a step of its own, which the compiler runs once.
Exprs MatMulByConstant(const Call& call) {
  if (!IsFloat(call[1].dtype()) || !call[1].IsConstant() || call[0].IsConstant()) return {};
  const Product product = CheckProduct(call);
  const Expr a = product.a.matrices;
  const Expr b = product.b.matrices;
  if (a.size() == 0 || b.size() == 0 || !IsOneMatrix(b)) return {};
  const int64_t k = b.dim(-2);
  const int64_t n = b.dim(-1);
  const kernels::GemmGeometry* geometry = &kernels::FindGemmBlocks<float>();
  if (b.dtype() == kFloat64) geometry = &kernels::FindGemmBlocks<double>();
  const kernels::Steps b_steps = {product.b.column_major ? 1 : n, product.b.column_major ? k : 1};
  if (!kernels::PrepackingPays({a.size() / k, n, k, {k, 1}, b_steps}, *geometry)) return {};
  const TensorType packed_type = {b.dtype(), {geometry->PackedElements(k, n)}};
  const Expr packed = Emit(kPackRight, {b}, {packed_type})[0];
  const Expr y = Emit(kPackedProduct, {a, packed}, {product.stack}, {{"one_matrix", true}})[0];
  return {Reshape(y, product.result)};
}

Expr WithRank(Expr x, int rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return Reshape(x, shape);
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
  const Expr upstream = Reshape(call.upstream(), product.stack.shape);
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
      .fast = MatMulByConstant,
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
