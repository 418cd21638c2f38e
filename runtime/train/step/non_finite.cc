// Explains a step that gave a NaN or an infinity: Trainer::RefuseStep, of trainer.h.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/train/data/trials.h"
#include "runtime/train/step/trainer.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/stabilise.h"

namespace flatgrad::runtime {
namespace {

// Runs a graph from ReplayGraph, and words the first loss or else gradient that is not finite, as
// in `the loss "l" is NaN`. Empty if there is none.
std::string FindNonFinite(Graph replay, const NamedTensors& batch, const Evaluator& evaluator) {
  const std::vector<ValueId> weights = replay.LeavesOf(LeafKind::kParameter);
  Stabilise(replay, weights);  // As training does.
  const size_t losses = replay.losses.size();
  const std::vector<ValueId> gradients = AppendGradients(replay, SeedsFor(replay.losses), weights);
  const std::vector<ValueId> outputs = Joined(replay.losses, gradients);
  const std::vector<Tensor> results = evaluator.Prepare(replay, outputs, weights)(batch);
  const auto bad = std::ranges::find_if_not(results, AllFinite);
  if (bad == results.end()) return "";

  const size_t index = bad - results.begin();
  const bool nan = std::ranges::any_of(bad->ToDoubles(), [](double x) { return std::isnan(x); });
  return absl::StrCat(
      index < losses ? "the loss " : "the gradient of ",
      Quoted(replay.NameOf(index < losses ? outputs[index] : weights[index - losses])),
      nan ? " is NaN" : " is infinite");
}

}  // namespace

void Trainer::RefuseGradients(int64_t step) {
  RefuseStep(step, Iota(pass_.parts ? feeder_->data().size() : 0), /*has_updated=*/false);
}

// Runs each part of each peer again, to find the one to blame.
void Trainer::RefuseStep(int64_t step, IntSpan samples, bool has_updated) {
  std::vector<BatchPart> parts;
  if (!pass_.parts) parts = {{0, std::ssize(samples)}};
  for (int rank = 0; pass_.parts && rank < peers_.size(); ++rank) {
    CutShare(samples, rank, parts_);
    parts = Joined(std::move(parts), parts_);
  }
  Graph replay;
  NamedTensors batch;
  std::string found;
  for (auto part = parts.begin(); part != parts.end() && found.empty(); ++part) {
    if (!samples.empty()) FeedPart(*feeder_, samples, *part, {});
    replay = ReplayGraph(pass_, leaves_);
    for (const Leaf& leaf : replay.leaves) {
      if (leaf.kind != LeafKind::kInput || leaves_[leaf.value].Identical(leaf.data)) continue;
      batch[replay.NameOf(leaf.value)] = leaves_[leaf.value].Clone();
    }
    found = FindNonFinite(replay, batch, TrialsFor(options_).Within(options_.memory_limit));
  }
  std::string cause = "Try a lower rate, or scale the data.";
  const auto spoilt = std::ranges::find_if_not(batch.rbegin(), batch.rend(), AllFinite,
                                               &NamedTensors::value_type::second);
  if (found.empty()) {
    const absl::Span<const Tensor> pending =
        has_updated ? update_->pending() : absl::Span<const Tensor>();
    const size_t bad = std::ranges::find_if_not(pending, AllFinite) - pending.begin();
    found = has_updated ? "the sum of the losses or gradients is not finite"
                        : "the update is not finite";
    if (bad < std::min(pending.size(), step_.optimizer.updates.size())) {
      const std::string& name = graph_->NameOf(step_.optimizer.updates[bad].variable);
      found = absl::StrCat("the update of ", Quoted(name), " is not finite");
    }
  } else if (spoilt != batch.rend()) {
    cause = absl::StrCat("This batch of ", Quoted(spoilt->first), " holds a NaN or an infinity.");
  } else if (step == 1) {
    cause = "No weight has changed yet, so look at the model and the data.";
  }
  if (options_.on_non_finite) options_.on_non_finite(replay, batch);
  AnyPeer(true);  // No peer ends the job while another still saves.
  RefuseWith(absl::StatusCode::kFailedPrecondition,
             absl::StrCat(found, " at step ", step, ", so training stops. ", cause));
}

}  // namespace flatgrad::runtime
