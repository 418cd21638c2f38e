#include "cli/request_flags.h"

#include <limits>

#include "base/joined.h"
#include "cli/console.h"
#include "io/data/samples/sources.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::cli {
namespace {

std::vector<ValueId> FrozenParameters(const Graph& graph, const TuningFlags& tuning) {
  const std::vector<bool> trained =
      runtime::Marked(graph, runtime::ChooseTrainable(graph, tuning.train, tuning.freeze));
  std::vector<ValueId> frozen = graph.LeavesOf(LeafKind::kParameter);
  std::erase_if(frozen, [&](ValueId value) { return trained[value]; });
  return frozen;
}

// The inputs and parameters that have a direction.
std::vector<ValueId> Directed(const Graph& graph, const NamedTensors& directions) {
  Require(!directions.empty(),
          "no direction is named after an input or a parameter. Give each as NAME=FILE.");
  std::vector<ValueId> values;
  for (const Leaf& leaf : graph.leaves) {
    if (directions.contains(graph.NameOf(leaf.value))) values.push_back(leaf.value);
  }
  return values;
}

// A file may list a weight among its inputs. An array for one takes the place of its stored value.
void TakeFedWeights(Graph& graph, const NamedTensors& fed) {
  for (Leaf& leaf : graph.leaves) {
    const auto found = fed.find(graph.NameOf(leaf.value));
    if (leaf.kind != LeafKind::kInput && found != fed.end()) leaf.data = found->second;
  }
}

// What is differentiated, and with respect to what.
struct Derivative {
  std::vector<ValueId> ends;  // Losses, or the outputs that get upstream gradients or a loss.
  std::vector<ValueId> wrt;
  NamedTensors directions;  // Of --jvp or --hvp.
};

Derivative ChooseDerivative(const RequestFlags& flags, const Graph& graph) {
  const TuningFlags& tuning = flags.tuning;
  Derivative chosen;
  About(flags.model.path, [&] {
    const bool of_outputs = !flags.upstreams.empty() || !flags.outputs.empty() ||
                            (!flags.jvp.empty() && tuning.losses.empty() && tuning.attach.empty());
    chosen.ends =
        of_outputs ? runtime::ChooseOutputs(graph, flags.outputs) : tuning.Ends(flags.model, graph);
    chosen.wrt = flags.wrt.empty() ? runtime::ChooseTrainable(graph, tuning.train, tuning.freeze)
                                   : runtime::FindValues(graph, flags.wrt);
    CheckOps(graph, Joined(chosen.ends, chosen.wrt));
  });
  const std::vector<std::string> direction_files = Joined(flags.jvp, flags.hvp);
  if (direction_files.empty()) return chosen;
  if (flags.wrt.empty()) chosen.wrt = Joined(graph.LeavesOf(LeafKind::kInput), chosen.wrt);
  chosen.directions = flags.LoadFor(graph, chosen.wrt, "value", direction_files);
  if (flags.wrt.empty()) chosen.wrt = Directed(graph, chosen.directions);
  return chosen;
}

}  // namespace

NamedTensors RequestFlags::LoadFor(const Graph& graph, absl::Span<const ValueId> values,
                                   const char* noun, absl::Span<const std::string> sources) const {
  const std::vector<std::string> names = runtime::NamesOf(graph, values);
  LoadedArrays loaded;
  model.files.ReadsAllOpenedBy([&] { loaded = LoadSources(sources, {noun, names, names}); });
  if (loaded.arrays.empty() && loaded.spare.size() == 1 && names.size() == 1) {
    loaded = LoadSources({absl::StrCat(names[0], "=", sources[0])}, {noun, names, names});
  }
  return loaded.arrays;
}

// One damaged bit can make a loop endless. A small body takes this many iterations in seconds.
void DeclareLoopLimit(Flags& flags, int64_t& limit) {
  limit = 2'000'000;
  flags.Integer("--max-iterations", 0, std::numeric_limits<int64_t>::max(), limit,
                "Fail if a loop takes more iterations (default: 2000000; 0 is no limit)");
}

