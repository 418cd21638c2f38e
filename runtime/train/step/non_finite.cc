#include "runtime/train/step/non_finite.h"

#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/stabilise.h"

namespace flatgrad::runtime {

std::optional<NonFinite> FindNonFinite(Graph replay, const NamedTensors& batch,
                                       int64_t memory_limit) {
  const std::vector<ValueId> weights = replay.LeavesOf(LeafKind::kParameter);
  Stabilise(replay, weights);  // As training does.
  const size_t losses = replay.losses.size();
  const std::vector<ValueId> gradients = AppendGradients(replay, SeedsFor(replay.losses), weights);
  const std::vector<ValueId> outputs = Joined(replay.losses, gradients);
  const std::vector<Tensor> results =
      SessionEvaluator(memory_limit).Prepare(replay, outputs, weights)(batch);
  const auto bad = std::ranges::find_if_not(results, AllFinite);
  if (bad == results.end()) return std::nullopt;

  const size_t index = bad - results.begin();
  const bool nan = std::ranges::any_of(bad->ToDoubles(), [](double x) { return std::isnan(x); });
  NonFinite found{
      absl::StrCat(index < losses ? "the loss " : "the gradient of ",
                   Quoted(replay.NameOf(index < losses ? outputs[index] : weights[index - losses])),
                   nan ? " is NaN" : " is infinite")};
  for (const auto& [name, array] : batch) {
    if (!AllFinite(array)) found.data = name;
  }
  return found;
}

}  // namespace flatgrad::runtime
