#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/console.h"
#include "cli/request_flags.h"
#include "cli/verbs.h"
#include "io/data/inputs/predict.h"
#include "io/data/tables/csv.h"
#include "io/files/text.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad::cli {
namespace {

using runtime::Answer;
using runtime::Predictions;

struct Options {
  RequestFlags request;
  std::vector<std::string> more_inputs;
};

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

void DeliverPredictions(const Predictions& predictions, const std::string& path) {
  if (predictions.answers.empty() || (!path.empty() && !NamesCsvFile(path))) {
    RequireArrayFile(path);
    return Deliver(predictions.values, predictions.names, path);
  }
  if (path.empty()) return Print(AnswerLines(predictions));
  SaveText(AnswerTable(predictions), path);
}

ExitStatus Run(const Options& options) {
  const RequestFlags& request = options.request;
  Graph graph = request.model.LoadInitialized();
  const runtime::Sources sources = request.FindInputs(graph, options.more_inputs);
  if (sources.only_arrays()) {
    RequireArrayFile(options.request.written);
    const runtime::BoundRequest bound = request.Run(request.Values(std::move(graph), sources));
    Deliver(bound.Results(), bound.request().names, options.request.written);
    return kDone;
  }
  runtime::Warnings warnings;
  const DataOptions reading = request.data.Options();
  Predictions predictions;
  AboutModel(request.model.path, sources, [&] {
    predictions = runtime::Predict(graph, sources, request.outputs, reading,
                                   runtime::SessionEvaluator(), &warnings);
  });
  Warn(warnings);
  DeliverPredictions(predictions, options.request.written);
  return kDone;
}

}  // namespace

Action DefineRun(Flags& flags) {
  const auto options = std::make_shared<Options>();
  options->request.Declare(flags);
  flags.Rest("INPUTS", "FILE", options->more_inputs,
             "More inputs, as the shell gives for -i *.jpg");
  flags.Text("-o", "FILE", options->request.written,
             "Save as .npz, .npy or .safetensors, or answers as .csv (default: print)");
  flags.Examples(R"(
  flatgrad run model.onnx -i inputs.npz -o outputs.npz
  flatgrad run model.fg -i pixels=picture.npy --output 'dense*/relu'
  flatgrad run trained.fg -i photo.jpg
  flatgrad run trained.fg -i new.csv -o answers.csv)");
  return [options] { return Run(*options); };
}

}  // namespace flatgrad::cli
