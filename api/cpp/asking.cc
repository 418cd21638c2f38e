#include "api/cpp/asking.h"

#include "api/cpp/boundary.h"
#include "api/cpp/jobs.h"
#include "base/joined.h"
#include "io/data/inputs/opener.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/execute/mapping/many_gradients.h"
#include "runtime/transform/batches/lone_sample.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/modes/one_run.h"
#include "runtime/transform/values/text_feed.h"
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

// Its losses go by the names of `ends`.
void AddToResults(absl::Span<const ValueId> ends, absl::Span<const ValueId> losses,
                  runtime::Request& request) {
  for (size_t index = 0; index < losses.size(); ++index) {
    const std::string& name = request.graph->NameOf(ends[index]);
    Require(std::ranges::count(request.names, name) == 0, Quoted(name),
            " cannot name both a value and its derivative among the results.");
    request.results.push_back(losses[index]);
    request.names.push_back(name);
  }
}

// A classifier may give its label beside its scores.
std::vector<ValueId> FloatsAmong(const Graph& graph, absl::Span<const ValueId> outputs,
                                 const NamedTensors& example, const runtime::Evaluator& evaluator) {
  const std::vector<TensorType> types = evaluator.TypesOf(graph, outputs, example);
  std::vector<ValueId> floats;
  for (size_t at = 0; at < types.size(); ++at) {
    if (IsFloat(types[at].dtype)) floats.push_back(outputs[at]);
  }
  Require(!floats.empty(),
          "no output is a float, so none has a Jacobian. Name a value with --output.");
  return floats;
}

