// The verbs that compute values and derivatives: run and grad.
#include "absl/strings/match.h"
#include "api/command/answers.h"
#include "api/command/listing.h"
#include "api/command/verb_job.h"
#include "api/cpp/jobs.h"
#include "api/cpp/saving.h"
#include "io/arrays/array_file.h"
#include "io/files/text.h"

namespace flatgrad::api {
namespace {

using runtime::BoundRequest;
using runtime::Predictions;

bool NamesCsvFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".csv"); }

void RequireArrayFile(const std::string& path) {
  Require(!NamesCsvFile(path), path,
          ": only a trained model's answers for a table or for pictures ",
          "are saved as CSV. Name a .npz, .npy or .safetensors file.");
}

// Saves the results, or lists them in the order of `names` if `path` is empty.
std::string Deliver(const NamedTensors& results, const Names& names, const std::string& path) {
  if (!path.empty()) {
    OrRefuse(SaveArrayFile(results, path));
    return "";
  }
  std::string text;
  for (const std::string& name : names) {
    const Tensor& result = results.at(name);
    absl::StrAppend(&text, Printable(name), ": ", ToString(result.type()),
                    result.rank() == 0 ? " " : "\n", ListElements(result), "\n");
  }
  return text;
}

bool TakesAnswers(const std::string& path) { return path.empty() || NamesCsvFile(path); }

std::string Deliver(const Predictions& predictions, const JobFiles& files,
                    const std::string& path) {
  if (predictions.answers.empty() || !TakesAnswers(path)) {
    RequireArrayFile(path);
    return Deliver(predictions.values, predictions.names, path);
  }
  if (path.empty()) return AnswerLines(predictions);
  // It copies the rows' ids and the pictures' names.
  SaveText(AnswerTable(predictions), path, PrivacyOfCopy(files.inputs(), path));
  return "";
}

}  // namespace

std::string RunModel(const Invocation& invocation) {
  VerbJob job(invocation);
  const std::string& path = job.settings.command.written;
  Asking asking = job.StartAsking();
  if (!asking.sources().only_arrays()) {
    Require(!job.settings.request.training_mode,
            "--training-mode is for arrays, and not for a table's or pictures' answers.");
    const auto keeping =
        TakesAnswers(path) ? runtime::Keeping::kAnswersOnly : runtime::Keeping::kValuesToo;
    return Deliver(PredictJob(job, job.settings, asking.sources(), keeping), job.heritage.files,
                   path);
  }
  RequireArrayFile(path);
  const BoundRequest bound = job.RunOnce(asking.Request(kRun));
  return Deliver(bound.Results(), bound.request().names, path);
}

std::string DifferentiateModel(const Invocation& invocation) {
  const CommandOptions own = invocation.own();
  RequireGraphFormat(own.emit);
  VerbJob job(invocation);
  const bool runs = own.emit.empty() || !own.written.empty();
  const bool is_fed = runs || job.settings.call.inputs.is_given();
  FedRequest fed = job.StartAsking(is_fed ? Feeding::kOnce : Feeding::kNever)
                       .Request(job.derivative, /*savable=*/!own.emit.empty());
  const std::shared_ptr<const Graph> graph = fed.request.graph;
  const std::vector<ValueId> losses = fed.request.losses;
  const NamedTensors example = fed.inputs;
  std::string text;
  if (runs) {
    const BoundRequest bound = job.RunOnce(std::move(fed));
    if (const std::optional<double> loss = bound.Loss(); loss && own.written.empty()) {
      const char* results = job.derivative == kHvp       ? "Hessian-vector products"
                            : job.derivative == kHessian ? "Hessians"
                                                         : "Gradients";
      text = absl::StrCat(
          job.settings.request.per_sample ? "The samples' losses add up to " : "The loss is ",
          *loss, ". ", results, ":\n");
    }
    text += Deliver(bound.Results(), bound.request().names, own.written);
  }
  if (own.emit.empty()) return text;
  Graph emitted = *graph;
  emitted.source = nullptr;                              // Its ONNX file has no gradients.
  if (NamesOnnxFile(own.emit)) emitted.losses = losses;  // They become outputs.
  job.warn(SaveModel(emitted, own.emit, job.heritage.files, example));
  return text;
}

}  // namespace flatgrad::api
