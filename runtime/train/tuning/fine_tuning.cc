#include "runtime/train/tuning/fine_tuning.h"

#include <bit>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/joined.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/peers/peers.h"
#include "runtime/train/data/order.h"
#include "runtime/train/data/trials.h"
#include "runtime/train/step/trainer.h"
#include "runtime/train/tuning/head_fit.h"
#include "runtime/train/tuning/learnt_weights.h"
#include "runtime/transform/training/adapter_sizes.h"
#include "runtime/transform/training/probes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kLeastBatch = 8;  // A small data set needs steps more than it needs large ones.
constexpr int64_t kMostBatch = 32;
constexpr int64_t kStepsOfAnEpoch = 64;  // The batch grows only while it leaves this many.
constexpr int64_t kProbedSamples = 24;

// A model knows its task if its loss is below this part of the loss with all weights at zero.
constexpr double kKnowingLoss = 0.8;
// To first order, a step may remove all of the present loss. A classifier that was just fitted to
// the very samples has a loss that is too low, and counts it this many times. From 1 to 10 served
// all the models tried, and 30 ruined most.
constexpr double kFittedLossFactor = 3;
// For a model that is still far off, the bound is this part of the loss with all weights at zero.
constexpr double kMostOfBlankLoss = 0.3;
constexpr double kMostRate = 1e-3;        // Adam's own default.
constexpr double kWidthOfMostRate = 576;  // An adapter of a model up to this width gets that.
// Near its best a model has little slope, and so would get too high a rate. A step may raise its
// loss by this factor at most.
constexpr double kMostHarm = 1.02;
constexpr int kMostHalvings = 8;
// Data that lacks some of a model's classes cannot show the harm done to those, so it gets this
// part of the rate. At the full rate, a logistic regression on two of three kinds of wine lost 8
// points.
constexpr double kRateForSomeClasses = 0.1;

// Measures the loss on the first samples, with any of the trained weights replaced.
class Probe {
 public:
  Probe(const ForwardPass& pass, const Dataset& data, int64_t chunk, const TrainOptions& options)
      : pass_(pass),
        evaluator_(TrialsFor(options).Within(options.memory_limit)),
        forward_(Prepare(pass.inference, pass.losses)) {
    for (int64_t first = 0; first < std::min(kProbedSamples, data.size()); first += chunk) {
      chunks_.push_back(ChunkOf(pass, data, first, chunk));
    }
  }

  double Loss(const NamedTensors& weights) const { return Measure(forward_, weights).loss; }

  double BlankLoss() const {
    NamedTensors zeros;
    const std::vector<bool> is_trained = Marked(pass_.inference, pass_.weights);
    for (const Leaf& leaf : pass_.inference.leaves) {
      if (!is_trained[leaf.value]) continue;
      zeros[pass_.inference.NameOf(leaf.value)] = Tensor::Zeros(leaf.data.type());
    }
    return Loss(zeros);
  }

  struct Descent {
    double loss = 0;
    double slope = 0;
  };
  Descent Descend(const FirstStep& step, const NamedTensors& weights) const {
    return Measure(Prepare(step.graph, Joined(pass_.losses, step.slopes)), weights);
  }

  // Halves `rate` until the step, for the first chunk alone, leaves the loss of all at most
  // `bound`.
  double HarmlessRate(const FirstStep& step, double rate, double bound) const {
    const Evaluator::Trial trial = Prepare(step.graph, step.stepped);
    NamedTensors fed = chunks_[0];
    for (int halvings = 0; halvings < kMostHalvings; ++halvings, rate /= 2) {
      fed[step.graph.NameOf(step.rate)] = Tensor::Scalar(kFloat64, rate);
      const std::vector<Tensor> results = trial(fed);
      NamedTensors stepped;
      for (size_t index = 0; index < results.size(); ++index) {
        stepped[step.graph.NameOf(pass_.weights[index])] = results[index];
      }
      if (Loss(stepped) <= bound) break;
    }
    return rate;
  }

 private:
  Evaluator::Trial Prepare(const Graph& graph, std::vector<ValueId> values) const {
    return evaluator_.Prepare(graph, std::move(values), pass_.weights);
  }

  Descent Measure(const Evaluator::Trial& trial, const NamedTensors& weights) const {
    Descent mean;
    for (NamedTensors fed : chunks_) {
      fed.insert(weights.begin(), weights.end());
      const std::vector<Tensor> results = trial(fed);
      for (size_t index = 0; index < results.size(); ++index) {
        for (const double value : results[index].ToDoubles()) {
          (index < pass_.losses.size() ? mean.loss : mean.slope) +=
              value / static_cast<double>(chunks_.size());
        }
      }
    }
    return mean;
  }

  const ForwardPass& pass_;
  const SessionEvaluator evaluator_;
  const Evaluator::Trial forward_;
  std::vector<NamedTensors> chunks_;
};

