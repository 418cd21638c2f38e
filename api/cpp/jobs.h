// The whole jobs that the command and the calls share, each in the file of its public call.
// Internal; bad input is refused (refusal.h).
#pragma once

#include "api/cpp/given_batches.h"
#include "api/cpp/job.h"
#include "flatgrad/check.h"
#include "flatgrad/evaluate.h"
#include "flatgrad/generate.h"
#include "flatgrad/training.h"
#include "io/data/inputs/predict.h"
#include "io/data/inputs/training_data.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad::api {

// It saves any page and faulty nodes too, and the report's text then names the latter.
CheckReport CheckJob(Job& job, const Settings& settings);

runtime::Predictions PredictJob(Job& job, const Settings& settings, const runtime::Sources& sources,
                                runtime::Keeping keeping);

Scorecard EvaluateJob(Job& job, const Settings& settings);

// What runs the model for those two.
runtime::SessionEvaluator EvaluatorFor(const Job& job, const Settings& settings);

// A text, or else the messages of a chat.
struct Prompt {
  static constexpr size_t kMostBytes = size_t{16} << 20;

  absl::string_view text;
  absl::Span<const Message> messages;
};
struct LanguageModels;  // model_state.h

// The warnings of its end are left in the job.
Generation GenerateJob(Job& job, const Settings& settings, const Prompt& prompt,
                       LanguageModels& kept, const TextCallback& on_text);

// They point into the frame.
runtime::Sources SourcesOf(const DataFrame& frame);
// Of a supply that is no arrays.
runtime::Sources FindSupplied(Job& job, const Supply& supply, const std::string& new_labels = "");

// Opens the option "data", to train on or else to evaluate. It changes the job's graph to suit the
// data, and adds any loss.
runtime::TrainingData OpenLabelled(Job& job, const Settings& settings, runtime::Use use,
                                   const runtime::DataContext& context);
// The losses for data like `arrays`, with any that the settings attach.
std::vector<ValueId> LossesOnArrays(Job& job, const Settings& settings, const NamedTensors& arrays,
                                    const runtime::Evaluator& evaluator);

// A run of training, with its data open. Set the callbacks of `options` before it starts.
class TrainingJob {
 public:
  // Changes the job's graph to suit the data, and adds any loss. `peers` may be null.
  TrainingJob(Job& job, const Settings& settings, Peers* peers);

  // Lines that say what was made of a table or of pictures.
  std::string summary() const { return data_ ? data_->summary : ""; }

  // Takes the job's graph.
  absl::StatusOr<TrainOutcome> Run();

  TrainOptions options;

 private:
  void OpenData(const DataOptions& reading);
  void OpenValidation(const DataOptions& reading);

  Job& job_;
  const Settings& settings_;
  const runtime::SessionEvaluator evaluator_;
  std::optional<runtime::TrainingData> data_;
  std::optional<runtime::Dataset> validation_;
  // In place of those two.
  std::optional<GivenBatches> batches_;
  std::optional<GivenBatches> validation_batches_;
};

// Has `report` called after each step and each epoch, with no model. It returns whether to go on.
void ReportProgress(const std::function<bool(Progress)>& report, TrainOptions& options);

}  // namespace flatgrad::api
