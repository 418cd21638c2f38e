#include "flatgrad/predict.h"

#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad {

runtime::Predictions api::PredictJob(Job& job, const Settings& settings,
                                     const runtime::Sources& sources, runtime::Keeping keeping) {
  RequireDataFiles();
  const runtime::SessionEvaluator evaluator(settings.request.memory_limit,
                                            {.max_iterations = settings.call.max_iterations},
                                            settings.request.backend());
  runtime::Predictions found;
  job.OnData(sources, [&] {
    found = runtime::Predict(job.graph, sources, settings.request.outputs, keeping,
                             {settings.data, evaluator, job.warnings});
  });
  job.ShowWarnings();
  return found;
}

absl::StatusOr<Predictions> Predict(const Model& model, absl::Span<const std::string> paths,
                                    const Options& options) {
  return api::Entry([&] {
    const api::Settings settings(options, api::kPredict);
    api::ModelJob job(model);
    const runtime::Predictions found = api::OnThreads(settings.call.threads, [&] {
      return api::PredictJob(job, settings, api::FindInputs(job, {paths.begin(), paths.end()}),
                             runtime::Keeping::kValuesToo);
    });
    Predictions result{.outputs = api::ReadOnlyArrays(found.values),
                       .warnings = api::InOptionWords(std::exchange(job.warnings, {}))};
    for (const runtime::Answer& answer : found.answers) {
      result.answers.push_back({answer.file, answer.label, answer.probability, answer.numbers});
    }
    return result;
  });
}

}  // namespace flatgrad
