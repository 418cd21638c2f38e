#include "runtime/train/records/resume.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "runtime/peers/peers.h"
#include "runtime/train/records/checksums.h"
#include "runtime/train/step/learning_rate.h"
#include "runtime/transform/training/optimizer.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// Checkpoints of release 1.0 know their data by this many samples.
constexpr int64_t kFewSamples = 32;

constexpr char kValidationData[] = "validation data";
constexpr char kBestBy[] = "best by";
constexpr char kScheduleEpochs[] = "a schedule that ends with epoch";

// The facts that must not change, in the order that names the likeliest cause first: another seed
// also gives other first weights.
struct Identity {
  const char* fact;
  const char* otherwise;  // Null to show both values.
};
constexpr Identity kIdentities[] = {
    {"nodes", "another model"},
    {"seed"},
    {"first weights", "another model, or one that started from other weights"},
    {"samples"},
    {"data", "other data"},
    {kAllData, "other data"},
    {"validation split"},
    {"shuffle"},
    {kOptimizerFact},
    {"loss"},
    {"stored set-up", "a model that stored another training set-up"},
};

const char* YesOrNo(bool flag) { return flag ? "yes" : "no"; }

// Both values in words, or "" if they agree or either side has none.
std::string Difference(const std::string& fact, const RunFacts& theirs, const RunFacts& ours) {
  const auto their = theirs.find(fact);
  const auto our = ours.find(fact);
  if (their == theirs.end() || our == ours.end() || their->second == our->second) return "";
  if (fact == kValidationData) return "other validation data";
  return absl::StrCat(fact, " ", Quoted(their->second), ", and this run has ", Quoted(our->second));
}

std::string StoredSetUpOf(const Graph& model) {
  std::optional<StoredTraining> stored = StoredTrainingOf(model);
  if (!stored) return "none";
  stored->state.clear();  // It is among the first weights.
  Graph holder;
  StoreTraining(*stored, holder);
  return absl::StrJoin(holder.metadata, ", ", absl::PairFormatter(" "));
}

bool SameTypes(const NamedTensors& first, const NamedTensors& second) {
  return std::ranges::equal(first, second, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.type() == b.second.type();
  });
}

// Early stopping and keeping the best look back over the checkpoint's epochs.
void RequireSameBest(const Checkpoint& checkpoint, const TrainOptions& options,
                     const RunFacts& facts) {
  const RunPlace& place = checkpoint.place;
  const int64_t best = BestEpoch(place.epochs, options.best_by_accuracy);
  if (best == 0 || (!options.keep_best && options.patience == 0)) return;
  Require(Difference(kValidationData, checkpoint.facts, facts).empty(),
          "its epochs were scored on other validation data, so it cannot tell the best.");
  if (!options.keep_best || place.IsAtEndOf(best)) return;
  const bool other_measure = !Difference(kBestBy, checkpoint.facts, facts).empty();
  Require(!checkpoint.best.empty() &&
              best == BestEpoch(place.epochs, options.best_by_accuracy != other_measure),
          "its best epoch is epoch ", best, ", whose weights it did not keep.");
}

}  // namespace

RunFacts IdentityOf(const Graph& model, RunData data, RunData validation,
                    const TrainOptions& options, const std::string& optimizer) {
  constexpr char kBatches[] = "whole batches";
  const Dataset* samples = data.samples;
  const auto fingerprint = [&](RunData of) {
    return of.samples != nullptr ? FingerprintOf(*of.samples) : of ? kBatches : "none";
  };
  return {
      {"nodes", FingerprintOfNodes(model)},
      {"first weights", FingerprintOfLeaves(model)},
      {"stored set-up", StoredSetUpOf(model)},
      {"data", samples != nullptr
                   ? FingerprintOf(samples->Spread(std::min(samples->size(), kFewSamples)))
                   : kBatches},
      {kAllData, fingerprint(data)},
      {kValidationData, fingerprint(validation)},
      {"samples", samples != nullptr ? absl::StrCat(samples->size()) : kBatches},
      {"seed", absl::StrCat(options.seed)},
      {"validation split", absl::StrCat(options.validation_split)},
      {"shuffle", YesOrNo(options.shuffle)},
      {kOptimizerFact, optimizer},
      {"loss", absl::StrJoin(NamesOf(model, ChooseLosses(model, options.losses)), " + ")},
  };
}