// Whether each sample has one class number, and one of the model's classes is no sample's.
bool LacksAClass(const ForwardPass& pass, const Dataset& data, int64_t chunk,
                 const Evaluator& evaluator) {
  if (!pass.classifier || pass.classifier->threshold) return false;
  const ValueId labels = pass.classifier->labels;
  const std::vector<TensorType> types = evaluator.TypesOf(
      pass.inference, {pass.classifier->scores, labels}, ChunkOf(pass, data, 0, chunk));
  if (IsFloat(types[1].dtype) || types[1].size() != chunk) return false;
  const Ints classes = Iota(types[0].size() / chunk);
  absl::flat_hash_set<int64_t> lacking(classes.begin(), classes.end());
  const Dataset labelled = data.For(pass.inference, labels);
  const Evaluator::Trial trial = evaluator.Prepare(pass.inference, {labels});
  for (int64_t first = 0; first < data.size() && !lacking.empty(); first += chunk) {
    const Tensor found = trial(ChunkOf(pass, labelled, first, chunk))[0];
    for (int64_t row = 0; row < chunk; ++row) lacking.erase(found.IntAt(row));
  }
  return !lacking.empty();
}

// So that the printed rate is the rate.
double ToTwoDigits(double rate) {
  return absl::SimpleAtod(absl::StrFormat("%.1e", rate), &rate) ? rate : 0;
}

// An adapter starts at zero, where no slope tells its rate. A step moves a layer's outputs in
// proportion to the rate and to the root of the width.
double RateOfAdapter(const Graph& model) {
  return std::fmin(kMostRate * std::sqrt(kWidthOfMostRate / static_cast<double>(WidthOf(model))),
                   kMostRate);
}

int64_t BatchFor(const ForwardPass& pass, int64_t samples) {
  if (pass.ties_samples) return pass.slice_size;
  const auto batch = static_cast<int64_t>(std::bit_floor<uint64_t>(samples / kStepsOfAnEpoch));
  return std::max(std::clamp(batch, kLeastBatch, kMostBatch), pass.slice_size);
}

// `data` is shuffled. A classifier's last layer is fitted first, unless it knows its task already.
FineTuning ChooseForAdapter(const Graph& model, const ForwardPass& pass, const Dataset& data,
                            int64_t chunk, const TrainOptions& options, bool may_fit_head) {
  FineTuning tuning = {ToTwoDigits(RateOfAdapter(model)), BatchFor(pass, data.size())};
  const auto fit = [&] {
    const Probe probe(pass, data, chunk, options);
    if (probe.Loss({}) < kKnowingLoss * probe.BlankLoss()) return NamedTensors();
    return FitHead(pass, data, chunk, /*scale=*/1, options);
  };
  if (may_fit_head && pass.classifier && FindHead(pass, data))
    tuning.head = Guarded(fit).value_or(NamedTensors());
  return tuning;
}

// The choice of one process, with no regard for its peers.
FineTuning ChooseAlone(const Graph& model, const Dataset& data, TrainOptions options,
                       bool may_fit_head) {
  options.peers = nullptr;
  options.accumulate = 1;
  Warnings ignored;  // The run itself gives them.
  const ForwardPass pass = PassFor(model, options, data, &ignored);
  Ints order = Iota(data.size());
  Shuffle(options.seed, /*epoch=*/-1, absl::MakeSpan(order));
  const Dataset shuffled = data.Subset(order);
  const int64_t chunk =
      pass.slice_size > 0 ? pass.slice_size : std::min(kLeastBatch, options.batch);
  if (model.signature().tensors.adapter)
    return ChooseForAdapter(model, pass, shuffled, chunk, options, may_fit_head);
  const Probe probe(pass, shuffled, chunk, options);
  const double blank_loss = probe.BlankLoss();
  const double first_loss = probe.Loss({});
  const bool knows_task = first_loss >= 0 && first_loss < kKnowingLoss * blank_loss;
  const bool looks_learnt = MostLookLearnt(pass.inference, pass.losses);
  FineTuning tuning;
  if (!knows_task) {
    if (!looks_learnt) return {};
    // The gradients of a last layer that is still wrong would undo what the others have learnt.
    const double scale = pass.classifier || !(blank_loss > 0) ? 1 : std::sqrt(blank_loss) / 4;
    const auto fit = [&] { return FitHead(pass, shuffled, chunk, scale, options); };
    if (may_fit_head) tuning.head = Guarded(fit).value_or(NamedTensors());
  }
  const FirstStep step(pass);
  const auto [loss, slope] = probe.Descend(step, tuning.head);
  const double fall =
      std::fmin((pass.classifier && !tuning.head.empty() ? kFittedLossFactor : 1) * loss,
                kMostOfBlankLoss * blank_loss);
  if (!(fall >= 0) || !std::isfinite(slope)) return {};
  double rate = std::fmin(fall / slope, kMostRate);
  if (knows_task) rate = probe.HarmlessRate(step, rate, kMostHarm * loss);
  if (knows_task && may_fit_head && LacksAClass(pass, shuffled, chunk, TrialsFor(options)))
    rate *= kRateForSomeClasses;
  // A new model may seem to know its task by a bias alone. One that bears the usual rate gets that.
  if (!looks_learnt && rate == kMostRate) return {};
  tuning.rate = ToTwoDigits(rate);
  tuning.batch = BatchFor(pass, data.size());
  return tuning;
}

