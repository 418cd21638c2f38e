#include "api/cpp/scorecard.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "api/cpp/messages.h"
#include "base/refusal.h"
#include "io/files/json.h"

namespace flatgrad::api {
namespace {

using Line = std::vector<std::string>;
using runtime::Assessment;

constexpr size_t kMostClassesInAMatrix = 1000;
constexpr size_t kMostClassesShown = 20;  // A wider matrix fits no terminal.

struct ClassCounts {
  int64_t labelled = 0;
  int64_t predicted = 0;
  int64_t right = 0;

  // Each is NaN if it would be a share of nothing.
  double precision() const { return Share(right, predicted); }
  double recall() const { return Share(right, labelled); }
  double f1() const { return Share(2 * right, labelled + predicted); }

  static double Share(int64_t part, int64_t all) {
    return all == 0 ? NAN : static_cast<double>(part) / static_cast<double>(all);
  }
};

std::vector<ClassCounts> CountsByClass(const Assessment& found) {
  std::vector<ClassCounts> counts(found.classes.size());
  for (const auto& [classes, count] : found.confusion) {
    counts[classes.first].labelled += count;
    counts[classes.second].predicted += count;
    if (classes.first == classes.second) counts[classes.first].right = count;
  }
  return counts;
}

std::string Percent(double share) {
  return std::isnan(share) ? "-" : absl::StrFormat("%.1f%%", 100 * share);
}

std::string Figure(double number) {
  if (std::isnan(number)) return "-";
  return std::abs(number) < 1e3 ? absl::StrFormat("%.4g", number) : absl::StrFormat("%.0f", number);
}

// The first column lines up on the left, and the others on the right.
std::string Aligned(const std::vector<Line>& lines) {
  const auto letters = [](const std::string& text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  };
  std::vector<int64_t> widths(lines[0].size());
  for (const Line& line : lines) {
    for (size_t at = 0; at < line.size(); ++at)
      widths[at] = std::max(widths[at], letters(line[at]));
  }
  std::string text = "\n";
  for (const Line& line : lines) {
    for (size_t at = 0; at < line.size(); ++at) {
      const std::string padding(widths[at] - letters(line[at]), ' ');
      text += at == 0 ? line[at] + padding : "  " + padding + line[at];
    }
    text += '\n';
  }
  return text;
}

std::string MatrixText(const Scorecard& card, absl::Span<const ClassCounts> counts) {
  std::vector<Line> lines = {{"true \\ predicted"}};
  Line last = {"precision"};
  for (size_t place = 0; place < counts.size(); ++place) {
    lines[0].push_back(OnOneLine(card.classes[place]));
    Line& line = lines.emplace_back(Line{OnOneLine(card.classes[place])});
    for (const int64_t count : card.confusion[place]) line.push_back(absl::StrCat(count));
    line.push_back(Percent(counts[place].recall()));
    last.push_back(Percent(counts[place].precision()));
  }
  lines[0].emplace_back("recall");
  lines.push_back(last);
  return Aligned(lines);
}

std::string MistakesText(const Assessment& found) {
  std::vector<std::array<int64_t, 3>> mistakes;  // The commonest sort first.
  for (const auto& [classes, count] : found.confusion) {
    if (classes.first != classes.second)
      mistakes.push_back({-count, classes.first, classes.second});
  }
  if (mistakes.empty()) return "";
  std::ranges::sort(mistakes);
  mistakes.resize(std::min(mistakes.size(), kMostClassesShown));
  std::vector<Line> lines = {{"commonest mistakes", "taken for", "times"}};
  for (const auto& [count, label, predicted] : mistakes) {
    lines.push_back({OnOneLine(found.classes[label]), OnOneLine(found.classes[predicted]),
                     absl::StrCat(-count)});
  }
  return Aligned(lines);
}

void AddClasses(const Assessment& found, Scorecard& card, Json& json) {
  const std::vector<ClassCounts> counts = CountsByClass(found);
  ClassCounts all;
  for (const ClassCounts& each : counts) {
    all.labelled += each.labelled;
    all.right += each.right;
    json["precision"].push_back(each.precision());
    json["recall"].push_back(each.recall());
    json["f1"].push_back(each.f1());
  }
  card.accuracy = all.recall();
  json["accuracy"] = all.recall();
  json["classes"] = card.classes = found.classes;
  if (counts.size() <= kMostClassesInAMatrix) {
    card.confusion.assign(counts.size(), std::vector<int64_t>(counts.size()));
    for (const auto& [classes, count] : found.confusion) {
      card.confusion[classes.first][classes.second] = count;
    }
    for (const std::vector<int64_t>& row : card.confusion) json["confusion"].push_back(row);
  }
  absl::StrAppendFormat(&card.text, "accuracy  %.2f%% (%d of %d)\n", 100 * all.recall(), all.right,
                        all.labelled);
  card.text += counts.size() <= kMostClassesShown ? MatrixText(card, counts) : MistakesText(found);
}

void AddErrors(const Assessment& found, Scorecard& card, Json& json) {
  std::vector<Line> lines = {{"errors", "mean absolute", "root mean squared", "largest", "R2"}};
  double totals[3] = {};
  for (const auto& [target, mae, rmse, largest, r2] : found.errors) {
    card.errors.push_back({target, mae, rmse, largest, r2});
    lines.push_back({OnOneLine(target), Figure(mae), Figure(rmse), Figure(largest), Figure(r2)});
    Json& entry = json["errors"].emplace_back();
    entry["target"] = target;
    entry["mae"] = mae;
    entry["rmse"] = rmse;
    entry["max_error"] = largest;
    entry["r2"] = r2;
    totals[0] += mae;
    totals[1] += rmse * rmse;
    totals[2] += r2;
  }
  const auto columns = static_cast<double>(found.errors.size());
  json["mae"] = totals[0] / columns;
  json["rmse"] = std::sqrt(totals[1] / columns);
  json["r2"] = totals[2] / columns;
  card.text += Aligned(lines);
}

}  // namespace

Scorecard ScorecardOf(const Assessment& assessment) {
  Scorecard card{.samples = assessment.samples, .loss = assessment.loss};
  card.text = absl::StrFormat("samples   %d\nloss      %.6g\n", card.samples, card.loss);
  Json json;
  json["samples"] = card.samples;
  json["loss"] = card.loss;
  card.perplexity = assessment.perplexity;
  if (card.perplexity) {
    absl::StrAppendFormat(&card.text, "perplexity %.5g\n", *card.perplexity);
    json["perplexity"] = *card.perplexity;
  }
  if (!assessment.classes.empty()) AddClasses(assessment, card, json);
  if (!assessment.errors.empty()) AddErrors(assessment, card, json);
  card.json = JsonText(json) + "\n";
  return card;
}

}  // namespace flatgrad::api
