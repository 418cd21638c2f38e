#include "flatgrad/runtime/train/resume.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/choose_values.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kFingerprintedSamples = 32;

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
    {"validation split"},
    {"shuffle"},
    {"optimizer"},
    {"loss"},
};

void CompareFacts(const RunFacts& theirs, const RunFacts& ours, Warnings* warnings) {
  const auto difference = [&](const std::string& fact) {
    const auto found = theirs.find(fact);
    const std::string other = found == theirs.end() ? "" : found->second;
    return other == ours.at(fact) ? ""
                                  : absl::StrCat(fact, " ", Quoted(other), ", and this run has ",
                                                 Quoted(ours.at(fact)));
  };
  for (const auto& [fact, otherwise] : kIdentities) {
    const std::string text = difference(fact);
    Require(text.empty(), "it is from ", otherwise != nullptr ? otherwise : "a run with " + text,
            ".");
  }
  for (const auto& [fact, value] : ours) {
    const std::string text = difference(fact);
    if (!text.empty()) warnings->push_back(absl::StrCat("the checkpoint had ", text, "."));
  }
}

// Rank 0's bytes, on every peer. Nothing stays nothing.
std::optional<SharedBytes> FromRankZero(Peers& peers, std::optional<SharedBytes> bytes) {
  Tensor size = Tensor::FromInts({kInt64, {}}, {bytes ? std::ssize(bytes->view) : -1});
  OrRefuse(peers.Broadcast(size));
  if (size.IntAt(0) < 0) return std::nullopt;
  const auto copy = std::make_shared<Tensor>(Tensor::Uninitialized({kUInt8, {size.IntAt(0)}}));
  if (peers.rank() == 0) std::ranges::copy(bytes->view, copy->mutable_data<char>());
  OrRefuse(peers.Broadcast(*copy));
  return SharedBytes{{copy->data<char>(), static_cast<size_t>(copy->size())}, copy};
}

}  // namespace

RunFacts FactsOf(const Graph& model, const Dataset& data, const TrainOptions& options,
                 const OptimizerSettings& optimizer) {
  const auto yes_or_no = [](bool flag) { return flag ? "yes" : "no"; };
  return {
      {"nodes", FingerprintOfNodes(model)},
      {"first weights", FingerprintOfLeaves(model)},
      {"data", FingerprintOf(data.Spread(std::min(data.size(), kFingerprintedSamples)))},
      {"samples", absl::StrCat(data.size())},
      {"seed", absl::StrCat(options.seed)},
      {"validation split", absl::StrCat(options.validation_split)},
      {"shuffle", yes_or_no(options.shuffle)},
      {"optimizer", optimizer.name},
      {"loss", absl::StrJoin(NamesOf(model, ChooseLosses(model, options.losses)), " + ")},
      {"optimizer settings", Describe(optimizer)},
      {"batch", absl::StrCat(options.batch, " x ", options.accumulate)},
      {"clipping", absl::StrCat("value ", options.clip_value, ", norm ", options.clip_norm)},
      {"training mode", options.training_mode ? yes_or_no(*options.training_mode) : "default"},
      {"best by", options.best_by_accuracy ? "accuracy" : "loss"},
  };
}

void RequirePeersAgree(Peers& peers, const RunFacts& facts, const TrainOptions& options) {
  const std::string ours =
      absl::StrCat(absl::StrJoin(facts, ";", absl::PairFormatter("=")), ";", options.epochs, ";",
                   options.patience, ";", absl::StrJoin(options.train, ","), ";",
                   absl::StrJoin(options.freeze, ","));
  Tensor differing = Tensor::Scalar(kFloat64, FromRankZero(peers, SharedBytes{ours})->view != ours);
  OrRefuse(peers.Sum(differing));
  Require(
      differing.IntAt(0) == 0, differing.IntAt(0), " of the ", peers.size(),
      " ranks have another model, other data or other options than rank 0. Each rank needs the ",
      "same files.");
}

std::optional<Checkpoint> FindCheckpoint(const TrainOptions& options, const RunFacts& facts,
                                         const TrainerState& state, Warnings* warnings) {
  const absl::StatusOr<std::optional<Checkpoint>> found = Guarded([&] {
    std::optional<SharedBytes> bytes;
    std::error_code error;
    if ((options.peers == nullptr || options.peers->rank() == 0) && !options.checkpoint.empty() &&
        std::filesystem::exists(options.checkpoint, error)) {
      Require(std::filesystem::is_regular_file(options.checkpoint, error), "it is not a file.");
      bytes = MapFile(options.checkpoint);
    }
    if (options.peers != nullptr) bytes = FromRankZero(*options.peers, std::move(bytes));
    if (!bytes) return std::optional<Checkpoint>();
    Checkpoint checkpoint = ReadCheckpoint(*bytes);
    CompareFacts(checkpoint.facts, facts, warnings);
    RequireSameTensors(checkpoint, state);
    const TrainProgress& now = checkpoint.place.now;
    const int64_t begun = now.epoch - (now.samples == 0 ? 1 : 0);
    Require(begun <= options.epochs, "it has reached epoch ", begun,
            ", and this run ends with epoch ", options.epochs, ".");
    return std::optional(std::move(checkpoint));
  });
  if (found.ok()) return *found;
  RefuseWith(found.status().code(),
             absl::StrCat("checkpoint ", options.checkpoint, ": ", found.status().message(),
                          " It is left as it is. To start anew, name another path."));
}

}  // namespace flatgrad::runtime
