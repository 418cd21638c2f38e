// Matrix products: small ones in tiles that end in their epilogue, and large ones by cuBLASLt.
#include "ops/primitives/product.h"

#include <cmath>
#include <cstring>

#include "absl/strings/substitute.h"
#include "backends/cuda/code/tiles.h"
#include "backends/cuda/libraries/cublas.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using ops::ElementOp;
using primitives::BatchOf;
using primitives::Product;

// The product of bfloat16 operands, in float32.
struct NarrowProduct {
  const char* name() const { return "matmul_bfloat16"; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return {{kFloat32, Product().Infer(inputs)[0].shape}};
  }
  double Flops(ops::TypeSpan inputs) const { return Product().Flops(inputs); }
  bool KeepsRowsApart(ops::TypeSpan inputs) const {
    return ElementCount(BatchOf(inputs[1].shape)) == 1;
  }
};

// With as few axes in the batch as will do. Against one matrix, those of `a` become rows if they
// can.
struct Geometry {
  Geometry(const Layout& a, const Layout& b)
      : m(a.shape.end()[-2]),
        n(b.shape.back()),
        k(a.shape.back()),
        a_row(a.strides.end()[-2]),
        a_step(a.strides.back()),
        b_step(b.strides.end()[-2]),
        b_column(b.strides.back()) {
    const Shape all = *BroadcastShapes(BatchOf(a.shape), BatchOf(b.shape));
    const auto strides_of = [&](const Layout& x) {
      return ops::BroadcastStrides(BatchOf(x.shape), BatchOf(x.strides), all);
    };
    const Ints of_a = strides_of(a);
    const Ints of_b = strides_of(b);
    for (size_t axis = all.size(); axis-- > 0;) {
      if (all[axis] == 1) continue;
      if (batch.empty() && of_b[axis] == 0 && (m == 1 || of_a[axis] == m * a_row)) {
        if (m == 1) a_row = of_a[axis];
        m *= all[axis];
      } else if (!batch.empty() && of_a[axis] == batch[0] * a_batch[0] &&
                 of_b[axis] == batch[0] * b_batch[0]) {
        batch[0] *= all[axis];
      } else {
        batch.insert(batch.begin(), all[axis]);
        a_batch.insert(a_batch.begin(), of_a[axis]);
        b_batch.insert(b_batch.begin(), of_b[axis]);
      }
    }
  }

  int64_t m, n, k;
  int64_t a_row, a_step, b_step, b_column;
  Ints batch, a_batch, b_batch;
};

// A matrix as cuBLASLt takes it, if it can. Its alignment is still open.
std::optional<ProductSpec::Operand> AsOperand(int64_t rows, int64_t row_stride, int64_t columns,
                                              int64_t column_stride, IntSpan batch_strides) {
  const int64_t batch_stride = batch_strides.empty() ? 0 : batch_strides[0];
  if (batch_strides.size() > 1 || batch_stride < 0) return std::nullopt;
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    return ProductSpec::Operand{false, rows == 1 ? columns : row_stride, batch_stride};
  }
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows)) {
    return ProductSpec::Operand{true, columns == 1 ? rows : column_stride, batch_stride};
  }
  return std::nullopt;
}

std::optional<ProductSpec::Operand> LeftOf(const Geometry& g) {
  return AsOperand(g.m, g.a_row, g.k, g.a_step, g.a_batch);
}
std::optional<ProductSpec::Operand> RightOf(const Geometry& g) {
  return AsOperand(g.k, g.b_step, g.n, g.b_column, g.b_batch);
}

// A tile spends as long on one row as on 16.
bool IsLarge(const Geometry& g, DType dtype, const Settings& settings) {
  constexpr int64_t kLeastSide = 16;
  const double flops = 2 * static_cast<double>(ElementCount(g.batch)) * static_cast<double>(g.k) *
                       static_cast<double>(std::max(g.m, kLeastSide) * std::max(g.n, kLeastSide));
  return IsFloat(dtype) && flops >= settings.Lowered(settings.library_product_flops, dtype);
}

