#include "api/cpp/asking.h"

#include "api/cpp/boundary.h"
#include "base/joined.h"
#include "io/data/inputs/opener.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::api {
namespace {

std::vector<ValueId> FrozenParameters(const Graph& graph, const RequestOptions& asked) {
  const std::vector<bool> trained =
      runtime::Marked(graph, runtime::ChooseTrainable(graph, asked.train, asked.freeze));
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

// The graph's last inputs are for `values`, in their order.
void NoteAdded(const Graph& graph, absl::Span<const ValueId> values, Supply CallOptions::*supply,
               FedRequest& fed) {
  const Leaf* leaf = &graph.leaves[graph.leaves.size() - values.size()];
  for (const ValueId value : values) fed.added[leaf++->value] = {supply, graph.NameOf(value)};
}

void AddToResults(absl::Span<const ValueId> losses, runtime::Request& request) {
  for (const ValueId loss : losses) {
    const std::string& name = request.graph->NameOf(loss);
    Require(std::ranges::count(request.names, name) == 0, Quoted(name),
            " cannot name both a value and its derivative among the results.");
    request.results.push_back(loss);
    request.names.push_back(name);
  }
}

}  // namespace

runtime::Sources FindInputs(Job& job, const Names& paths, const std::string& new_labels) {
  RequireDataFiles();
  runtime::Sources sources = runtime::FindInputSources(job.graph, paths, new_labels);
  runtime::ReadsSources(sources, job.heritage.files);
  return sources;
}

Asking::Asking(Job& job, const Settings& settings, Feeding feeding)
    : job_(job),
      graph_(job.graph),
      settings_(settings),
      asked_(settings.request),
      feeding_(feeding) {
  const Names& paths = settings.call.inputs.paths;
  if (!paths.empty()) sources_ = FindInputs(job, paths, NewLabels());
}

std::vector<ValueId> Asking::ChooseEnds(bool prefers_outputs) const {
  return job_.OnModel([&]() -> std::vector<ValueId> {
    if (!asked_.attach.empty()) {
      return {runtime::ChooseOneOutput(graph_, asked_.head, runtime::SessionEvaluator())};
    }
    const bool of_outputs = asked_.losses.empty() && (prefers_outputs || !asked_.outputs.empty());
    return of_outputs ? runtime::ChooseOutputs(graph_, asked_.outputs)
                      : runtime::ChooseLosses(graph_, asked_.losses);
  });
}

void Asking::CheckOps(absl::Span<const ValueId> values) const {
  job_.OnModel([&] { runtime::Vocabulary(graph_).Check(graph_.Ancestors(values)); });
}

NamedTensors Asking::Feed(std::vector<ValueId>& ends, absl::Span<const ValueId> more) {
  const runtime::SessionEvaluator evaluator;
  runtime::LoadedArrays loaded;
  if (const Arrays* arrays = settings_.call.inputs.arrays) {
    loaded.arrays = Borrowed(*arrays, "input");
  } else if (feeding_ != Feeding::kNever) {
    RequireDataFiles();
    job_.OnData(sources_, [&] {
      loaded = runtime::ReadInputs(graph_, sources_, Joined(ends, more), NewLabels(),
                                   {settings_.data, evaluator, job_.warnings});
    });
    job_.ShowWarnings();
  }
  if (!asked_.attach.empty()) {
    const runtime::LossChoice choice{asked_.attach, ends.front(), asked_.labels};
    job_.OnModel([&] { ends = {runtime::AttachLoss(graph_, choice, loaded.arrays, evaluator)}; });
  }
  if (feeding_ != Feeding::kOnce) return loaded.arrays;
  for (const Leaf& leaf : graph_.leaves) {
    const auto found = loaded.arrays.find(graph_.NameOf(leaf.value));
    if (found == loaded.arrays.end()) continue;
    const auto conform = [&] {
      return runtime::Conform(graph_, leaf, found->second, &job_.warnings);
    };
    found->second =
        loaded.paths.empty() ? conform() : About(loaded.paths.at(found->first), conform);
  }
  job_.ShowWarnings();
  return loaded.arrays;
}

NamedTensors Asking::ArraysFor(const Supply& supply, absl::Span<const ValueId> values,
                               const char* noun) {
  if (supply.arrays != nullptr) return Borrowed(*supply.arrays, "array");
  if (supply.paths.empty()) return {};
  RequireDataFiles();
  const Names names = runtime::NamesOf(graph_, values);
  const runtime::Receivers receivers{noun, names, names};
  runtime::LoadedArrays loaded;
  job_.heritage.files.ReadsAllOpenedBy([&] { loaded = LoadSources(supply.paths, receivers); });
  if (loaded.arrays.empty() && loaded.spare.size() == 1 && names.size() == 1) {
    loaded = LoadSources({absl::StrCat(names[0], "=", supply.paths[0])}, receivers);
  }
  return loaded.arrays;
}

FedRequest Asking::Request(Taker call, bool savable) {
  const CallOptions& given = settings_.call;
  std::vector<ValueId> ends =
      ChooseEnds(call == kRun || call == kJvp || given.upstreams.is_given());
  std::vector<ValueId> wrt;
  if (call != kRun) {
    wrt = job_.OnModel([&] {
      return asked_.wrt.empty() ? runtime::ChooseTrainable(graph_, asked_.train, asked_.freeze)
                                : runtime::FindValues(graph_, asked_.wrt);
    });
  }
  CheckOps(Joined(ends, wrt));
  const bool directions_choose = given.tangents.is_given() && asked_.wrt.empty();
  if (directions_choose) wrt = Joined(graph_.LeavesOf(LeafKind::kInput), wrt);
  const NamedTensors directions = ArraysFor(given.tangents, wrt, "value");
  if (directions_choose) wrt = Directed(graph_, directions);

  FedRequest fed{.inputs = Feed(ends, wrt)};
  // A file may list a weight among its inputs. Its array takes the place of the stored value.
  if (feeding_ == Feeding::kOnce) runtime::SetWeights(graph_, fed.inputs);
  fed.request = call == kRun ? runtime::RequestValues(std::move(graph_), std::move(ends))
                             : Derive(call, savable, ends, wrt, directions, fed);
  fed.request.control = {given.cancelled, given.max_iterations};
  fed.request.memory_limit = asked_.memory_limit;
  fed.request.backend = &asked_.backend();
  job_.ShowWarnings();
  return fed;
}

runtime::Request Asking::Derive(Taker call, bool savable, absl::Span<const ValueId> ends,
                                absl::Span<const ValueId> wrt, const NamedTensors& directions,
                                FedRequest& fed) {
  const CallOptions& given = settings_.call;
  const NamedTensors upstreams = ArraysFor(given.upstreams, ends, "output");
  const ops::RunControl control = {given.cancelled, given.max_iterations};
  const NamedTensors* example = feeding_ == Feeding::kNever ? nullptr : &fed.inputs;
  NamedTensors* known = feeding_ == Feeding::kOnce ? &fed.inputs : nullptr;
  return job_.OnModel([&] {
    const std::vector<ValueId> floats = runtime::KeepFloats(graph_, wrt, asked_.wrt, example,
                                                            runtime::SessionEvaluator(0, control));
    runtime::DerivativeOptions options{.savable = savable};
    // A model's kept plans read every parameter where it lies, frozen or not.
    if (feeding_ != Feeding::kEachCall) options.frozen = FrozenParameters(graph_, asked_);
    std::vector<runtime::Seed> seeds = runtime::SeedsFor(ends);
    if (given.upstreams.is_given()) {
      seeds = runtime::AppendUpstreams(graph_, ends, upstreams, known, control);
      if (!known) NoteAdded(graph_, runtime::ValuesOf(seeds), &CallOptions::upstreams, fed);
    }
    std::vector<runtime::Tangent> tangents;
    if (call != kGrad) {
      tangents = runtime::AppendTangents(graph_, floats, directions, known, control);
      if (!known) NoteAdded(graph_, floats, &CallOptions::tangents, fed);
    }
    runtime::Warnings* warnings = &job_.warnings;
    if (call == kJvp)
      return runtime::RequestJvp(std::move(graph_), ends, tangents, options, warnings);
    runtime::Request request =
        call == kGrad
            ? runtime::RequestGradients(std::move(graph_), seeds, floats, options, warnings)
            : runtime::RequestHvp(std::move(graph_), seeds, tangents, options, warnings);
    if (asked_.return_loss) AddToResults(runtime::ValuesOf(seeds), request);
    return request;
  });
}

}  // namespace flatgrad::api
