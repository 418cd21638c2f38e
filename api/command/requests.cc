// The verbs that compute values and derivatives: run and grad.
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "api/command/listing.h"
#include "api/command/verb_job.h"
#include "api/cpp/jobs.h"
#include "api/cpp/saving.h"
#include "io/arrays/array_file.h"
#include "io/data/tables/csv.h"
#include "io/files/text.h"

namespace flatgrad::api {
namespace {

using runtime::Answer;
using runtime::BoundRequest;
using runtime::Predictions;

bool NamesCsvFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".csv"); }

void RequireArrayFile(const std::string& path) {
  Require(!NamesCsvFile(path), path,
          ": only a trained model's answers for a table or for pictures ",
          "are saved as CSV. Name a .npz, .npy or .safetensors file.");
}

// As it is, unless it would break the line or steer a terminal.
std::string OnOneLine(const std::string& text) {
  return std::ranges::any_of(text, absl::ascii_iscntrl) ? Quoted(text) : text;
}

std::string AnswerLines(const Predictions& predictions) {
  std::string text;
  for (const Answer& answer : predictions.answers) {
    if (answer.is_gap) {
      text += '\n';
      continue;
    }
    if (!answer.file.empty()) absl::StrAppend(&text, OnOneLine(answer.file), ": ");
    if (answer.numbers.empty()) {
      absl::StrAppendFormat(&text, "%s (%.1f%%)", OnOneLine(answer.label),
                            100 * answer.probability);
    }
    for (size_t index = 0; index < answer.numbers.size(); ++index) {
      absl::StrAppendFormat(&text, "%s%s: %.7g", index > 0 ? ", " : "",
                            OnOneLine(predictions.targets[index]), answer.numbers[index]);
    }
    text += '\n';
  }
  return text;
}

std::string AnswerTable(const Predictions& predictions) {
  const Answer& last = predictions.answers.back();  // Never a gap.
  std::vector<std::string> header;
  if (!last.file.empty()) header.emplace_back("file");
  for (const std::string& target : predictions.targets) header.push_back(CsvCell(target));
  if (last.numbers.empty()) header.emplace_back("probability");
  std::string text = absl::StrJoin(header, ",") + "\n";
  // Each answer stays beside its row. Quotes keep a row of one empty cell from being a blank line.
  const std::string empty_row = header.size() == 1 ? "\"\"" : std::string(header.size() - 1, ',');
  for (const Answer& answer : predictions.answers) {
    if (answer.is_gap) {
      absl::StrAppend(&text, empty_row, "\n");
      continue;
    }
    if (!answer.file.empty()) absl::StrAppend(&text, CsvCell(answer.file), ",");
    if (answer.numbers.empty())
      absl::StrAppend(&text, CsvCell(answer.label), ",", answer.probability, ",");
    for (const double number : answer.numbers) absl::StrAppendFormat(&text, "%.9g,", number);
    text.back() = '\n';
  }
  return text;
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

std::string Deliver(const Predictions& predictions, const std::string& path) {
  if (predictions.answers.empty() || !TakesAnswers(path)) {
    RequireArrayFile(path);
    return Deliver(predictions.values, predictions.names, path);
  }
  if (path.empty()) return AnswerLines(predictions);
  SaveText(AnswerTable(predictions), path);
  return "";
}

}  // namespace

std::string RunModel(const Invocation& invocation) {
  VerbJob job(invocation);
  const std::string& path = job.settings.command.written;
  Asking asking = job.StartAsking();
  if (!asking.sources().only_arrays()) {
    const auto keeping =
        TakesAnswers(path) ? runtime::Keeping::kAnswersOnly : runtime::Keeping::kValuesToo;
    return Deliver(PredictJob(job, job.settings, asking.sources(), keeping), path);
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
  std::string text;
  if (runs) {
    const BoundRequest bound = job.RunOnce(std::move(fed));
    if (const std::optional<double> loss = bound.Loss(); loss && own.written.empty()) {
      text = absl::StrCat("The loss is ", *loss, ". ",
                          job.derivative == kHvp ? "Hessian-vector products" : "Gradients", ":\n");
    }
    text += Deliver(bound.Results(), bound.request().names, own.written);
  }
  if (!own.emit.empty()) SaveModel(*graph, own.emit, job.heritage.files);
  return text;
}

}  // namespace flatgrad::api