RunFacts SettingsOf(const TrainOptions& options, const OptimizerSettings& optimizer) {
  RunFacts settings = {
      {"optimizer settings", Describe(optimizer)},
      {"batch", absl::StrCat(options.batch, " x ", options.accumulate)},
      {"clipping", absl::StrCat("value ", options.clip_value, ", norm ", options.clip_norm)},
      {"training mode", options.training_mode ? YesOrNo(*options.training_mode) : "default"},
      {kBestBy, options.best_by_accuracy ? "accuracy" : "loss"},
  };
  if (SpansTheRun(optimizer.schedule)) settings[kScheduleEpochs] = absl::StrCat(options.epochs);
  return settings;
}

void RequirePeersAgree(Peers& peers, const RunFacts& facts, const TrainOptions& options) {
  const std::string ours =
      absl::StrCat(absl::StrJoin(facts, ";", absl::PairFormatter("=")), ";", options.epochs, ";",
                   options.patience, ";", options.keep_best, ";", absl::StrJoin(options.train, ","),
                   ";", absl::StrJoin(options.freeze, ","));
  Tensor differing = Tensor::Scalar(kFloat64, FromRankZero(peers, SharedBytes{ours})->view != ours);
  OrRefuse(peers.Sum(differing));
  Require(
      differing.IntAt(0) == 0, differing.IntAt(0), " of the ", peers.size(),
      " ranks have another model, other data or other options than rank 0. Each rank needs the ",
      "same files.");
}

void RequireSameRun(const Checkpoint& checkpoint, const RunFacts& identity) {
  for (const auto& [fact, otherwise] : kIdentities) {
    const std::string text = Difference(fact, checkpoint.facts, identity);
    Require(text.empty(), "it is from ", otherwise != nullptr ? otherwise : "a run with " + text,
            ".");
  }
}

void RequireSameTensors(const Checkpoint& checkpoint, const TrainedState& state) {
  Require(SameTypes(checkpoint.state.weights, state.weights) &&
              (checkpoint.best.empty() || SameTypes(checkpoint.best, state.weights)) &&
              std::ranges::equal(checkpoint.state.optimizer, state.optimizer,
                                 [](const auto& a, const auto& b) {
                                   return a.first == b.first && SameTypes(a.second, b.second);
                                 }),
          "it is from a run that trains other parameters of this model.");
}

void RequireResumable(const Checkpoint& checkpoint, const TrainOptions& options,
                      const RunFacts& facts, Warnings* warnings) {
  const RunPlace& place = checkpoint.place;
  const int64_t begun = place.now.epoch - (place.now.samples == 0 ? 1 : 0);
  Require(begun <= options.epochs, "it has reached epoch ", begun,
          ", and this run ends with epoch ", options.epochs, ".");
  RequireSameBest(checkpoint, options, facts);
  const int64_t last = EndOfPatience(place.epochs, options.best_by_accuracy, options.patience);
  Require(last == 0 || last == begun, "it has reached epoch ", begun, ", and a patience of ",
          options.patience, " ends this run with epoch ", last, ".");
  const bool is_finished = last > 0 || place.now.epoch > options.epochs;
  for (const auto& [fact, value] : facts) {
    const std::string text = Difference(fact, checkpoint.facts, facts);
    if (text.empty()) continue;
    Require(!is_finished, "it is from a finished run that had ", text, ".");
    if (fact != kScheduleEpochs)
      warnings->push_back(absl::StrCat("the checkpoint had ", text, "."));
  }
}

}  // namespace flatgrad::runtime
