// A loss that an exporter divides by the batch's size, which it has written as a constant.
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

// (the sum of the cross-entropies + 0.5 * the sum of the squared logits) / samples.
Graph TwoSumsOverTheSamples(int64_t batch) {
  Graph g = Network{.batch = batch}.Build();
  g.nodes.back().attrs.Set("reduction", "sum");
  const auto number = [&](double value) {
    return g.AppendLeaf(LeafKind::kConstant, "number", Tensor::Scalar(kFloat64, value));
  };
  const ValueId squares = g.Append("reduce_sqnorm", {g.Find("logits")}, "squares");
  const ValueId total = g.Append(
      "subtract", {g.losses[0], g.Append("multiply", {number(-0.5), squares}, "half")}, "total");
  const ValueId samples = batch == kAnySize ? g.Append("size", {g.Find("labels")}, "samples")
                                            : number(static_cast<double>(batch));
  g.losses = {g.Append("divide", {total, samples}, "mean")};
  return g;
}

TEST(BakedMeans, TrainAsTheyDoWithAFreeBatch) {
  const TrainOptions options = {.batch = 7, .optimizer = {"sgd", 0.05}};
  const NamedTensors data = Network().Data(24);
  const NamedTensors free = Training(TwoSumsOverTheSamples(kAnySize), data).WeightsAfter(options);
  for (const int64_t batch : {1, 4, 20}) {
    ExpectNear(Training(TwoSumsOverTheSamples(batch), data).WeightsAfter(options), free, 1e-12);
  }
}

}  // namespace
}  // namespace flatgrad::runtime
