#include "runtime/train/tuning/head_fit.h"

#include <cmath>
#include <cstring>

#include "runtime/train/data/trials.h"
#include "runtime/train/step/learning_rate.h"
#include "runtime/train/step/trainer.h"
#include "runtime/train/tuning/learnt_weights.h"
#include "runtime/transform/training/probes.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// From 10 to 300 steps, the held-out accuracy of five pretrained models stayed within a few points.
constexpr int64_t kSteps = 60;
constexpr int64_t kMostSamples = 2048;
constexpr int64_t kMostFeatureBytes = int64_t{64} << 20;

// Of the first samples. Nothing if they are not in rows, or if the run is cancelled.
Tensor FeaturesOf(const ForwardPass& pass, ValueId features, const Dataset& data, int64_t chunk,
                  const TrainOptions& options) {
  const Evaluator::Trial body = TrialsFor(options)
                                    .Within(options.memory_limit, *options.backend)
                                    .Prepare(pass.inference, {features});
  Tensor all;
  for (int64_t first = 0; !all || first < all.shape()[0]; first += chunk) {
    if (options.cancelled != nullptr && *options.cancelled) return {};
    const Tensor part = body(ChunkOf(pass, data, first, chunk))[0];
    if (part.rank() < 2 || part.shape()[0] != chunk || part.size() == 0) return {};
    const int64_t bytes = part.bytes() / chunk;
    const int64_t count =
        std::min({data.size(), kMostSamples, std::max(kMostFeatureBytes / bytes, chunk)});
    if (!all) all = Tensor::Uninitialized(BatchType(part.type(), count));
    std::memcpy(all.mutable_data() + first * bytes, part.data(),
                std::min(chunk, count - first) * bytes);
  }
  return all;
}

// Adam moves every weight by about its rate, and so a prediction by at most this many rates.
double Leverage(const Head& head, const Tensor& matrix, const Tensor& features) {
  const int64_t fan_in = head.is_conv ? matrix.size() / matrix.shape()[0] : features.shape().back();
  double sum = 0;
  for (int64_t index = 0; index < features.size(); ++index) {
    sum += std::abs(features.DoubleAt(index));
  }
  return 1 + sum / static_cast<double>(features.size()) * static_cast<double>(fan_in);
}

// All samples, unless the layer is so large a part of the model that this would cost more than
// their features did.
int64_t BatchOf(const Graph& graph, const Tensor& matrix, int64_t count, int64_t least) {
  int64_t size = 0;
  for (const Leaf& leaf : graph.leaves) size += leaf.data ? leaf.data.size() : 0;
  return std::min(count, std::max(count * (size / matrix.size()) / kSteps, least));
}

}  // namespace

NamedTensors FitHead(const ForwardPass& pass, const Dataset& data, int64_t chunk, double scale,
                     const TrainOptions& options) {
  const std::optional<Head> head = FindHead(pass, data);
  if (!head) return {};
  const Tensor features = FeaturesOf(pass, head->features, data, chunk, options);
  if (!features) return {};
  const int64_t count = features.shape()[0];
  Graph graph = CutAt(pass, *head, features.type());
  // A layer that was only just drawn starts from zeros, since few samples would leave most of its
  // noise in place.
  Tensor& matrix = graph.FindLeaf(head->matrix)->data;
  if (!LooksLearnt(matrix)) matrix = Tensor::Zeros(matrix.type());
  NamedSamples samples = data.Subset(Iota(count)).samples();
  samples[graph.NameOf(head->features)] = SamplesOf(features);
  const Dataset cached = Dataset::Of(graph, pass.losses, samples, nullptr, TrialsFor(options));

  const TrainOptions fit{
      .losses = NamesOf(graph, pass.losses),
      .train = NamesOf(graph, head->weights),
      .batch = BatchOf(graph, matrix, count, 4 * chunk),
      .optimizer = {.rate = scale / Leverage(*head, matrix, features), .schedule = {"cosine"}},
      .training_mode = false,
      .memory_limit = options.memory_limit,
      .max_iterations = options.max_iterations};
  const StoredTraining setup = ChooseOptimizer(std::nullopt, fit.optimizer);
  const LearningRate rate(setup.optimizer, {{kSteps, 0, kSteps}});
  Warnings ignored;  // The run itself gives them.
  Trainer trainer(graph, setup, fit, cached, &ignored);
  std::vector<int64_t> batch(fit.batch);
  for (int64_t step = 0; step < kSteps; ++step) {
    for (int64_t row = 0; row < fit.batch; ++row) batch[row] = (step * fit.batch + row) % count;
    trainer.Step(step + 1, rate.After({step, 0, step}), batch);
  }
  TrainedState state;
  trainer.Report(state);
  return Cloned(state.weights);
}

NamedTensors ChunkOf(const ForwardPass& pass, const Dataset& data, int64_t first, int64_t count) {
  std::vector<int64_t> samples(count);
  for (int64_t row = 0; row < count; ++row) samples[row] = (first + row) % data.size();
  return pass.inputs.Feed(pass.inference, data.Take(samples), 0, count);
}

}  // namespace flatgrad::runtime
