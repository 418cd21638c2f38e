// Matrix products of floats. A right operand that is constant, or is held in fewer bits, is laid
// out by a step of its own (right_operand.h).
#include "ops/primitives/product.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/lowering/convolution.h"
#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/lowering/right_operand.h"
#include "graph/trimming.h"

namespace flatgrad::cpu {
namespace {

using kernels::GemmShape;
using primitives::Product;

// The step of an operand along the result's axis that lies `from_end` before its end.
int64_t BatchStep(const Layout& x, size_t from_end) {
  if (from_end > x.shape.size()) return 0;
  const size_t axis = x.shape.size() - from_end;
  return x.shape[axis] == 1 ? 0 : x.strides[axis];
}

// A product as the CPU does it.
struct CpuProduct {
  bool rounds;               // See GemmShape.
  std::optional<LaidOut> b;  // If the second operand is no plain matrix.

  const char* name() const { return b ? b->name() : "matmul"; }
  Attrs Parameters() const {
    Attrs parameters = b ? b->Parameters() : Attrs();
    if (rounds) parameters.Set("rounds", true);
    return parameters;
  }
  ops::Types Operands(ops::TypeSpan inputs) const { return {inputs[0], b ? b->type : inputs[1]}; }
  ops::Types Infer(ops::TypeSpan inputs) const { return Product().Infer(Operands(inputs)); }
  bool KeepsRowsApart(ops::TypeSpan inputs) const {
    return ElementCount(primitives::BatchOf(Operands(inputs)[1].shape)) == 1;
  }
  double Flops(ops::TypeSpan inputs) const { return Product().Flops(Operands(inputs)); }
};

Kernel LowerProduct(const CpuProduct& product, const KernelSpec& spec) {
  const Layout& a = spec.inputs[0];
  const Layout& b = spec.inputs[1];
  const Shape& result = spec.outputs[0].shape;
  GemmShape shape = {.m = result.end()[-2], .n = result.back(), .k = a.shape.back()};
  shape.a = MatrixSteps(a);
  shape.rounds = product.rounds;
  if (product.b) {
    shape.b_packed = !product.b->coding;
    shape.b_coding = product.b->coding;
    shape.b_transposed = product.b->transposed;
    shape.rounds_to_bytes = product.b->meets_bytes;
  } else {
    shape.b = MatrixSteps(b);
  }
  for (size_t from_end = result.size(); from_end > 2; --from_end) {
    shape.batch.push_back({result[result.size() - from_end], BatchStep(a, from_end),
                           product.b ? 0 : BatchStep(b, from_end)});
  }
  return primitives::VisitFloat(a.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 8 && !Keeps(kFloat64))
      RefuseLeftOut("the product in float64", "float64");
    const kernels::Gemm<T> gemm(std::move(shape));
    const auto run = [gemm](const KernelCall& call) {
      gemm.Run(call.input<T>(0), call.input<T>(1), call.output<T>(0), call.scratch, call.workers,
               call.epilogue);
    };
    return Kernel{run, gemm.needs()};
  });
}

// Against one matrix, a's leading axes become rows. If its strides keep them apart, b would be
// packed again for each short run of rows, and copying a is cheaper.
bool ReadsInPlace(const Layout& a) {
  constexpr int64_t kEnoughRows = 128;
  int64_t rows = 1;
  int64_t row_step = 0;
  for (size_t axis = a.shape.size() - 1; axis-- > 0;) {
    if (a.shape[axis] == 1) continue;
    if (rows == 1) row_step = a.strides[axis];
    if (a.strides[axis] != rows * row_step) return rows >= kEnoughRows;
    rows *= a.shape[axis];
  }
  return true;
}

Ids RewriteProduct(const Product& /*product*/, Ids inputs, ProgramBuilder& builder) {
  const Layout a = builder.LayoutOf(inputs[0]);
  const bool one_matrix = ElementCount(primitives::BatchOf(builder.TypeOf(inputs[1]).shape)) == 1;
  const int64_t rows = a.size() / std::max<int64_t>(a.shape.back(), 1);
  // A product of constants is computed once, so nothing is gained by rounding or laying out.
  const bool once = builder.IsConstant(inputs[0]) && builder.IsConstant(inputs[1]);
  CpuProduct product = {a.dtype == kFloat32 && builder.precision() == kBFloat16 && !once};
  if (one_matrix && !once) product.b = LayOutNarrow(inputs[1], rows, builder);
  if (!product.b) {
    if constexpr (Keeps("ops/primitives/convolution.h")) {
      if (const auto pointwise = AsPointwiseConvolution(inputs[0], inputs[1], builder))
        return {*pointwise};
    }
    if (one_matrix && !once) product.b = LayOutConstant(inputs[1], rows, builder);
  }
  if (one_matrix && !ReadsInPlace(a)) inputs[0] = builder.Dense(inputs[0]);
  return builder.Add(std::move(product), inputs);
}

}  // namespace

void AddProductLowerings(Lowerings& lowerings) {
  lowerings.Add<Product>({.takes = IsFloat, .rewrite = RewriteProduct});
  lowerings.Add<CpuProduct>({.lower = LowerProduct});
}

}  // namespace flatgrad::cpu
