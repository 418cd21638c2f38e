#include "runtime/debug/check.h"

#include <filesystem>
#include <memory>

#include "base/wording.h"
#include "cli/console.h"
#include "cli/request_flags.h"
#include "cli/verbs.h"
#include "io/arrays/array_file.h"
#include "io/files/output_file.h"
#include "io/models/model_file.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::cli {
namespace {

namespace fs = std::filesystem;

struct Options {
  RequestFlags request;
  bool json = false;
  bool ieee = false;
  std::string extract;
  std::optional<double> tolerance;
};

// Each source is FILE, or NAME=FILE for a file of one array.
NamedTensors LoadDumps(const Graph& graph, absl::Span<const std::string> sources) {
  NamedTensors dumps;
  for (const std::string& source : sources) {
    std::error_code error;
    if (fs::exists(source, error) || source.find('=') == std::string::npos) {
      for (auto& [name, array] : OrRefuse(LoadArrayFile(source))) {
        Require(!name.empty(), source, ": its array has no name. Write --against NAME=FILE.");
        dumps[name] = std::move(array);
      }
      continue;
    }
    Receivers receivers{"value"};
    for (ValueId value = 0; value < graph.value_count(); ++value) {
      receivers.known.insert(receivers.known.end(),
                             {graph.NameOf(value), graph.NameOf(value) + ".grad"});
    }
    receivers.wanted = receivers.known;
    for (auto& [name, array] : LoadSources({source}, receivers).arrays)
      dumps[name] = std::move(array);
  }
  Require(sources.empty() || !dumps.empty(), "the files of --against hold no array");
  return dumps;
}

CheckResult RunCheck(const Options& options) {
  const RequestFlags& request = options.request;
  const TuningFlags& tuning = request.tuning;
  Graph graph = request.model.LoadInitialized();
  CheckOptions check{.wrt = request.wrt,
                     .ieee = options.ieee,
                     .tolerance = options.tolerance,
                     .max_iterations = request.max_iterations};
  std::vector<ValueId> ends;
  About(request.model.path, [&] {
    const bool has_loss =
        !tuning.losses.empty() || !tuning.attach.empty() ||
        (request.upstreams.empty() && request.outputs.empty() && !graph.losses.empty());
    ends = has_loss ? tuning.Ends(request.model, graph)
                    : runtime::ChooseOutputs(graph, request.outputs);
    CheckOps(graph, ends);
    if (check.wrt.empty() && !(tuning.train.empty() && tuning.freeze.empty())) {
      check.wrt =
          runtime::NamesOf(graph, runtime::ChooseTrainable(graph, tuning.train, tuning.freeze));
    }
  });
  const LoadedArrays loaded = LoadInputs(request.model.path, graph, ends, request.FindInputs(graph),
                                         request.data.Options(), tuning.Labels());
  ends = About(request.model.path, [&] { return tuning.Losses(graph, ends, loaded.arrays); });
  const std::vector<std::string> names = runtime::NamesOf(graph, ends);
  if (!tuning.losses.empty() || !tuning.attach.empty() || !request.outputs.empty())
    check.losses = names;
  check.upstreams = request.LoadFor(graph, ends, "output", request.upstreams);
  Require(request.upstreams.empty() || !check.upstreams.empty(),
          "no array of --upstream is named like ", runtime::QuotedList(names),
          ". Write --upstream NAME=FILE.");
  request.model.files.ReadsAllOpenedBy([&] { check.against = LoadDumps(graph, request.against); });
  const NamedTensors inputs = ConformInputs(graph, loaded);
  return About(request.model.path, [&] { return OrRefuse(Check(graph, inputs, check)); });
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
void SavePage(const CheckResult& result, const ModelFlags& model, const std::string& path) {
  const std::string page = result.Html(fs::path(model.path).filename().native());
  About(path, [&] {
    WriteFile(path, {PrivacyOfCopy(model.files.inputs(), path)},
              [&](ByteSink sink) { sink(page); });
  });
}

ExitStatus Check(const Options& options) {
  std::error_code error;
  Require(!fs::exists(options.extract, error) || fs::is_directory(options.extract, error),
          options.extract, ": --extract needs a folder, and this is a file");
  const CheckResult result = RunCheck(options);
  const std::string saved = options.extract.empty() ? ""
                                                    : Extract(result.faults, options.extract,
                                                              options.request.model.files);
  if (!options.request.written.empty()) {
    SavePage(result, options.request.model, options.request.written);
  }
  Print(options.json ? result.Json() : result.Text() + saved);
  return result.faults.empty() ? kDone : kFoundFault;
}

}  // namespace

Action DefineCheck(Flags& flags) {
  const auto options = std::make_shared<Options>();
  options->request.Declare(flags);
  flags.Switch("--json", options->json, "Print the faults and warnings as JSON");
  flags.Text("--report", "FILE.html", options->request.written, "Save a page that draws the graph");
  flags.Text("--extract", "DIR", options->extract,
             "Save each faulty node with its inputs, as a graph");
  flags.Switch("--ieee", options->ieee, "Make it a fault where plain IEEE rules would give NaN");
  flags.List("--against", "[NAME=]FILE", options->request.against,
             "Compare with another engine's values, and its gradients as NAME.grad");
  flags.Number("--tolerance", 0, 1e6, options->tolerance,
               "How far those may be from ours, relatively (default: by dtype)");
  flags.Needs("--tolerance", "--against");
  options->request.DeclareGradients(flags);
  flags.Examples(R"(
  flatgrad check model.fg -i batch.npz --report report.html
  flatgrad check model.onnx -i batch.npz --loss loss --ieee --extract faults
  flatgrad check model.onnx -i batch.npz --loss loss --against torch.npz)");
  return [options] { return Check(*options); };
}

}  // namespace flatgrad::cli
