// An explanation's columns and tokens in order, for a terminal or a spreadsheet.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "api/cpp/explaining.h"
#include "base/wording.h"
#include "graph/origin.h"
#include "io/data/tables/csv.h"

namespace flatgrad {
namespace {

constexpr int64_t kUsualTop = 10;  // In a terminal. A file has all.
constexpr int kBarLength = 20;

std::vector<Explanation::Part> Top(const Explanation& explanation, size_t sample, int64_t top) {
  std::vector<Explanation::Part> parts = explanation.Ranked(sample);
  if (top > 0 && top < std::ssize(parts)) parts.resize(top);
  return parts;
}

std::string Heading(const Explanation::Sample& sample, size_t index) {
  std::string text = !sample.file.empty()  ? sample.file
                     : !sample.ids.empty() ? absl::StrJoin(sample.ids, ", ")
                                           : absl::StrCat("sample ", index + 1);
  absl::StrAppendFormat(
      &text, ": %s scores %.5g",
      sample.label.empty() ? absl::StrCat("output ", sample.target_class) : sample.label,
      sample.score);
  if (sample.steps > 0)
    absl::StrAppendFormat(&text, ", and %.5g at the baseline", sample.baseline_score);
  return Harmless(text) + "\n";
}

}  // namespace

std::vector<Explanation::Part> Explanation::Ranked(size_t sample) const {
  std::vector<Part> parts;
  if (sample >= samples.size()) return parts;
  const Sample& own = samples[sample];
  for (const std::vector<std::string>* names : {&columns, &own.tokens}) {
    for (const std::string& name : *names) {
      if (parts.size() < own.weights.size()) parts.push_back({name, own.weights[parts.size()]});
    }
  }
  std::ranges::stable_sort(parts, std::greater(), [](const Part& part) {
    return std::isnan(part.weight) ? HUGE_VAL : std::fabs(part.weight);
  });
  return parts;
}

std::string api::ExplanationText(const Explanation& explanation, int64_t top, size_t most_samples) {
  std::string text;
  const size_t count = explanation.samples.size();
  for (size_t sample = 0; sample < std::min(count, most_samples); ++sample) {
    text += Heading(explanation.samples[sample], sample);
    const auto parts = Top(explanation, sample, top > 0 ? top : kUsualTop);
    for (const auto& [name, weight] : parts) {
      const double share = std::fabs(weight / parts[0].weight);
      const std::string bar(share > 0 ? std::lround(kBarLength * share) : 0,
                            weight < 0 ? '-' : '+');
      absl::StrAppendFormat(&text, "  %10.4g  %-*s  %s\n", weight, kBarLength, bar, Harmless(name));
    }
  }
  if (count > most_samples) {
    absl::StrAppend(&text, "... and ",
                    Counted(static_cast<int64_t>(count - most_samples), "more sample"), "\n");
  }
  return text;
}

std::string api::ExplanationTable(const Explanation& explanation, int64_t top) {
  RequireDataFiles();
  std::string text = "sample,";
  for (const std::string& column : explanation.id_columns)
    absl::StrAppend(&text, CsvCell(column), ",");
  text += "class,part,weight\n";
  for (size_t index = 0; index < explanation.samples.size(); ++index) {
    const Explanation::Sample& sample = explanation.samples[index];
    std::string start = absl::StrCat(index + 1, ",");
    for (const std::string& id : sample.ids) absl::StrAppend(&start, CsvCell(id), ",");
    start += sample.label.empty() ? absl::StrCat(sample.target_class) : CsvCell(sample.label);
    for (const auto& [name, weight] : Top(explanation, index, top))
      absl::StrAppendFormat(&text, "%s,%s,%.7g\n", start, CsvCell(name), weight);
  }
  return text;
}

}  // namespace flatgrad
