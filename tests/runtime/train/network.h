// A small classifier and its data, for the tests of training.
#pragma once

#include <functional>

#include "base/random.h"
#include "graph/graph_builder.h"
#include "io/runs/run_files.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/data/trials.h"
#include "runtime/train/train.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/feed.h"
#include "tests/graph/helpers.h"

namespace flatgrad::runtime {

inline Tensor Random(DType dtype, Shape shape, uint64_t key, double bound = 1) {
  Tensor tensor = Tensor::Zeros({dtype, std::move(shape)});
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.Set(i, (2 * RandomUnit(key, i) - 1) * bound);
  return tensor;
}

// logits = between(tanh(x w1 + b1)) w2 + b2, with a stored cross-entropy if `has_loss`.
struct Network {
  DType dtype = kFloat64;
  int64_t features = 5;
  int64_t hidden = 7;
  int64_t classes = 3;
  int64_t batch = kAnySize;
  bool has_loss = true;
  std::function<std::string(GraphBuilder&, const std::string&)> between;

  Graph Build() const {
    GraphBuilder builder;
    builder.Input("x", dtype, Shape{batch, features});
    builder.Parameter("w1", Random(dtype, {features, hidden}, 1, 0.5));
    builder.Parameter("b1", Random(dtype, {hidden}, 2, 0.5));
    builder.Parameter("w2", Random(dtype, {hidden, classes}, 3, 0.5));
    builder.Parameter("b2", Random(dtype, {classes}, 4, 0.5));
    std::string h = builder.Apply("tanh", {builder.Apply("gemm", {"x", "w1", "b1"})});
    if (between) h = between(builder, h);
    builder.Output(builder.Apply("add", {builder.Apply("matmul", {h, "w2"}), "b2"}, "logits"));
    if (has_loss) {
      builder.Input("labels", kInt64, Shape{batch});
      builder.Loss(builder.Apply("softmax_cross_entropy", {"logits", "labels"}, "loss"));
    }
    return ValueOrFail(std::move(builder).Build());
  }

  NamedTensors Data(int64_t samples) const {
    Tensor labels = Tensor::Zeros({kUInt8, {samples}});
    for (int64_t i = 0; i < samples; ++i) labels.Set(i, RandomBits(6, i) % classes);
    return {{"x", Random(dtype, {samples, features}, 5)}, {"labels", labels}};
  }
};

// `validation` may be empty.
inline absl::StatusOr<TrainOutcome> TrainOn(const Graph& graph, const NamedTensors& data,
                                            const NamedTensors& validation,
                                            const TrainOptions& options,
                                            const RunPaths& paths = {}) {
  return Guarded([&] {
    const std::vector<ValueId> losses = ChooseLosses(graph, options.losses);
    std::optional<Dataset> held_out;
    if (!validation.empty())
      held_out.emplace(graph, losses, validation, nullptr, TrialsFor(options));
    RunFiles records(paths, options.peers);
    return OrRefuse(Train(graph, Dataset(graph, losses, data, nullptr, TrialsFor(options)),
                          held_out ? &*held_out : nullptr, options, records));
  });
}

// Runs of all of a graph's parameters on its stored loss.
struct Training {
  Training(Graph model, NamedTensors arrays) : graph(std::move(model)), data(std::move(arrays)) {}

  absl::StatusOr<TrainOutcome> Try(TrainOptions options, const NamedTensors& validation = {}) {
    options.on_warning = [&](const std::string& warning) { warnings.push_back(warning); };
    options.on_start = [&](const TrainStart& given) { start = given; };
    return TrainOn(graph, data, validation, options, paths);
  }
  NamedTensors WeightsAfter(const TrainOptions& options) {
    return WeightsOf(ValueOrFail(Try(options)).graph);
  }
  // Of the first weights.
  double Accuracy() {
    return ValueOrFail(Try({.optimizer = {.rate = 0}}, data)).epochs[0].accuracy.value();
  }

  Graph graph;
  NamedTensors data;
  RunPaths paths;
  Warnings warnings;
  TrainStart start;
};

inline void ExpectNear(const NamedTensors& got, const NamedTensors& wanted, double tolerance) {
  ASSERT_EQ(got.size(), wanted.size());
  for (const auto& [name, tensor] : wanted) {
    EXPECT_THAT(got.at(name).ToDoubles(),
                ::testing::Pointwise(::testing::DoubleNear(tolerance), tensor.ToDoubles()))
        << name;
  }
}

}  // namespace flatgrad::runtime
