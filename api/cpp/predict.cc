#include "flatgrad/predict.h"

#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"

namespace flatgrad {
namespace {

absl::StatusOr<Predictions> PredictFrom(const Model& model, const Options& options,
                                        absl::FunctionRef<runtime::Sources(api::Job&)> find) {
  return api::Entry([&] {
    const api::Settings settings(options, api::kPredict);
    api::ModelJob job(model);
    runtime::Predictions found = api::OnThreads(settings.call.threads, [&] {
      return api::PredictJob(job, settings, find(job), runtime::Keeping::kValuesToo);
    });
    Predictions result{.outputs = api::ReadOnlyArrays(found.values),
                       .warnings = api::InOptionWords(std::exchange(job.warnings, {})),
                       .id_columns = std::move(found.id_columns),
                       .targets = std::move(found.targets),
                       .classes = std::move(found.classes)};
    result.answers.reserve(found.answers.size());
    for (runtime::Answer& answer : found.answers) {
      result.answers.push_back({std::move(answer.file), std::move(answer.label), answer.probability,
                                std::move(answer.numbers), std::move(answer.ids)});
    }
    return result;
  });
}

}  // namespace

runtime::SessionEvaluator api::EvaluatorFor(const Job& job, const Settings& settings) {
  return runtime::SessionEvaluator(settings.request.memory_limit,
                                   {.max_iterations = settings.call.max_iterations},
                                   settings.request.backend(), job.kept);
}

runtime::Predictions api::PredictJob(Job& job, const Settings& settings,
                                     const runtime::Sources& sources, runtime::Keeping keeping) {
  RequireDataFiles();
  const runtime::SessionEvaluator evaluator = EvaluatorFor(job, settings);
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
  return PredictFrom(model, options, [&](api::Job& job) {
    return api::FindInputs(job, {paths.begin(), paths.end()});
  });
}

absl::StatusOr<Predictions> Predict(const Model& model, const DataFrame& frame,
                                    const Options& options) {
  return PredictFrom(model, options, [&](api::Job&) { return api::SourcesOf(frame); });
}

}  // namespace flatgrad
