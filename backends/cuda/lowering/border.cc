// Borders that repeat an array's own elements, as reads at positions that the host lists.
#include "ops/primitives/border.h"

#include "backends/cuda/lowering/lowerings.h"
#include "ops/primitives/indexed.h"

namespace flatgrad::cuda {
namespace {

Ids Rewrite(const primitives::AddBorder& border, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  Id x = inputs[0];
  for (const auto& [axis, before, after] :
       {std::tuple(1, border.top, border.bottom), {2, border.left, border.right}}) {
    if (before == 0 && after == 0) continue;
    const Shape shape = builder.TypeOf(x).shape;
    Ints sources(before + shape[axis] + after);
    for (int64_t at = 0; at < std::ssize(sources); ++at)
      sources[at] = PaddingSource(border.mode, at - before, shape[axis]);
    const Shape table = {1, ElementCount(IntSpan(shape).first(axis)), shape[axis],
                         ElementCount(IntSpan(shape).subspan(axis + 1))};
    const Id listed =
        builder.Constant(Tensor::FromInts({kInt64, {1, 1, std::ssize(sources), 1}}, sources));
    x = builder.Reshape(builder.Apply(ops::Primitive::Of(primitives::Take()),
                                      {builder.Reshape(x, table), listed})[0],
                        primitives::WithSize(shape, axis, std::ssize(sources)));
  }
  return {x};
}

}  // namespace

void AddBorderLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::AddBorder>({.rewrite = Rewrite});
}

}  // namespace flatgrad::cuda
