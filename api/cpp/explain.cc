#include "flatgrad/explain.h"

#include "api/cpp/asking.h"
#include "api/cpp/explaining.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "io/arrays/array_file.h"
#include "io/data/inputs/explain.h"
#include "io/data/pictures/overlay.h"
#include "io/files/output_file.h"
#include "io/files/paths.h"
#include "io/files/text.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace api {
namespace {

using runtime::DataExplanation;
using runtime::Dataset;

constexpr size_t kSamplesInText = 20;

runtime::Opened Open(const Job& job, const Settings& settings, const runtime::Sources& sources,
                     ValueId output, const runtime::DataContext& context) {
  runtime::Opened opened;
  if (const Arrays* arrays = settings.call.inputs.arrays) {
    opened.arrays = Borrowed(*arrays, "input");
  } else {
    opened =
        OpenInputs(job.graph, sources,
                   {.use = runtime::Use::kRunning, .values = {output}, .keeps_ids = true}, context);
    if (!sources.tables.empty()) RequireKnownWords(job.graph, sources, opened);
  }
  for (const auto& [name, array] : opened.arrays) opened.samples[name] = runtime::SamplesOf(array);
  return opened;
}

// Files are prepared as the inputs are, so a baseline may be a picture or a row too.
NamedTensors Baselines(Job& job, const Settings& settings, const runtime::DataContext& context,
                       ValueId output) {
  const Supply& supply = settings.call.baselines;
  if (supply.arrays != nullptr) return Borrowed(*supply.arrays, "baseline");
  if (supply.paths.empty()) return {};
  const runtime::Sources sources = FindInputs(job, supply.paths);
  if (!sources.only_arrays())
    return runtime::ReadInputs(job.graph, sources, {output}, "", context).arrays;
  const Names inputs = runtime::NamesOf(job.graph, job.graph.LeavesOf(LeafKind::kInput));
  NamedTensors arrays =
      KeepLast(FindArrays(sources.arrays, {"input", inputs, inputs, inputs})).arrays;
  Require(!arrays.empty(),
          "no array of --baseline is named like an input. Write --baseline NAME=FILE.");
  return arrays;
}

// The input that a picture file shows.
const runtime::Samples& PicturesIn(const Dataset& data, const runtime::Opened& opened,
                                   const std::string& path) {
  const runtime::Samples* pictures = nullptr;
  for (const auto& [name, samples] : data.samples()) {
    const bool is_known = opened.preparation.picture && opened.preparation.picture->name == name;
    if (!ChannelAxisOf(samples->type().shape) || (pictures != nullptr && !is_known)) continue;
    pictures = samples.get();
  }
  Require(pictures != nullptr, path, ": no input holds pictures. Name a .csv, .npy or .npz file.");
  Require(data.size() <= kMaxOverlays, path, ": there are ", data.size(),
          " pictures, and one file shows up to ", kMaxOverlays,
          ". Name a .npy file, or explain fewer.");
  return *pictures;
}

std::string PictureOf(const runtime::Samples& pictures, const DataExplanation& found,
                      const std::string& path) {
  for (const auto& [name, map] : found.maps) {
    const bool fits = found.layer.empty() ? map.shape() == pictures.type().shape : map.rank() == 3;
    if (fits) return OverlaysAsPng(pictures.All(), map);
  }
  Refuse(path, ": no map has rows and columns to lay over the pictures. Name a .npy or .npz file.");
}

// With their samples where the inputs have them.
NamedTensors AsGiven(const Graph& graph, const Dataset& data, const DataExplanation& found) {
  NamedTensors maps = found.maps;
  for (auto& [name, map] : maps) {
    if (!found.layer.empty()) continue;
    map = data.is_one_batch() ? map.Reshaped({map.shape().begin() + 1, map.shape().end()})
                              : WithAxisMoved(map, 0, graph.signature().ports.BatchAxisOf(name));
  }
  return maps;
}

Explanation Public(DataExplanation found, runtime::Opened opened) {
  Explanation result{.method = found.method, .columns = std::move(found.columns)};
  const size_t count = found.outcomes.size();
  const size_t width = opened.ids.columns.size();
  const bool has_ids = opened.ids.cells.size() == width * count;
  if (has_ids) result.id_columns = std::move(opened.ids.headings);
  result.samples.resize(count);
  for (size_t index = 0; index < count; ++index) {
    const explaining::Outcome& outcome = found.outcomes[index];
    Explanation::Sample& sample =
        result.samples[index] = {.target_class = outcome.target,
                                 .score = outcome.score,
                                 .baseline_score = outcome.baseline_score,
                                 .steps = outcome.steps,
                                 .tokens = std::move(found.parts[index].tokens),
                                 .weights = std::move(found.parts[index].weights)};
    if (outcome.target < std::ssize(found.classes)) sample.label = found.classes[outcome.target];
    if (opened.pictures.size() == count) sample.file = opened.pictures[index];
    if (has_ids)
      sample.ids.assign(&opened.ids.cells.data()[index * width],
                        &opened.ids.cells.data()[(index + 1) * width]);
  }
  return result;
}

absl::StatusOr<Explanation> ExplainFrom(const Model& model, const Options& options,
                                        const Arrays* arrays,
                                        absl::FunctionRef<runtime::Sources(Job&)> find) {
  return Entry([&] {
    Settings settings(options, kExplain);
    settings.call.inputs.arrays = arrays;
    ModelJob job(model);
    Explanation result =
        OnThreads(settings.call.threads, [&] { return ExplainJob(job, settings, find(job)); });
    result.text = ExplanationText(result, settings.explain.top, kSamplesInText);
    result.warnings = InOptionWords(std::exchange(job.warnings, {}));
    return result;
  });
}

}  // namespace

