#include "flatgrad/evaluate.h"

#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "api/cpp/scorecard.h"

namespace flatgrad {

Scorecard api::EvaluateJob(Job& job, const Settings& settings) {
  RequireDataFiles();
  const runtime::SessionEvaluator evaluator = EvaluatorFor(job, settings);
  const runtime::TrainingData opened = OpenLabelled(job, settings, runtime::Use::kEvaluation,
                                                    {settings.data, evaluator, job.warnings});
  job.ShowWarnings();
  return ScorecardOf(job.OnModel(
      [&] { return runtime::Assess(job.graph, opened.losses, opened.data, evaluator); }));
}

absl::StatusOr<Scorecard> Evaluate(const Model& model, const Arrays& data, const Options& options) {
  return api::Entry([&] {
    api::Settings settings(options, api::kEvaluate);
    settings.job.data.OrElse(data, "data");
    api::ModelJob job(model);
    Scorecard card =
        api::OnThreads(settings.call.threads, [&] { return api::EvaluateJob(job, settings); });
    card.warnings = api::InOptionWords(std::exchange(job.warnings, {}));
    return card;
  });
}

}  // namespace flatgrad