// Dense, but with its matrices transposed if they are now.
Id DenseMatrices(Id x, const Rewriter& rewriter) {
  const Layout layout = rewriter.builder.LayoutOf(x);
  Ints order = Iota(std::ssize(layout.shape));
  if (layout.strides.end()[-2] == 1 && layout.strides.back() != 1)
    std::swap(order.end()[-2], order.back());
  return rewriter.Aligned(x, order);
}

Ids RewriteProduct(const Product& product, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  const auto geometry = [&] {
    return Geometry(builder.LayoutOf(inputs[0]), builder.LayoutOf(inputs[1]));
  };
  const DType dtype = builder.TypeOf(inputs[0]).dtype;
  const bool once = builder.IsConstant(inputs[0]) && builder.IsConstant(inputs[1]);
  if (once || !IsLarge(geometry(), dtype, rewriter.settings)) return builder.Add(product, inputs);
  const bool rounds = rewriter.settings.rounds_to_bfloat16(dtype);
  for (Id& input : inputs) input = rewriter.Cast(input, rounds ? kBFloat16 : dtype);
  const auto fits = [&] { return LeftOf(geometry()) && RightOf(geometry()); };
  for (Id& input : inputs) {
    const Layout x = builder.LayoutOf(input);
    const Ints batch_strides = ops::Coalesce(BatchOf(x.shape), BatchOf(x.strides)).strides;
    const bool is_plain = AsOperand(x.shape.end()[-2], x.strides.end()[-2], x.shape.back(),
                                    x.strides.back(), batch_strides)
                              .has_value();
    if (!is_plain && !fits()) input = DenseMatrices(input, rewriter);
  }
  // What is left is a batch that broadcasts along some of its axes.
  const Shape batch = *BroadcastShapes(BatchOf(builder.TypeOf(inputs[0]).shape),
                                       BatchOf(builder.TypeOf(inputs[1]).shape));
  for (Id& input : inputs) {
    const Shape& shape = builder.TypeOf(input).shape;
    if (fits() || ElementCount(BatchOf(shape)) == 1) continue;
    Shape whole = batch;
    whole.insert(whole.end(), shape.end() - 2, shape.end());
    input = DenseMatrices(builder.Broadcast(input, whole), rewriter);
  }
  return rounds ? builder.Add(NarrowProduct(), inputs) : builder.Add(product, inputs);
}

double NumberOf(const Term& term) {
  return Tensor::Borrow({term.dtype, {}}, &term.bits, nullptr).DoubleAt(0);
}

// Where an epilogue's operands lie, if cuBLASLt can do all of it: a scale, then a bias and an
// addend, then a ReLU, each of them optional, and one dense result.
class LibraryEpilogue {
 public:
  static std::optional<LibraryEpilogue> Of(const Region& region, const ProductSpec& plain) {
    LibraryEpilogue found(plain);
    int present = -1;
    for (int index = 0; index < std::ssize(region.terms); ++index) {
      const Term& term = region.terms[index];
      if (term.kind == Term::kLoad || term.kind == Term::kNumber) continue;
      if (term.kind != Term::kGiven && !found.Take(region, term, present)) return std::nullopt;
      present = index;
    }
    if (!found.result) return std::nullopt;
    return found;
  }

  ProductSpec spec;
  std::optional<Place> bias, addend, result;

 private:
  explicit LibraryEpilogue(const ProductSpec& plain) : spec(plain) {}

