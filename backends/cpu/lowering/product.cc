// Matrix products of floats. A constant right operand is packed by a step of its own, which runs
// once.
#include "ops/primitives/product.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/lowering/convolution.h"
#include "backends/cpu/lowering/lowerings.h"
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

kernels::Steps MatrixSteps(const Layout& x) { return {x.strides.end()[-2], x.strides.back()}; }

// Without a `b`, it is packed.
Kernel ProductKernel(const Layout& a, const Layout* b, const Shape& result) {
  GemmShape shape = {.m = result.end()[-2], .n = result.back(), .k = a.shape.back()};
  shape.a = MatrixSteps(a);
  shape.b_packed = b == nullptr;
  if (b != nullptr) shape.b = MatrixSteps(*b);
  for (size_t from_end = result.size(); from_end > 2; --from_end) {
    shape.batch.push_back({result[result.size() - from_end], BatchStep(a, from_end),
                           b != nullptr ? BatchStep(*b, from_end) : 0});
  }
  return primitives::VisitFloat(a.dtype, [&]<typename T>(T) {
    const kernels::Gemm<T> gemm(std::move(shape));
    const auto run = [gemm](const KernelCall& call) {
      gemm.Run(call.input<T>(0), call.input<T>(1), call.output<T>(0), call.scratch, call.workers,
               call.epilogue);
    };
    return Kernel{run, gemm.needs()};
  });
}

Kernel LowerProduct(const Product& /*product*/, const KernelSpec& spec) {
  return ProductKernel(spec.inputs[0], &spec.inputs[1], spec.outputs[0].shape);
}

const kernels::GemmGeometry& GeometryOf(DType dtype) {
  if (dtype == kFloat32) return kernels::FindGemmBlocks<float>();
  return kernels::FindGemmBlocks<double>();
}

struct PackMatrix {
  const char* name() const { return "pack_matrix"; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    const TensorType& b = inputs[0];
    return {{b.dtype, {GeometryOf(b.dtype).PackedElements(b.shape.end()[-2], b.shape.back())}}};
  }
};

Kernel LowerPacking(const PackMatrix& /*packing*/, const KernelSpec& spec) {
  const auto run = [b = spec.inputs[0]](const KernelCall& call) {
    primitives::VisitFloat(b.dtype, [&]<typename T>(T) {
      kernels::PackRight<T>({call.input<T>(0), MatrixSteps(b)}, b.shape.end()[-2], b.shape.back(),
                            call.output<T>(0), call.workers);
    });
  };
  return {run, {.splits = true}};
}

// a times the packed form of a matrix of this type.
struct PackedProduct {
  TensorType b;

  const char* name() const { return "packed_matmul"; }
  Attrs Parameters() const { return {{"b", b.shape}}; }
  ops::Types Infer(ops::TypeSpan inputs) const { return Product().Infer({inputs[0], b}); }
  double Flops(ops::TypeSpan inputs) const { return Product().Flops({inputs[0], b}); }
};

Kernel LowerPackedProduct(const PackedProduct& /*product*/, const KernelSpec& spec) {
  return ProductKernel(spec.inputs[0], nullptr, spec.outputs[0].shape);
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

Ids RewriteProduct(const Product& product, Ids inputs, ProgramBuilder& builder) {
  if constexpr (Keeps("ops/primitives/convolution.h")) {
    if (const auto skipping = AsRectifiedConvolution(inputs[0], inputs[1], builder))
      return {*skipping};
  }
  const Layout a = builder.LayoutOf(inputs[0]);
  const Layout b = builder.LayoutOf(inputs[1]);
  if (ElementCount(primitives::BatchOf(b.shape)) > 1) return builder.Add(product, inputs);
  const int64_t k = a.shape.back();
  const int64_t n = b.shape.back();
  const bool by_columns = ops::MemoryOrder(b.strides).back() != std::ssize(b.shape) - 1;
  const kernels::Steps b_steps = {by_columns ? 1 : n, by_columns ? k : 1};
  const bool packs =
      builder.IsConstant(inputs[1]) && !builder.IsConstant(inputs[0]) &&
      kernels::PrepackingPays({a.size() / k, n, k, {k, 1}, b_steps}, GeometryOf(b.dtype));
  if (packs) inputs[1] = builder.Add(PackMatrix(), {inputs[1]})[0];
  if (!ReadsInPlace(a)) inputs[0] = builder.Dense(inputs[0]);
  return packs ? builder.Add(PackedProduct{b}, inputs) : builder.Add(product, inputs);
}

}  // namespace

void AddProductLowerings(Lowerings& lowerings) {
  lowerings.Add<Product>({.takes = IsFloat, .rewrite = RewriteProduct, .lower = LowerProduct});
  lowerings.Add<PackMatrix>({.lower = LowerPacking});
  lowerings.Add<PackedProduct>({.lower = LowerPackedProduct});
}

}  // namespace flatgrad::cpu
