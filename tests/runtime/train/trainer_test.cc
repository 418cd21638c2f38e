#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <cmath>
#include <numeric>

#include "runtime/train/data/order.h"
#include "runtime/train/step/trainer.h"
#include "tests/runtime/train/network.h"

// Every tensor allocates its count of owners through this too.
std::atomic<int64_t> allocations = 0;
void* operator new(size_t bytes) {
  ++allocations;
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }

namespace flatgrad::runtime {
namespace {

using Vectors = std::map<std::string, std::vector<double>>;

// The network and the optimizers from their formulas, in plain loops over doubles.
class PlainTrainer {
 public:
  PlainTrainer(const Network& network, const NamedTensors& data)
      : network_(network), x_(data.at("x").ToDoubles()), labels_(data.at("labels")) {
    for (const auto& [name, tensor] : WeightsOf(network.Build())) {
      weights_[name] = tensor.ToDoubles();
      zeros_[name].resize(tensor.size());
    }
    mean_ = square_ = zeros_;
  }

  // Returns the loss, and adds its gradients.
  double Sample(int64_t sample, Vectors& gradients, bool* right = nullptr) {
    const int64_t hidden = network_.hidden;
    const int64_t classes = network_.classes;
    const double* x = &x_[sample * network_.features];
    const int64_t label = labels_.IntAt(sample);
    std::vector<double> h = weights_["b1"];
    std::vector<double> z = weights_["b2"];
    for (int64_t j = 0; j < hidden; ++j) {
      for (int64_t i = 0; i < network_.features; ++i) h[j] += x[i] * weights_["w1"][i * hidden + j];
      h[j] = std::tanh(h[j]);
      for (int64_t k = 0; k < classes; ++k) z[k] += h[j] * weights_["w2"][j * classes + k];
    }
    if (right != nullptr) *right = std::ranges::max_element(z) - z.begin() == label;
    double sum = 0;
    for (const double score : z) sum += std::exp(score);
    for (int64_t k = 0; k < classes; ++k) {
      const double dz = std::exp(z[k]) / sum - (k == label ? 1 : 0);
      gradients["b2"][k] += dz;
      for (int64_t j = 0; j < hidden; ++j) {
        gradients["w2"][j * classes + k] += h[j] * dz;
        const double dh = dz * weights_["w2"][j * classes + k] * (1 - h[j] * h[j]);
        gradients["b1"][j] += dh;
        for (int64_t i = 0; i < network_.features; ++i)
          gradients["w1"][i * hidden + j] += x[i] * dh;
      }
    }
    return std::log(sum) - z[label];
  }

  void Step(IntSpan samples, bool adam, double rate) {
    Vectors gradients = zeros_;
    for (const int64_t sample : samples) Sample(sample, gradients);
    ++steps_;
    for (auto& [name, weights] : weights_) {
      for (size_t i = 0; i < weights.size(); ++i) {
        const double g = gradients[name][i] / static_cast<double>(samples.size());
        const double m = mean_[name][i] = 0.9 * mean_[name][i] + 0.1 * g;
        const double v = square_[name][i] = 0.999 * square_[name][i] + 0.001 * g * g;
        const double root = std::sqrt(v / (1 - std::pow(0.999, steps_)));
        weights[i] -= rate * (adam ? m / (1 - std::pow(0.9, steps_)) / (root + 1e-8) : g);
      }
    }
  }

  NamedTensors WeightsAfter(const TrainOptions& options, bool adam) {
    std::vector<int64_t> order(labels_.size());
    std::iota(order.begin(), order.end(), 0);
    for (int64_t epoch = 1; epoch <= options.epochs; ++epoch) {
      if (options.shuffle) Shuffle(options.seed, epoch, absl::MakeSpan(order));
      for (size_t begin = 0; begin < order.size(); begin += options.batch) {
        Step(IntSpan(order).subspan(begin, options.batch), adam, *options.optimizer.rate);
      }
    }
    NamedTensors tensors;
    for (const auto& [name, weights] : weights_) {
      tensors[name] = Tensor::FromDoubles({kFloat64, {std::ssize(weights)}}, weights);
    }
    return tensors;
  }

