#include "runtime/train/tuning/head_fit.h"

#include <cmath>
#include <cstring>

#include "base/memory.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/train/step/learning_rate.h"
#include "runtime/train/tuning/learnt_weights.h"
#include "runtime/transform/training/trained_graph.h"
#include "runtime/transform/values/descendants.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// From 10 to 300 steps, the held-out accuracy of five pretrained models stayed within a few points.
constexpr int64_t kSteps = 60;
constexpr int64_t kMostSamples = 2048;
constexpr int64_t kMostFeatureBytes = int64_t{64} << 20;

struct Head {
  ValueId features = kNoValue;
  std::vector<ValueId> weights;
  ValueId matrix = kNoValue;  // The largest of those.
  bool is_conv = false;
};

// Walks back from the losses as far as the last product's input.
std::optional<Head> FindHead(const ForwardPass& pass, const Dataset& data) {
  const Graph& graph = pass.inference;
  const Walk walk(graph);
  const std::vector<bool> sampled = SampledValues(graph, data.first_sample());
  std::vector<bool> reached = Marked(graph, pass.losses);
  Head head;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!ProducesAny(*node, reached) || walk.MadeBy(node->outputs[0], {OpKind::kSizes})) continue;
    if (walk.MadeBy(node->outputs[0], {"matmul", "gemm", "conv"}) != nullptr) {
      if (head.features != kNoValue || !sampled[node->inputs[0]] || sampled[node->inputs[1]]) {
        return std::nullopt;
      }
      head.features = node->inputs[0];
      head.is_conv = walk.MadeBy(node->outputs[0], {"conv"}) != nullptr;
    }
    for (const ValueId input : node->inputs) {
      if (input != kNoValue && input != head.features) reached[input] = true;
    }
  }
  if (head.features == kNoValue || walk.IndexOf(head.features) < 0) return std::nullopt;
  const std::vector<bool> in_body = graph.Ancestors({head.features});
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  for (const ValueId weight : pass.weights) {
    if (!reached[weight]) continue;
    if (in_body[weight]) return std::nullopt;
    head.weights.push_back(weight);
    const Tensor& values = leaves[weight]->data;
    if (head.matrix == kNoValue || values.size() > leaves[head.matrix]->data.size()) {
      head.matrix = weight;
    }
  }
  if (head.matrix == kNoValue || leaves[head.matrix]->data.rank() < 2) return std::nullopt;
  return head;
}

// Of the first samples. Nothing if they are not in rows, or if the run is cancelled.
Tensor FeaturesOf(const ForwardPass& pass, ValueId features, const Dataset& data, int64_t chunk,
                  const TrainOptions& options) {
  const Trial body(pass.inference, {features}, {}, options.memory_limit);
  Tensor all;
  for (int64_t first = 0; !all || first < all.shape()[0]; first += chunk) {
    if (options.cancelled != nullptr && *options.cancelled) return {};
    const Tensor part = body.On(ChunkOf(pass, data, first, chunk))[0];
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

// The model with the features as an input. A layer that was only just drawn starts from zeros,
// since few samples would leave most of its noise in place.
Graph CutAt(const ForwardPass& pass, const Head& head, const Tensor& features) {
  Graph graph = pass.inference;
  const int producer = graph.Producers()[head.features];
  std::ranges::replace(graph.nodes[producer].outputs, head.features, graph.AddUnique("unused"));
  const int64_t batch = pass.slice_size > 0 ? pass.slice_size : kAnySize;
  graph.leaves.push_back(
      {LeafKind::kInput, head.features, features.dtype(), BatchType(features.type(), batch).shape});
  for (const auto& [name, tensor] : pass.inputs.Feed(graph, {}, 0, features.shape()[0])) {
    const ValueId value = graph.Find(name);
    *graph.FindLeaf(value) = {LeafKind::kConstant, value, tensor.dtype(), tensor.shape(), tensor};
  }
  if (LooksLearnt(graph.FindLeaf(head.matrix)->data)) return graph;
  Tensor& matrix = graph.FindLeaf(head.matrix)->data;
  matrix = Tensor::Zeros(matrix.type());
  return graph;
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
  const Graph graph = CutAt(pass, *head, features);
  NamedSamples samples = data.Subset(Iota(count)).samples();
  samples[graph.NameOf(head->features)] = SamplesOf(features);
  const Dataset cached = Dataset::Of(graph, pass.losses, samples);

  const Tensor& matrix = graph.FindLeaf(head->matrix)->data;
  const TrainOptions fit{
      .losses = NamesOf(graph, pass.losses),
      .train = NamesOf(graph, head->weights),
      .batch = BatchOf(graph, matrix, count, 4 * chunk),
      .optimizer = {.rate = scale / Leverage(*head, matrix, features), .schedule = {"cosine"}},
      .training_mode = false,
      .memory_limit = options.memory_limit};
  const StoredTraining setup = ChooseOptimizer(std::nullopt, fit.optimizer);
  const LearningRate rate(setup.optimizer, {{kSteps, 0, kSteps}});
  Warnings ignored;  // The run itself gives them.
  Trainer trainer(graph, setup, fit, cached, &ignored);
  std::vector<int64_t> batch(fit.batch);
  for (int64_t step = 0; step < kSteps; ++step) {
    for (int64_t row = 0; row < fit.batch; ++row) batch[row] = (step * fit.batch + row) % count;
    trainer.Step(step + 1, rate.After({step, 0, step}), batch);
  }
  return Cloned(trainer.State().weights);
}

NamedTensors ChunkOf(const ForwardPass& pass, const Dataset& data, int64_t first, int64_t count) {
  std::vector<int64_t> samples(count);
  for (int64_t row = 0; row < count; ++row) samples[row] = (first + row) % data.size();
  return pass.inputs.Feed(pass.inference, data.Take(samples), 0, count);
}

}  // namespace flatgrad::runtime