// Columns come through partners' partners, which take up to twice as long as partners, and which a
// custom op may lack.
bool AreColumnsFewer(const Graph& graph, absl::Span<const ValueId> outputs,
                     absl::Span<const ValueId> wrt, const NamedTensors& example,
                     const runtime::Evaluator& evaluator) {
  if (graph.custom_ops) return false;
  const std::vector<TensorType> types =
      evaluator.TypesOf(graph, Joined(std::vector(outputs.begin(), outputs.end()), wrt), example);
  int64_t rows = 0;
  int64_t columns = 0;
  for (size_t at = 0; at < types.size(); ++at)
    (at < outputs.size() ? rows : columns) += types[at].size();
  return 2 * columns <= rows;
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
      feeding_(feeding),
      evaluator_(0, {settings.call.cancelled, settings.call.max_iterations}, runtime::HostBackend(),
                 job.kept) {
  runtime::DeclareSampleWeights(graph_, asked_.loss);
  const Supply& supply = settings.call.inputs;
  if (supply.frame != nullptr || !supply.paths.empty())
    sources_ = FindSupplied(job, supply, NewLabels());
}

std::vector<ValueId> Asking::ChooseEnds(bool prefers_outputs) const {
  return job_.OnModel([&]() -> std::vector<ValueId> {
    if (!asked_.attach.empty()) {
      return {runtime::ChooseOneOutput(graph_, asked_.head, evaluator_)};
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
  runtime::LoadedArrays loaded;
  if (const Arrays* arrays = settings_.call.inputs.arrays) {
    loaded.arrays = Borrowed(*arrays, "input");
  } else if (feeding_ != Feeding::kNever) {
    RequireDataFiles();
    std::vector<ValueId> values = Joined(ends, more);
    if (!asked_.loss.sample_weights.empty())
      values.push_back(graph_.Find(asked_.loss.sample_weights));
    job_.OnData(sources_, [&] {
      loaded = runtime::ReadInputs(graph_, sources_, values, NewLabels(),
                                   {settings_.data, evaluator_, job_.warnings});
    });
    job_.ShowWarnings();
  }
  job_.OnModel([&] {
    runtime::FillIn(graph_, runtime::NeededInputs(graph_, Joined(ends, more)), loaded.arrays);
  });
  if (!asked_.attach.empty()) {
    const runtime::LossChoice choice{asked_.attach, ends.front(), asked_.labels, /*adds=*/false,
                                     asked_.loss};
    job_.OnModel([&] { ends = {runtime::AttachLoss(graph_, choice, loaded.arrays, evaluator_)}; });
  }
  if (asked_.per_sample) {
    job_.OnModel(
        [&] { runtime::FitToLoneSamples(graph_, Joined(ends, more), loaded.arrays, evaluator_); });
  }
  if (feeding_ != Feeding::kOnce) return loaded.arrays;
  for (const Leaf& leaf : graph_.leaves) {
    const auto found = loaded.arrays.find(graph_.NameOf(leaf.value));
    if (found == loaded.arrays.end()) continue;
    const auto conform = [&] {
      return runtime::Conform(graph_, leaf, found->second, &job_.warnings);
    };
    const auto path = loaded.paths.find(found->first);
    found->second = path == loaded.paths.end() ? conform() : About(path->second, conform);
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
      ChooseEnds(call == kRun || call == kJvp || call == kJacobian || given.upstreams.is_given());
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
  std::optional<runtime::RandomKeys> keys;
  if (asked_.training_mode) {
    keys = job_.OnModel([&] {
      return runtime::SetModeOfRun(graph_, Joined(ends, wrt), *asked_.training_mode,
                                   runtime::KeyOfRun(settings_.Seed(), 0), &job_.warnings);
    });
  }
  if (call == kRun) {
    fed.request = runtime::RequestValues(std::move(graph_), std::move(ends));
  } else if (call == kJacobian || call == kHessian || asked_.per_sample) {
    fed.request = job_.OnModel([&] { return DeriveMany(call, ends, wrt, fed.inputs, keys); });
  } else {
    fed.request = Derive(call, savable, ends, wrt, directions, fed);
  }
  if (keys) fed.request.variables.push_back(fed.key = keys->step);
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
    const std::vector<ValueId> floats =
        runtime::KeepFloats(graph_, wrt, asked_.wrt, example, evaluator_);
    const runtime::DerivativeOptions options = OptionsOfDerivatives(savable);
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
    const std::vector<ValueId> losses = runtime::ValuesOf(seeds);
    if (asked_.return_loss) AddToResults(losses, losses, request);
    return request;
  });
}

runtime::Request Asking::DeriveMany(Taker call, absl::Span<const ValueId> ends,
                                    absl::Span<const ValueId> wrt, const NamedTensors& inputs,
                                    const std::optional<runtime::RandomKeys>& keys) {
  if constexpr (!Keeps("jacobians"))
    RefuseLeftOut("the code for Jacobians, Hessians and each sample's gradients", "jacobians");
  std::vector<ValueId> rows(ends.begin(), ends.end());
  std::vector<ValueId> sampled;
  if (asked_.per_sample) sampled = runtime::InputsWithSamples(graph_, Joined(rows, wrt), inputs);
  const NamedTensors example = runtime::WithSamples(graph_, sampled, inputs, 0, 1);
  const std::vector<ValueId> floats =
      runtime::KeepFloats(graph_, wrt, asked_.wrt, &example, evaluator_);
  runtime::ManyGradients many{
      call == kHessian ? runtime::Derivative::kHessian : runtime::Derivative::kGradient,
      rows,
      floats,
      /*by_columns=*/false,
      sampled,
      keys,
      asked_.memory_limit};
  if (call == kJacobian) {
    many.derivative = runtime::Derivative::kJacobian;
    many.ends = rows =
        asked_.outputs.empty() ? FloatsAmong(graph_, ends, example, evaluator_) : rows;
    many.by_columns = AreColumnsFewer(graph_, rows, floats, example, evaluator_);
  }
  const runtime::DerivativeOptions options = OptionsOfDerivatives(/*savable=*/false);
  runtime::Request request =
      runtime::RequestManyGradients(std::move(graph_), many, options, &job_.warnings);
  if (asked_.return_loss) AddToResults(ends, request.losses, request);
  return request;
}

runtime::DerivativeOptions Asking::OptionsOfDerivatives(bool savable) const {
  runtime::DerivativeOptions options{.savable = savable};
  // A model's kept plans read every parameter where it lies, frozen or not.
  if (feeding_ != Feeding::kEachCall) options.frozen = FrozenParameters(graph_, asked_);
  return options;
}

}  // namespace flatgrad::api