Explanation ExplainJob(Job& job, const Settings& settings, const runtime::Sources& sources) {
  if constexpr (!Keeps("explain")) RefuseLeftOut("the code for explanations", "explain");
  RequireDataFiles();
  const std::string& path = settings.explain.saved;
  Require(!HasExtension(path, {".jpg", ".jpeg"}), path, ": a picture is saved as .png.");
  job.heritage.files.Writes(path);
  const runtime::SessionEvaluator evaluator = EvaluatorFor(job, settings);
  const runtime::DataContext context{settings.data, evaluator, job.warnings};
  const ValueId output = job.OnModel([&] {
    const ValueId scores = runtime::ChooseScores(job.graph, settings.request.outputs, evaluator);
    evaluator.Check(job.graph, {scores});
    return scores;
  });
  Explanation result;
  NamedTensors maps;
  std::string picture;
  job.OnData(sources, [&] {
    runtime::Opened opened = Open(job, settings, sources, output, context);
    const Dataset data = Dataset::Of(job.graph, {output}, opened.samples, &job.warnings, evaluator);
    const runtime::Samples* pictures =
        HasExtension(path, {".png"}) ? &PicturesIn(data, opened, path) : nullptr;
    DataExplanation found = ExplainData(job.graph, opened, data,
                                        {.options = settings.explain,
                                         .output = output,
                                         .wrt = settings.request.wrt,
                                         .baselines = Baselines(job, settings, context, output),
                                         .memory_limit = settings.request.memory_limit},
                                        context);
    if (pictures != nullptr) picture = PictureOf(*pictures, found, path);
    maps = AsGiven(job.graph, data, found);
    result = Public(std::move(found), std::move(opened));
  });
  job.ShowWarnings();
  result.maps = ReadOnlyArrays(maps);
  if (path.empty()) return result;
  if (picture.empty() && !HasExtension(path, {".csv"})) {
    OrRefuse(SaveArrayFile(maps, path));
    return result;
  }
  Require(!picture.empty() || !result.samples[0].weights.empty(), path,
          ": there are no columns or tokens to list. Name a .png, .npy or .npz file.");
  // Both show the samples themselves.
  SaveText(picture.empty() ? ExplanationTable(result, settings.explain.top) : picture, path,
           PrivacyOfCopy(job.heritage.files.inputs(), path));
  return result;
}

}  // namespace api

absl::StatusOr<Explanation> Explain(const Model& model, const Arrays& inputs,
                                    const Options& options) {
  return api::ExplainFrom(model, options, &inputs, [](api::Job&) { return runtime::Sources(); });
}

absl::StatusOr<Explanation> ExplainFiles(const Model& model, absl::Span<const std::string> paths,
                                         const Options& options) {
  return api::ExplainFrom(model, options, nullptr, [&](api::Job& job) {
    return api::FindInputs(job, {paths.begin(), paths.end()});
  });
}

absl::StatusOr<Explanation> Explain(const Model& model, const DataFrame& frame,
                                    const Options& options) {
  return api::ExplainFrom(model, options, nullptr,
                          [&](api::Job&) { return api::SourcesOf(frame); });
}

}  // namespace flatgrad
