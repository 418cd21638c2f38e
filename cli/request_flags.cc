#include "flatgrad/cli/request_flags.h"

#include "flatgrad/cli/console.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::cli {
namespace {

std::vector<ValueId> Joined(std::vector<ValueId> first, absl::Span<const ValueId> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<ValueId> FrozenParameters(const Graph& graph, const TuningFlags& tuning) {
  std::vector<bool> trained(graph.value_count());
  for (const ValueId value : runtime::ChooseTrainable(graph, tuning.train, tuning.freeze)) {
    trained[value] = true;
  }
  std::vector<ValueId> frozen = graph.LeavesOf(LeafKind::kParameter);
  std::erase_if(frozen, [&](ValueId value) { return trained[value]; });
  return frozen;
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
  tuning.Declare(flags);
  flags.List("--upstream", "[NAME=]FILE", upstreams, "In place of a loss, each output's gradient");
  flags.List("--wrt", "NAME", wrt, "Any float value's name, or a glob (default: the parameters)");
  for (const char* loss : {"--loss", "--attach"}) {
    flags.Excludes(loss, "--upstream");
    flags.Excludes(loss, "--output");
  }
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
  About(model.path, [&] {
    ends = upstreams.empty() && outputs.empty() ? tuning.Ends(model, graph)
                                                : runtime::ChooseOutputs(graph, outputs);
    asked = wrt.empty() ? runtime::ChooseTrainable(graph, tuning.train, tuning.freeze)
                        : runtime::FindValues(graph, wrt);
    CheckOps(graph, Joined(ends, asked));
  });
  const bool has_inputs = will_run || !inputs.empty();
  LoadedArrays loaded;
  if (has_inputs) {
    loaded = LoadInputs(model.path, graph, Joined(ends, asked), inputs, tuning.Labels());
  }
  ends = About(model.path, [&] { return tuning.Losses(graph, ends, loaded.arrays); });
  FedRequest fed{.inputs = ConformInputs(graph, loaded)};
  NamedTensors* known = has_inputs ? &fed.inputs : nullptr;
  const NamedTensors given = LoadUpstreams(graph, ends, upstreams);
  runtime::Warnings warnings;
  About(model.path, [&] {
    asked = runtime::KeepFloats(graph, asked, wrt, known);
    const std::vector<ValueId> frozen = FrozenParameters(graph, tuning);
    const std::vector<runtime::Seed> seeds =
        upstreams.empty() ? runtime::SeedsFor(ends)
                          : runtime::AppendUpstreams(graph, ends, given, known);
    fed.request = runtime::RequestGradients(std::move(graph), seeds, asked, frozen, &warnings);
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