// Ranks on other processors would differ in their last bits.
void AdoptFromRankZero(Peers& peers, const Graph& model, FineTuning& tuning) {
  std::vector<double> told = {tuning.rate, static_cast<double>(tuning.batch)};
  for (const Leaf& leaf : model.leaves)
    told.push_back(tuning.head.contains(model.NameOf(leaf.value)));
  Tensor heard = Tensor::FromDoubles({kFloat64, {std::ssize(told)}}, told);
  OrRefuse(peers.Broadcast(heard));
  tuning.rate = heard.DoubleAt(0);
  tuning.batch = heard.IntAt(1);
  int64_t next = 2;
  for (const Leaf& leaf : model.leaves) {
    if (heard.IntAt(next++) == 0) continue;
    Tensor& weights = tuning.head[model.NameOf(leaf.value)];
    if (!weights) weights = Tensor::Zeros({Promote(*leaf.dtype, kFloat32), leaf.data.shape()});
    OrRefuse(peers.Broadcast(weights));
  }
}

}  // namespace

bool MayFineTune(const Graph& model, const TrainOptions& options) {
  return model.metadata.contains(metadata::kImportedFrom) && options.optimizer.name.empty() &&
         !options.optimizer.rate && options.optimizer.rates.empty() && !StoredTrainingOf(model);
}

FineTuning ChooseFineTuning(const Graph& model, const Dataset& data, const TrainOptions& options,
                            bool may_fit_head, Warnings& warnings) {
  FineTuning tuning;
  if (OrAlone(options.peers).rank() == 0) {
    const absl::Status status =
        Guarded([&] { tuning = ChooseAlone(model, data, options, may_fit_head); });
    if (!status.ok()) {
      warnings.push_back(
          absl::StrCat("no rate could be measured, so give one with --lr if the "
                       "model is pretrained: ",
                       status.message()));
    }
  }
  AdoptFromRankZero(OrAlone(options.peers), model, tuning);
  return tuning;
}

double MeasureRate(const Graph& model, const NamedTensors& batch, const TrainOptions& options,
                   Warnings& warnings) {
  const auto measure = [&] {
    const Dataset data(model, ChooseLosses(model, options.losses), batch, nullptr,
                       TrialsFor(options));
    return ChooseFineTuning(model, data, options, /*may_fit_head=*/false, warnings).rate;
  };
  return Guarded(measure).value_or(0);
}

std::string Apply(const FineTuning& tuning, int64_t samples, TrainOptions& options) {
  if (tuning.rate == 0) return "";
  OptimizerSettings& settings = options.optimizer;
  settings.rate = tuning.rate;
  std::string text = absl::StrCat(tuning.head.empty() ? "" : "the last layer is fitted first; ",
                                  "rate ", tuning.rate);
  if (options.batch_is_default) {
    options.batch = tuning.batch;
    absl::StrAppend(&text, ", batch ", options.batch);
  }
  const int64_t steps = DivideRoundingUp(samples, options.batch * options.accumulate);
  if (!settings.warmup_steps) {
    settings.warmup_steps = std::clamp<int64_t>(steps / 10, 5, 100);
    absl::StrAppend(&text, ", ", *settings.warmup_steps, " warm-up steps");
  }
  if (settings.schedule.kind.empty()) {
    settings.schedule = {.kind = "power", .factor = 1 / static_cast<double>(steps), .power = -0.5};
    absl::StrAppend(&text, ", falling as 1/sqrt(epoch)");
  }
  return text;
}

std::string ToText(const FineTuning& tuning) {
  return absl::StrCat(tuning.rate, " ", tuning.batch);
}

FineTuning FineTuningFromText(const std::string& text) {
  const std::pair<std::string, std::string> words = absl::StrSplit(text, ' ');
  FineTuning tuning;
  Require(absl::SimpleAtod(words.first, &tuning.rate) &&
              absl::SimpleAtoi(words.second, &tuning.batch) &&
              (tuning.rate == 0 || (tuning.batch > 0 && tuning.batch <= INT32_MAX)),
          "cannot read the settings for fine-tuning: ", Quoted(text), ".");
  return tuning;
}

}  // namespace flatgrad::runtime
