#include "flatgrad/cli/request_flags.h"

#include "flatgrad/cli/console.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/vocabulary.h"

namespace flatgrad::cli {
namespace {

// A fault of the model is named before any of its inputs.
void CheckOps(const Graph& graph, absl::Span<const ValueId> values) {
  runtime::Vocabulary(graph).Check(graph.Ancestors(values));
}

NamedTensors LoadUpstreams(const Graph& graph, absl::Span<const ValueId> outputs,
                           absl::Span<const std::string> sources) {
  const std::vector<std::string> names = runtime::NamesOf(graph, outputs);
  LoadedArrays loaded = LoadSources(sources, {"output", names, names});
  if (loaded.arrays.empty() && loaded.spare.size() == 1 && names.size() == 1) {
    loaded = LoadSources({absl::StrCat(names[0], "=", sources[0])}, {"output", names, names});
  }
  return loaded.arrays;
}

}  // namespace

void RequestFlags::Declare(Flags& flags) {
  flags.List("-i,--input", "[NAME=]FILE", inputs,
             "Arrays for the inputs: .npz, .npy, .safetensors or IDX");
  flags.List("--output", "NAME", outputs, "Any value's name, or a glob (default: the outputs)");
  model.Declare(flags);
}

void RequestFlags::DeclareGradients(Flags& flags) {
  flags.Group("Gradients");
  flags.List("--loss", "NAME", losses,
             "The value to differentiate, summed (default: the stored loss or only output)");
  flags.List("--upstream", "[NAME=]FILE", upstreams, "In place of a loss, each output's gradient");
  flags.List("--wrt", "NAME", wrt, "Any float value's name, or a glob (default: the parameters)");
  flags.Excludes("--loss", "--upstream");
  flags.Excludes("--loss", "--output");
}

FedRequest RequestFlags::Values() const {
  Graph graph = model.LoadInitialized();
  std::vector<ValueId> values = About(model.path, [&] {
    std::vector<ValueId> chosen = runtime::ChooseOutputs(graph, outputs);
    CheckOps(graph, chosen);
    return chosen;
  });
  NamedTensors fed = ConformInputs(graph, LoadInputs(model.path, graph, values, inputs));
  return {runtime::RequestValues(std::move(graph), std::move(values)), std::move(fed)};
}

FedRequest RequestFlags::Gradients(bool will_run) const {
  Graph graph = model.LoadInitialized();
  std::vector<ValueId> ends;  // Where the gradients start from.
  std::vector<ValueId> asked;
  std::vector<ValueId> both;
  About(model.path, [&] {
    ends = upstreams.empty() ? runtime::ChooseLosses(graph, losses.empty() ? outputs : losses)
                             : runtime::ChooseOutputs(graph, outputs);
    asked = wrt.empty() ? runtime::ChooseTrainable(graph, {}, {}) : runtime::FindValues(graph, wrt);
    both = ends;
    both.insert(both.end(), asked.begin(), asked.end());
    CheckOps(graph, both);
  });
  FedRequest fed;
  NamedTensors* known = will_run || !inputs.empty() ? &fed.inputs : nullptr;
  if (known != nullptr) *known = ConformInputs(graph, LoadInputs(model.path, graph, both, inputs));
  const NamedTensors given = LoadUpstreams(graph, ends, upstreams);
  runtime::Warnings warnings;
  About(model.path, [&] {
    asked = runtime::KeepFloats(graph, asked, wrt, known);
    const std::vector<runtime::Seed> seeds =
        upstreams.empty() ? runtime::SeedsFor(ends)
                          : runtime::AppendUpstreams(graph, ends, given, known);
    fed.request = runtime::RequestGradients(std::move(graph), seeds, asked, {}, &warnings);
  });
  Warn(warnings);
  return fed;
}

runtime::BoundRequest RequestFlags::Run(FedRequest fed) const {
  return About(model.path, [&] {
    runtime::BoundRequest bound(std::move(fed.request), fed.inputs);
    bound.Run();
    return bound;
  });
}

}  // namespace flatgrad::cli
