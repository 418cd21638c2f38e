// Resizing one axis, by a sparse matrix of weights that the host lists.
#include "ops/primitives/resample.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

// x [batch, outer, size, inner], starts, sources, weights -> each line times the matrix whose row i
// has the entries from starts[i] to starts[i + 1].
struct SparseLines {
  const char* name() const { return "resample"; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return {{inputs[0].dtype, primitives::WithSize(inputs[0].shape, 2, inputs[1].size() - 1)}};
  }
};

Ids Rewrite(const primitives::Resample& resample, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  const primitives::ResizedAxis& axis = resample.axis;
  std::vector<std::vector<std::pair<int64_t, double>>> rows(resample.transposed ? axis.from
                                                                                : axis.to);
  for (int64_t index = 0; index < axis.to; ++index) {
    ForEachSource(resample.how, axis, index, [&](int64_t source, double weight) {
      rows[resample.transposed ? source : index].emplace_back(resample.transposed ? index : source,
                                                              weight);
    });
  }
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> sources;
  std::vector<double> weights;
  for (const auto& row : rows) {
    for (const auto& [source, weight] : row) {
      sources.push_back(source);
      weights.push_back(weight);
    }
    starts.push_back(std::ssize(sources));
  }
  const auto listed = [&](IntSpan values) {
    return builder.Constant(Tensor::FromInts({kInt64, {std::ssize(values)}}, values));
  };
  return builder.Add(SparseLines(),
                     {builder.Dense(inputs[0]), listed(starts), listed(sources),
                      builder.Constant(Tensor::FromDoubles(
                          {builder.TypeOf(inputs[0]).dtype, {std::ssize(weights)}}, weights))});
}

constexpr char kMultiply[] = R"(
const Index within = $0.Peel(at), row = $1.Peel(at);
Pack<$2, 1> sum = {};
for (Index entry = $3[row], end = $3[row + 1]; entry < end; ++entry) {
  sum.at[0] += $4[entry] * $5[(at * $6 + Index($7[entry])) * $0.value + within];
}
return sum;)";

void Lower(const SparseLines& /*lines*/, Emission& emission) {
  const Layout& x = emission.input(0);
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::Substitute(
        kMultiply, writer.By(x.shape[3]), writer.By(emission.output(0).shape[2]), TypeName(x.dtype),
        emission.Reads(writer, 1), emission.Reads(writer, 3), emission.Reads(writer, 0),
        writer.Size(x.shape[2]), emission.Reads(writer, 2));
  });
}

}  // namespace

void AddResampleLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Resample>({.rewrite = Rewrite});
  lowerings.Add<SparseLines>({.lower = Lower});
}

}  // namespace flatgrad::cuda
