#include "flatgrad/predict.h"

#include "absl/cleanup/cleanup.h"
#include "api/cpp/messages.h"
#include "api/cpp/model_state.h"
#include "api/cpp/train_options.h"
#include "graph/trimming.h"
#include "io/data/inputs/predict.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad {

absl::StatusOr<Predictions> Predict(const Model& model, absl::Span<const std::string> paths,
                                    const Options& options) {
  return api::Entry([&] {
    if constexpr (!Keeps("data")) RefuseLeftOut("the code for data files", "data");
    std::vector<std::string> outputs;
    api::OptionReader reader(options);
    reader.Read("output", outputs);
    const DataOptions files = api::ReadDataOptions(reader);
    reader.Finish();
    const api::ModelState& state = api::ModelState::Of(model);
    Predictions result;
    absl::Cleanup on_error = [&] { state.warnings.Add(result.warnings); };
    const runtime::Predictions found =
        runtime::Predict(state.graph, runtime::FindInputSources(state.graph, paths), outputs, files,
                         runtime::SessionEvaluator(), &result.warnings);
    std::move(on_error).Cancel();
    result.outputs = api::ReadOnlyArrays(found.values);
    for (const runtime::Answer& answer : found.answers) {
      result.answers.push_back({answer.file, answer.label, answer.probability, answer.numbers});
    }
    result.warnings = api::InOptionWords(result.warnings);
    return result;
  });
}

}  // namespace flatgrad