  Evaluation Evaluate() {
    Evaluation evaluation{0, 0};
    for (int64_t sample = 0; sample < labels_.size(); ++sample) {
      Vectors unused = zeros_;
      bool right = false;
      evaluation.loss += Sample(sample, unused, &right) / labels_.size();
      *evaluation.accuracy += (right ? 1.0 : 0.0) / labels_.size();
    }
    return evaluation;
  }

 private:
  Network network_;
  std::vector<double> x_;
  Tensor labels_;
  Vectors weights_, zeros_, mean_, square_;
  int steps_ = 0;
};

constexpr int64_t kSamples = 23;  // Leaves a short last batch.
const TrainOptions kFit = {.epochs = 4, .batch = 5, .seed = 3, .optimizer = {.rate = 0.05}};

void ExpectPlainTraining(const Network& network, double tolerance, int64_t slice_size = 0) {
  Training training(network.Build(), network.Data(kSamples));
  for (const std::string optimizer : {"sgd", "adam"}) {
    SCOPED_TRACE(optimizer);
    PlainTrainer plain(network, training.data);
    TrainOptions options = kFit;
    options.optimizer.name = optimizer;
    const TrainOutcome result = ValueOrFail(training.Try(options, training.data));
    EXPECT_EQ(training.start.slice_size, slice_size);
    EXPECT_THAT(training.warnings, ::testing::IsEmpty());
    ExpectNear(WeightsOf(result.graph), plain.WeightsAfter(kFit, optimizer == "adam"), tolerance);
    EXPECT_NEAR(result.epochs.back().validation_loss.value(), plain.Evaluate().loss, tolerance);
    EXPECT_NEAR(result.epochs.back().accuracy.value(), *plain.Evaluate().accuracy, 1e-12);
  }
}

// A trainer for single steps.
struct Stepper {
  Stepper(const Graph& graph, const NamedTensors& arrays, TrainOptions given = {})
      : options(std::move(given)),
        data(graph, graph.losses, arrays, nullptr, TrialsFor(options)),
        trainer(graph, ChooseOptimizer({}, options.optimizer), options, data, &warnings) {}

  absl::Status Step(IntSpan samples, double rate = 0.1) {
    return Guarded([&] { trainer.Step(++steps, rate, samples); });
  }
  NamedTensors Weights() const {
    TrainedState state;
    trainer.Report(state);
    return state.weights;
  }

