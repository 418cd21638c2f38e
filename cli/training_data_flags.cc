#include "cli/training_data_flags.h"

#include "api/cpp/saving.h"
#include "cli/console.h"
#include "io/data/inputs/training_data.h"
#include "io/data/samples/sources.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad::cli {

void TrainingDataFlags::Declare(Flags& flags) {
  flags.List(
      "--data", "[NAME=]PATH", training,
      "Arrays or their shards, a CSV table, or a folder with a folder of pictures for each class");
  flags.List("--validate", "[NAME=]PATH", validation,
             "Held-out data, for the loss and accuracy after each epoch");
  flags.Required("--data");
  reading.Declare(flags);
}

OpenedData TrainingDataFlags::Open(const ModelFlags& model, const TuningFlags& tuning,
                                   const TrainOptions& train, const std::string& output,
                                   Graph& graph) const {
  DataOptions options = reading.Options();
  options.split = runtime::ValidationSplit::Of(train);
  const runtime::LossRequest loss{tuning.losses, tuning.attach, model.head, tuning.labels,
                                  model.Seed()};
  const runtime::Sources sources = runtime::FindTrainingSources(graph, training, loss);
  runtime::ReadsSources(sources, model.files);
  runtime::Warnings warnings;
  std::optional<runtime::TrainingData> data;
  AboutModel(model.path, sources, [&] {
    data = runtime::OpenTrainingData(graph, sources, loss, options, runtime::SessionEvaluator(),
                                     &warnings);
  });
  OpenedData opened{std::move(data->data), std::move(data->losses)};
  if (!validation.empty()) {
    opened.validation = About("--validate", [&] {
      const runtime::Sources held_out = runtime::FindInputSources(graph, validation);
      runtime::ReadsSources(held_out, model.files);
      return runtime::OpenValidationData(graph, opened.losses, held_out, options,
                                         runtime::SessionEvaluator(), &warnings);
    });
  }
  Warn(warnings);
  Warn(api::WarningsOfSaving(graph, output));
  opened.summary = std::move(data->summary);
  return opened;
}

}  // namespace flatgrad::cli
