#include "runtime/execute/sessions/session_evaluator.h"

#include "base/refusal.h"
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

std::vector<TensorType> SessionEvaluator::TypesOf(Graph graph, absl::Span<const ValueId> values,
                                                  const NamedTensors& arrays) const {
  const auto session = OrRefuse(
      Session::Create(std::make_shared<Graph>(std::move(graph)), {values.begin(), values.end()}));
  return OrRefuse(session->TypesFor(Feed(session->graph(), session->inputs(), arrays), control_));
}

}  // namespace flatgrad::runtime