  TrainOptions options;
  Dataset data;
  Warnings warnings;
  Trainer trainer;
  int64_t steps = 0;
};

TEST(Trainer, FollowsThePlainFormulas) {
  ExpectPlainTraining({.dtype = kFloat64}, 1e-11);
  ExpectPlainTraining({.dtype = kFloat32}, 1e-5);
}

TEST(Trainer, FreesABatchThatIsBakedIntoLeadingAxes) {
  for (const int64_t batch : {1, 4}) {
    const auto through_heads = [batch](GraphBuilder& builder, const std::string& h) {
      const auto heads = builder.Apply("reshape", {h}, "", {{"shape", Ints{batch * 2, -1}}});
      return builder.Apply(
          "reshape", {heads, builder.Constant("to", Tensor::FromInts({kInt64, {2}}, {batch, 8}))});
    };
    ExpectPlainTraining({.hidden = 8, .batch = batch, .between = through_heads}, 1e-11);
  }
}

TEST(Trainer, RunsInMaskedSlicesWhereTheBatchCannotBeFreed) {
  for (const int64_t batch : {1, 3, 8}) {
    const auto batch_last = [batch](GraphBuilder& builder, const std::string& h) {
      const Attrs shape = {{"shape", Ints{7, batch}}};
      const auto columns =
          builder.Apply("broadcast_to", {builder.Apply("transpose", {h})}, "", shape);
      return builder.Apply("transpose", {columns});
    };
    ExpectPlainTraining({.batch = batch, .between = batch_last}, 1e-11, batch);
  }
}

TEST(Trainer, KeepsSamplesApartWhereALargerBatchWouldRunButMixThem) {
  const auto centred = [](const Ints& axes) {
    return [axes](GraphBuilder& builder, const std::string& h) {
      const Attrs attrs = {{"axes", axes}, {"keep_dims", true}};
      return builder.Apply("subtract", {h, builder.Apply("reduce_mean", {h}, "", attrs)});
    };
  };
  const NamedTensors data = Network().Data(kSamples);
  Training one(Network{.batch = 1, .between = centred({0, 1})}.Build(), data);
  Training any(Network{.between = centred({1})}.Build(), data);
  ExpectNear(one.WeightsAfter(kFit), any.WeightsAfter(kFit), 1e-11);
  EXPECT_EQ(one.start.slice_size, 1);
}

TEST(Trainer, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Network network = {.dtype = kFloat32, .features = 300, .hidden = 520, .classes = 10};
  const Graph graph = network.Build();
  const NamedTensors data = network.Data(300);
  const auto train_on = [&](int threads) {
    const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
    return tbb::task_arena(threads).execute(
        [&] { return Training(graph, data).WeightsAfter({.epochs = 2, .batch = 128}); });
  };
  const NamedTensors alone = train_on(1);
  EXPECT_FALSE(alone.at("w1").Identical(WeightsOf(graph).at("w1")));
  for (const int threads : {2, 3, 8}) {
    for (const auto& [name, tensor] : train_on(threads)) {
      EXPECT_TRUE(tensor.Identical(alone.at(name))) << name << " on " << threads << " threads";
    }
  }
}

TEST(Trainer, AllocatesNothingInAWarmStep) {
  const Network network = {.dtype = kFloat32};
  for (const int64_t parts : {1, 2}) {
    Stepper stepper(network.Build(), network.Data(kSamples),
                    {.batch = 4 / parts, .accumulate = parts});
    const auto step = [&] { return stepper.Step({3, 1, 4, 15}).ok(); };
    ASSERT_TRUE(step() && step());
    const int64_t before = allocations;
    const bool stepped = step() && step();
    EXPECT_EQ(allocations - before, 0);
    EXPECT_TRUE(stepped && before > 0);
  }
}

TEST(Trainer, StopsAtANonFiniteLossBeforeTheWeightsChange) {
  NamedTensors data = Network().Data(4);
  data["x"].Set(16, NAN);
  for (const int64_t parts : {1, 2}) {
    NamedTensors saved_weights;
    NamedTensors saved_batch;
    TrainOptions options{.batch = 2 / parts, .accumulate = parts};
    options.on_non_finite = [&](const Graph& graph, const NamedTensors& batch) {
      saved_weights = WeightsOf(graph);
      saved_batch = batch;
    };
    Stepper stepper(Network().Build(), data, options);
    ASSERT_TRUE(stepper.Step({0, 1}).ok());
    NamedTensors before = stepper.Weights();
    for (auto& [name, tensor] : before) tensor = tensor.Clone();
    ExpectRefusal(stepper.Step({2, 3}), {"\"loss\" is NaN at step 2", "\"x\" holds a NaN"});
    ExpectNear(stepper.Weights(), before, 0);
    ExpectNear(saved_weights, before, 0);
    EXPECT_TRUE(saved_batch.at("x").Identical(data["x"].Rows(1 + parts, 2 / parts)));
    EXPECT_TRUE(stepper.Step({0, 2}).ok());
  }
}

// loss = sum(op(w) x), for a float32 w.
absl::Status StepOn(const char* op, double w, double x, double rate, const TrainOptions& options) {
  GraphBuilder builder;
  builder.Input("x", kFloat32, Shape{kAnySize});
  builder.Parameter("w", Tensor::FromDoubles({kFloat32, {2}}, {w, w}));
  builder.Loss(builder.Apply("multiply", {builder.Apply(op, {"w"}), "x"}, "loss"));
  return Stepper(ValueOrFail(std::move(builder).Build()),
                 {{"x", Tensor::FromDoubles({kFloat32, {1}}, {x})}}, options)
      .Step({0}, rate);
}

TEST(Trainer, StopsAtANonFiniteGradientOrUpdateWhileTheLossIsFinite) {
  for (const std::string& name : OptimizerNames()) {
    ExpectRefusal(StepOn("sqrt", 0, 1, 0.1, {.optimizer = {name}}),
                  {"gradient of \"w\" is infinite"});
  }
  ExpectRefusal(StepOn("sqrt", 0, 1, 0.1, {.clip_value = 1}), {"gradient of \"w\""});
  ExpectRefusal(StepOn("sqrt", 0, 1, 0.1, {.clip_norm = 1}), {"gradient of \"w\""});
  ExpectRefusal(StepOn("identity", 1, 1e30, 1e10, {.optimizer = {"sgd"}}), {"update of \"w\""});
  ExpectRefusal(StepOn("identity", 1, 1e30, 0.1, {}), {"update of \"w.square\""});
  EXPECT_TRUE(StepOn("identity", 1, 1e30, 0.1, {.clip_norm = 1}).ok());
  EXPECT_TRUE(StepOn("identity", 3e38, 1e-30, 0.1, {}).ok()) << "only the weights' sum overflows";
}

TEST(Trainer, GathersStepsTooSmallForSixteenBits) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    GraphBuilder builder;
    builder.Input("x", dtype, Shape{kAnySize});
    builder.Parameter("w", Tensor::Scalar(dtype, 1));
    builder.Loss(builder.Apply("multiply", {"x", "w"}));
    Training training(ValueOrFail(std::move(builder).Build()),
                      {{"x", Tensor::FromDoubles({kFloat64, {1}}, {1})}});
    const Tensor w = training.WeightsAfter({.epochs = 1024, .optimizer = {"sgd", 0x1p-13}}).at("w");
    EXPECT_TRUE(w.Identical(Tensor::Scalar(dtype, 0.875))) << w.DoubleAt(0);
  }
}