void RequestFlags::Declare(Flags& flags) {
  flags.List("-i,--input", "[NAME=]FILE", inputs,
             "For the inputs: .npz, .npy, .safetensors, IDX, CSV, pictures or a folder of them");
  flags.List("--output", "NAME", outputs, "Any value's name, or a glob (default: the outputs)");
  DeclareLoopLimit(flags, max_iterations);
  model.Declare(flags);
  data.Declare(flags);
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

void RequestFlags::DeclareProducts(Flags& flags) {
  flags.List("--jvp", "[NAME=]FILE", jvp,
             "In place of gradients, how each output moves along these directions");
  flags.List("--hvp", "[NAME=]FILE", hvp,
             "In place of gradients, the Hessian's product with these directions");
  flags.Excludes("--jvp", "--hvp");
  flags.Excludes("--jvp", "--upstream");
}

runtime::Sources RequestFlags::FindInputs(const Graph& graph,
                                          const std::vector<std::string>& more) const {
  model.files.Writes(written);
  model.files.WritesOver(emit, model.path);
  runtime::Sources sources =
      runtime::FindInputSources(graph, Joined(inputs, more), tuning.Labels());
  runtime::ReadsSources(sources, model.files);
  return sources;
}

FedRequest RequestFlags::Values() const {
  Graph graph = model.LoadInitialized();
  const runtime::Sources sources = FindInputs(graph);
  return Values(std::move(graph), sources);
}

FedRequest RequestFlags::Values(Graph graph, const runtime::Sources& sources) const {
  std::vector<ValueId> values = About(model.path, [&] {
    std::vector<ValueId> chosen = runtime::ChooseOutputs(graph, outputs);
    CheckOps(graph, chosen);
    return chosen;
  });
  NamedTensors fed =
      ConformInputs(graph, LoadInputs(model.path, graph, values, sources, data.Options()));
  TakeFedWeights(graph, fed);
  runtime::Request request = runtime::RequestValues(std::move(graph), std::move(values));
  request.control.max_iterations = max_iterations;
  return {std::move(request), std::move(fed)};
}

FedRequest RequestFlags::Gradients() const {
  Graph graph = model.LoadInitialized();
  const runtime::Sources sources = FindInputs(graph);
  Derivative chosen = ChooseDerivative(*this, graph);

  const bool has_inputs = runs() || !inputs.empty();
  LoadedArrays loaded;
  if (has_inputs) {
    loaded = LoadInputs(model.path, graph, Joined(chosen.ends, chosen.wrt), sources, data.Options(),
                        tuning.Labels());
  }
  const std::vector<ValueId> ends =
      About(model.path, [&] { return tuning.Losses(graph, chosen.ends, loaded.arrays); });
  FedRequest fed{.inputs = ConformInputs(graph, loaded)};
  TakeFedWeights(graph, fed.inputs);
  const NamedTensors given = LoadFor(graph, ends, "output", upstreams);

  NamedTensors* known = has_inputs ? &fed.inputs : nullptr;
  const ops::RunControl control = {.max_iterations = max_iterations};
  runtime::Warnings warnings;
  fed.request = About(model.path, [&] {
    chosen.wrt =
        runtime::KeepFloats(graph, chosen.wrt, wrt, known, runtime::SessionEvaluator(0, control));
    const runtime::DerivativeOptions options{FrozenParameters(graph, tuning), !emit.empty()};
    const std::vector<runtime::Seed> seeds =
        upstreams.empty() ? runtime::SeedsFor(ends)
                          : runtime::AppendUpstreams(graph, ends, given, known, control);
    if (jvp.empty() && hvp.empty()) {
      return runtime::RequestGradients(std::move(graph), seeds, chosen.wrt, options, &warnings);
    }
    const std::vector<runtime::Tangent> tangents =
        runtime::AppendTangents(graph, chosen.wrt, chosen.directions, known, control);
    return jvp.empty() ? runtime::RequestHvp(std::move(graph), seeds, tangents, options, &warnings)
                       : runtime::RequestJvp(std::move(graph), ends, tangents, options, &warnings);
  });
  fed.request.control = control;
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
