// The verb explain.
#include <nlohmann/json.hpp>

#include "api/command/verb_job.h"
#include "api/cpp/explaining.h"
#include "io/files/json.h"

namespace flatgrad::api {
namespace {

using Json = nlohmann::ordered_json;

Json JsonOf(const Explanation& explanation, size_t index, int64_t top) {
  const Explanation::Sample& sample = explanation.samples[index];
  Json json;
  if (!sample.file.empty()) json["file"] = sample.file;
  for (size_t at = 0; at < sample.ids.size(); ++at)
    json["ids"][explanation.id_columns[at]] = sample.ids[at];
  json["class"] = sample.target_class;
  if (!sample.label.empty()) json["label"] = sample.label;
  json["score"] = sample.score;
  if (sample.steps > 0) {
    json["baseline_score"] = sample.baseline_score;
    json["steps"] = sample.steps;
  }
  for (const auto& [name, weight] : explanation.Ranked(index)) {
    json["parts"].push_back({{"name", name}, {"weight", weight}});
    if (std::cmp_equal(json["parts"].size(), top)) break;
  }
  return json;
}

}  // namespace

std::string ExplainModel(const Invocation& invocation) {
  VerbJob job(invocation);
  const Settings& settings = job.settings;
  const Explanation found = ExplainJob(job, settings, job.StartAsking().sources());
  const int64_t top = settings.explain.top;
  if (!settings.command.json) {
    if (!settings.explain.saved.empty()) return "";
    const bool has_lists = !found.samples[0].weights.empty();
    return ExplanationText(found, top, found.samples.size()) +
           (has_lists ? "" : "To see the map, save it with -o as a .png or .npy file.\n");
  }
  std::string text = absl::StrCat("{\"method\": \"", found.method, "\", \"samples\": [");
  for (size_t index = 0; index < found.samples.size(); ++index) {
    absl::StrAppend(&text, index > 0 ? ",\n" : "\n", JsonText(JsonOf(found, index, top)));
  }
  return text + "\n]}\n";
}

}  // namespace flatgrad::api
