#include <filesystem>

#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "base/wording.h"
#include "io/arrays/array_file.h"
#include "io/files/output_file.h"
#include "io/files/paths.h"
#include "io/files/text.h"
#include "io/models/model_file.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace api {
namespace {

namespace fs = std::filesystem;

// The source is FILE, or NAME=FILE for a file of one array.
NamedTensors LoadDump(const Graph& graph, const std::string& source) {
  RequireDataFiles();
  if (Exists(source) || source.find('=') == std::string::npos) {
    NamedTensors arrays = OrRefuse(LoadArrayFile(source));
    Require(!arrays.contains(""), source, ": its array has no name. Write --against NAME=FILE.");
    return arrays;
  }
  Names names;
  for (ValueId value = 0; value < graph.value_count(); ++value) {
    names.insert(names.end(), {graph.NameOf(value), graph.NameOf(value) + ".grad"});
  }
  return runtime::LoadSources({source}, {"value", names, names}).arrays;
}

NamedTensors Dumps(Job& job, const Supply& supply) {
  if (supply.arrays != nullptr) return Borrowed(*supply.arrays, "array");
  NamedTensors dumps;
  job.heritage.files.ReadsAllOpenedBy([&] {
    for (const std::string& source : supply.paths) {
      for (auto& [name, array] : LoadDump(job.graph, source)) dumps[name] = std::move(array);
    }
  });
  Require(supply.paths.empty() || !dumps.empty(), "the files of --against hold no array");
  return dumps;
}

CheckResult RunCheck(Job& job, const Settings& settings) {
  const RequestOptions& asked = settings.request;
  const Supply& upstreams = settings.call.upstreams;
  const Graph& graph = job.graph;
  Asking asking(job, settings);
  const bool has_upstreams =
      upstreams.arrays != nullptr ? !upstreams.arrays->empty() : !upstreams.paths.empty();
  std::vector<ValueId> ends = asking.ChooseEnds(has_upstreams || graph.losses.empty());
  asking.CheckOps(ends);
  CheckOptions check = settings.check;
  check.max_iterations = settings.call.max_iterations;
  check.wrt = asked.wrt;
  if (check.wrt.empty() && !(asked.train.empty() && asked.freeze.empty())) {
    check.wrt = job.OnModel([&] {
      return runtime::NamesOf(graph, runtime::ChooseTrainable(graph, asked.train, asked.freeze));
    });
  }
  const NamedTensors inputs = asking.Feed(ends);
  check.needs_floats = !asked.losses.empty() || !asked.attach.empty() || !asked.outputs.empty();
  check.upstreams = asking.ArraysFor(upstreams, ends, "output");
  Require(upstreams.paths.empty() || !check.upstreams.empty(),
          "no array of --upstream is named like ", QuotedList(runtime::NamesOf(graph, ends)),
          ". Write --upstream NAME=FILE.");
  check.against = Dumps(job, settings.job.against);
  return job.OnModel([&] { return OrRefuse(Check(graph, ends, inputs, check)); });
}

// Returns a line about each file.
std::string Extract(absl::Span<const Finding> faults, const std::string& folder, JobFiles& files) {
  std::string lines;
  for (size_t index = 0; index < faults.size(); ++index) {
    if (!faults[index].reproduction) continue;
    std::error_code error;
    fs::create_directories(folder, error);
    Require(!error, folder, ": cannot make the folder: ", error.message());
    const std::string path = fs::path(folder) / absl::StrCat("fault-", index + 1, ".fg");
    files.Writes(path);
    // It holds the node's inputs, which may be the user's samples.
    OrRefuse(SaveGraph(*faults[index].reproduction, path, {PrivacyOfCopy(files.inputs(), path)}));
    absl::StrAppend(&lines, "Saved node ", Quoted(faults[index].node), " with its inputs as ", path,
                    "\n");
  }
  return lines;
}

// It shows elements of the inputs, such as the least and the greatest.
void SavePage(const CheckResult& result, const Job& job, const std::string& path) {
  SaveText(result.Html(fs::path(job.name).filename().native()), path,
           PrivacyOfCopy(job.heritage.files.inputs(), path));
}

std::vector<CheckReport::Finding> Public(absl::Span<const Finding> findings) {
  std::vector<CheckReport::Finding> shown;
  for (const Finding& found : findings) {
    shown.push_back({found.kind, found.node, found.op, found.input, found.pattern, found.message,
                     found.origin.source, found.origin.module, found.origin.code});
  }
  return shown;
}

}  // namespace

CheckReport CheckJob(Job& job, const Settings& settings) {
  if constexpr (!Keeps("check")) RefuseLeftOut("the gradient debugger", "check");
  const std::string& folder = settings.job.extract;
  Require(!Exists(folder) || IsFolder(folder), folder,
          ": --extract needs a folder, and this is a file");
  job.heritage.files.Writes(settings.job.page);
  const CheckResult result = RunCheck(job, settings);
  const std::string saved =
      folder.empty() ? "" : Extract(result.faults, folder, job.heritage.files);
  if (!settings.job.page.empty()) SavePage(result, job, settings.job.page);
  return {Public(result.faults), Public(result.warnings), result.Text() + saved, result.Json()};
}

}  // namespace api

absl::StatusOr<CheckReport> Check(const Model& model, const Arrays& inputs,
                                  const Options& options) {
  return api::Entry([&] {
    api::Settings settings(options, api::kCheck);
    settings.call.inputs.OrElse(inputs, "inputs");
    api::ModelJob job(model);
    return api::OnThreads(settings.call.threads, [&] { return api::CheckJob(job, settings); });
  });
}

}  // namespace flatgrad
