#include "runtime/execute/sessions/session_evaluator.h"

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/kept_work.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

Evaluator::Trial SessionEvaluator::Prepare(Graph graph, std::vector<ValueId> values,
                                           absl::Span<const ValueId> variables) const {
  const std::shared_ptr<const Session> session =
      OrRefuse(Session::Create(std::make_shared<Graph>(std::move(graph)), std::move(values),
                               variables, memory_limit_, *backend_));
  return [session, control = control_](const NamedTensors& arrays) {
    std::vector<Tensor> results;
    OrRefuse(session->Run(Feed(session->graph(), session->inputs(), arrays), results, control));
    return results;
  };
}

void SessionEvaluator::Check(const Graph& graph, std::vector<ValueId> values) const {
  OrRefuse(Session::Create(Unowned(graph), std::move(values)));
}

std::vector<TensorType> SessionEvaluator::TypesOf(const Graph& graph,
                                                  absl::Span<const ValueId> values,
                                                  const NamedTensors& arrays) const {
  const auto session = Recall<Session>(
      graph, "types of " + absl::StrJoin(values, " "),
      [&](const std::shared_ptr<const Graph>& same) -> std::shared_ptr<const Session> {
        return OrRefuse(Session::Create(same, {values.begin(), values.end()}));
      });
  return OrRefuse(session->TypesFor(Feed(session->graph(), session->inputs(), arrays), control_));
}

std::shared_ptr<const void> SessionEvaluator::RecallAny(const Graph& graph,
                                                        const std::string& question,
                                                        Maker make) const {
  if (kept_ == nullptr) return make(Unowned(graph));
  // A trial holds on to all of these.
  return kept_->Recall(
      graph,
      absl::StrCat(memory_limit_, " ", absl::Hex(backend_), " ", absl::Hex(control_.cancelled), " ",
                   control_.max_iterations, " ", question),
      make);
}

}  // namespace flatgrad::runtime
