#include "io/data/inputs/perceptron_training.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/memory.h"
#include "base/threads.h"
#include "io/data/inputs/assessment.h"
#include "runtime/train/data/order.h"

namespace flatgrad::runtime {
namespace {

struct Restraint {
  double dropout;
  double penalty;  // L1 and L2, over the number of samples: a prior that more data outweighs.
};

// From a table that is exact to one that is mostly noise.
constexpr Restraint kRestraints[] = {{0, 0.02}, {0.1, 0.1}, {0.15, 0.4},
                                     {0.2, 1},  {0.2, 2.5}, {0.2, 6}};
constexpr size_t kUsualRestraint = 1;

// A trial holds out one of so many folds, until enough samples have been held out in all.
constexpr int64_t kFolds = 5;
constexpr int64_t kEnoughHeldOut = 1500;
constexpr int64_t kMostTrialSamples = 20'000;

constexpr double kRate = 0.01;
constexpr int64_t kUsualSteps = 2000;

// Larger batches make a large table quick, and leave it hundreds of steps to an epoch.
int64_t BatchFor(int64_t samples) {
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(samples / 256)), 32,
                             256);
}

int64_t EpochsFor(int64_t samples, int64_t batch) {
  return std::clamp<int64_t>(DivideRoundingUp(kUsualSteps * batch, samples), 20, 200);
}

void Apply(const Restraint& restraint, int64_t samples, Graph& graph, OptimizerSettings& settings) {
  SetDropout(graph, restraint.dropout);
  settings.l1 = settings.l2 = restraint.penalty / static_cast<double>(samples);
}

// The place of the restraint whose models do best on the samples that they have not seen.
size_t CrossValidate(const Graph& graph, const TrainingData& opened, Ints samples,
                     const TrainOptions& asked, TrialTrainer train, const Evaluator& evaluator) {
  if (std::ssize(samples) < 2 * kFolds) return kUsualRestraint;
  Ints order(samples.size());
  Shuffle(asked.seed, /*epoch=*/-1, absl::MakeSpan(order));
  order.resize(std::min(std::ssize(order), kMostTrialSamples));
  const int64_t folds =
      std::min(DivideRoundingUp(kEnoughHeldOut * kFolds, std::ssize(order)), kFolds);
  std::vector<double> losses(std::size(kRestraints) * folds);
  ForEachInParallel(losses.size(), [&](size_t trial) {
    Ints kept;
    Ints held_out;
    for (int64_t at = 0; at < std::ssize(order); ++at) {
      const bool is_held_out = at % kFolds == static_cast<int64_t>(trial) % folds;
      (is_held_out ? held_out : kept).push_back(samples[order[at]]);
    }
    TrainOptions options{.train = asked.train, .freeze = asked.freeze};
    options.seed = asked.seed;
    options.optimizer = asked.optimizer;
    options.cancelled = asked.cancelled;
    options.batch = asked.batch_is_default ? BatchFor(std::ssize(kept)) : asked.batch;
    options.epochs = EpochsFor(std::ssize(kept), options.batch);
    Graph model = graph;
    Apply(kRestraints[trial / folds], std::ssize(kept), model, options.optimizer);
    // Whatever makes a trial fail is for the real run to report.
    const absl::StatusOr<double> loss = Guarded([&] {
      model = train(std::move(model), opened.data.Subset(kept), options);
      return Assess(model, model.losses, opened.data.Subset(held_out), evaluator).loss;
    });
    losses[trial] = loss.ok() && !std::isnan(*loss) ? *loss : HUGE_VAL;
  });
  std::vector<double> totals(std::size(kRestraints));
  for (size_t trial = 0; trial < losses.size(); ++trial) totals[trial / folds] += losses[trial];
  const auto best = std::ranges::min_element(totals);
  return std::isfinite(*best) ? best - totals.begin() : kUsualRestraint;
}

}  // namespace

void ChoosePerceptronTraining(Graph& graph, TrainingData& opened, bool has_epochs,
                              TrainOptions& options, TrialTrainer train,
                              const Evaluator& evaluator) {
  const std::vector<bool> held_out = ValidationSplit::Of(options).HeldOut(opened.data.size());
  Ints samples;
  for (int64_t sample = 0; sample < opened.data.size(); ++sample) {
    if (!held_out[sample]) samples.push_back(sample);
  }
  const int64_t count = std::ssize(samples);
  OptimizerSettings& settings = options.optimizer;
  if (!settings.rate) settings.rate = kRate;
  if (settings.schedule.kind.empty()) settings.schedule.kind = "cosine";
  if (!settings.l1 && !settings.l2 && !settings.weight_decay) {
    const Restraint& best =
        kRestraints[CrossValidate(graph, opened, std::move(samples), options, train, evaluator)];
    Apply(best, count, graph, settings);
    absl::StrAppendFormat(&opened.summary, "chosen for this table: dropout %g, l1 and l2 %.3g\n",
                          best.dropout, settings.l1.value_or(0));
  }
  if (options.batch_is_default) options.batch = BatchFor(count);
  if (!has_epochs) options.epochs = EpochsFor(count, options.batch * options.accumulate);
}

}  // namespace flatgrad::runtime
