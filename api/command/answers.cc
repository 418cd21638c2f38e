#include "api/command/answers.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "api/cpp/messages.h"
#include "base/refusal.h"
#include "io/data/tables/csv.h"

namespace flatgrad::api {
namespace {

using runtime::Answer;

}  // namespace

std::string AnswerLines(const runtime::Predictions& predictions) {
  std::string text;
  for (const Answer& answer : predictions.answers) {
    if (answer.is_gap) {
      text += '\n';
      continue;
    }
    if (!answer.file.empty()) absl::StrAppend(&text, OnOneLine(answer.file), ": ");
    for (const std::string& id : answer.ids) {
      absl::StrAppend(&text, OnOneLine(id), &id == &answer.ids.back() ? ": " : ", ");
    }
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

std::string AnswerTable(const runtime::Predictions& predictions) {
  const Answer& last = predictions.answers.back();  // Never a gap.
  std::vector<std::string> header;
  if (!last.file.empty()) header.emplace_back("file");
  for (const std::string& column : predictions.id_columns) header.push_back(CsvCell(column));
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
    for (const std::string& id : answer.ids) absl::StrAppend(&text, CsvCell(id), ",");
    if (answer.numbers.empty())
      absl::StrAppend(&text, CsvCell(answer.label), ",", answer.probability, ",");
    for (const double number : answer.numbers) absl::StrAppendFormat(&text, "%.9g,", number);
    text.back() = '\n';
  }
  return text;
}

}  // namespace flatgrad::api