  bool Take(const Region& region, const Term& term, int present) {
    const Ints dense = DenseStrides(region.sizes);
    const auto is_aligned = [](const Term& each) { return each.place.Aligns(16, kUInt8); };
    if (result || std::ranges::count(term.operands, present) != 1) return false;
    if (term.kind == Term::kStore) {
      result = term.place;
      return term.strides == dense && is_aligned(term);
    }
    if (term.kind != Term::kElement || term.operands.size() != 2 || spec.relu) return false;
    const Term& other = region.terms[term.operands[term.operands[0] == present ? 1 : 0]];
    const auto op = static_cast<ElementOp>(term.code);
    if (other.kind == Term::kNumber) {
      spec.relu = op == ElementOp::kMaximum && other.bits == 0;
      if (spec.relu) return true;
      if (op != ElementOp::kMultiply || spec.scale != 1 || bias || addend) return false;
      spec.scale = NumberOf(other);
      return std::isnormal(spec.scale);  // With 0 it would skip the product, and any NaN in it.
    }
    if (op != ElementOp::kAdd || other.kind != Term::kLoad || !is_aligned(other)) return false;
    const bool is_dense = other.strides == dense;
    const bool is_row = region.sizes.back() == spec.n && other.strides.back() == 1 &&
                        std::ranges::count(other.strides, 0) == std::ssize(dense) - 1;
    std::optional<Place>& place = is_dense ? addend : bias;
    if (place || (!is_dense && !is_row)) return false;
    place = other.place;
    (is_dense ? spec.addend : spec.bias) = true;
    return true;
  }
};

bool AddLibraryCall(const Geometry& g, Emission& emission) {
  const auto left = LeftOf(g);
  const auto right = RightOf(g);
  if (!left || !right) return false;
  const DType dtype = emission.input(0).dtype;
  ProductSpec spec = {dtype,
                      emission.output(0).dtype,
                      emission.settings().rounds_to_tf32(dtype),
                      ElementCount(g.batch),
                      g.m,
                      g.n,
                      g.k,
                      *left,
                      *right};
  std::vector<Touch> touches;
  for (ProductSpec::Operand* operand : {&spec.a, &spec.b}) {
    const Place place = emission.Input(touches.size()).value();
    touches.push_back({place, true, false});
    operand->alignment = 1 << std::countr_zero(
                             static_cast<uint64_t>(place.offset_bytes | Device::kOperandAlignment));
  }
  const Gpu& gpu = *emission.settings().gpu;
  const auto ending = LibraryEpilogue::Of(emission.epilogue(), spec);
  std::optional<LibraryPlan> plan = ending ? PlanProduct(gpu, ending->spec) : std::nullopt;
  if (plan && ending) {
    emission.SkipEpilogue();
    touches.push_back({ending->result.value(), false, true});
    for (const std::optional<Place>& place : {ending->bias, ending->addend}) {
      if (place) touches.push_back({*place, true, false});
    }
  } else {
    plan = PlanProduct(gpu, spec);
    if (!plan) return false;
    touches.push_back({emission.Output(0), false, true});
  }
  emission.Add(*plan, std::move(touches));
  return true;
}

template <typename P>
void LowerProduct(const P& /*product*/, Emission& emission) {
  const Geometry g(emission.input(0), emission.input(1));
  const DType dtype = emission.input(0).dtype;
  if ((dtype == kBFloat16 || IsLarge(g, dtype, emission.settings())) && AddLibraryCall(g, emission))
    return;
  const Tiles tiles({SummedAs(dtype), ElementCount(g.batch), g.m, g.n, g.k});
  tiles.AddTo(emission, g.n % 4 == 0 ? 4 : 1, [&](PieceWriter& writer) {
    const std::string coordinates =
        Coordinates(writer, "tile.matrix", g.batch, Iota(std::ssize(g.batch)));
    return absl::Substitute(
        "$0const auto left = $1;\nconst auto right = $2;\n"
        "const auto place = [&](Index row, Index column) { return (tile.matrix * tiling.rows + "
        "row) * tiling.columns + column; };\n",
        coordinates,
        MatrixText{emission.Input(0).value(), dtype, g.m, g.a_row, g.k, g.a_step, g.a_batch}.Write(
            writer),
        MatrixText{emission.Input(1).value(), dtype, g.n, g.b_column, g.k, g.b_step, g.b_batch}
            .Write(writer));
  });
}

}  // namespace

void AddProductLowerings(Lowerings& lowerings) {
  lowerings.Add<Product>({.rewrite = RewriteProduct, .lower = LowerProduct<Product>});
  lowerings.Add<NarrowProduct>({.lower = LowerProduct<NarrowProduct>});
}

}  // namespace flatgrad::cuda