TEST(Trainer, ChangesNeitherFrozenParametersNorTheGivenGraph) {
  const Graph graph = Network().Build();
  const NamedTensors trained =
      Training(graph, Network().Data(4)).WeightsAfter({.train = {"w2"}, .epochs = 3});
  const NamedTensors first = WeightsOf(Network().Build());
  ExpectNear(WeightsOf(graph), first, 0);
  for (const auto& [name, tensor] : trained) {
    EXPECT_EQ(tensor.Identical(first.at(name)), name != "w2") << name;
  }
}

TEST(Dataset, RefusesArraysThatDoNotLineUp) {
  const Graph graph = Network().Build();
  const auto status_with = [&](const std::string& name, const Tensor& array) {
    NamedTensors arrays = Network().Data(4);
    arrays[name] = array;
    return Guarded([&] {
             return Dataset(graph, graph.losses, arrays, nullptr, SessionEvaluator()).size();
           })
        .status();
  };
  ExpectRefusal(status_with("labels", Tensor::Zeros({kInt64, {3}})), {"has 4", "has 3 samples"});
  ExpectRefusal(status_with("x", Tensor::Zeros({kUInt8, {4, 6}})), {"\"x\"", "[-1,5]", "[4,6]"});
  ExpectRefusal(status_with("labels", Random(kFloat32, {4}, 1)), {"\"labels\"", "int64"});
}

TEST(Shuffle, MakesEveryOrderEquallyLikelyAndDependsOnTheSeed) {
  std::map<std::vector<int64_t>, int> counts;
  int agreements = 0;
  for (int epoch = 0; epoch < 6000; ++epoch) {
    std::vector<int64_t> order(3);
    std::vector<int64_t> other(3);
    Shuffle(1, epoch, absl::MakeSpan(order));
    Shuffle(2, epoch, absl::MakeSpan(other));
    ++counts[order];
    agreements += order == other;
  }
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 120);  // Four deviations.
  EXPECT_NEAR(agreements, 1000, 120);
}

}  // namespace
}  // namespace flatgrad::runtime
