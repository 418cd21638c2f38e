#include "runtime/execute/sessions/request.h"

#include "base/about.h"
#include "base/joined.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/recognise/stabilise.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {
namespace {

// `array` is the `role` of `owner`, a value of `type`.
Tensor ConformTo(const std::string& owner, const TensorType& type, const char* role,
                 const Tensor& array) {
  Require(array.shape() == type.shape, owner, " is ", ToString(type), ", but its ", role, " is ",
          ToString(array.type()), ". The two must have one shape.");
  return Convert(array, type.dtype, owner);
}

// Adds an input that is named after `value`, and returns it, and then it in that value's dtype.
std::pair<ValueId, ValueId> AppendInputFor(Graph& graph, ValueId value, const char* suffix) {
  const std::string name = graph.NameOf(value) + suffix;
  const ValueId input = AppendInput(graph, name);
  return {input, graph.Append("cast_like", {input, value}, name + ".cast")};
}

// Each result goes by the name of the value at its place in `namesakes`.
Request RequestDerivatives(Graph graph, std::vector<ValueId> results,
                           absl::Span<const ValueId> namesakes, absl::Span<const Seed> seeds,
                           absl::Span<const ValueId> wrt, const DerivativeOptions& options) {
  Request request{.results = std::move(results), .names = NamesOf(graph, namesakes)};
  request.variables = VariablesFor(graph, wrt, options);
  for (const Seed& seed : seeds) {
    if (seed.upstream == kNoValue) request.losses.push_back(seed.value);
  }
  graph.outputs.insert(graph.outputs.end(), request.results.begin(), request.results.end());
  request.graph = std::make_shared<Graph>(std::move(graph));
  return request;
}

}  // namespace

void JoinPieces(Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
                const DerivativeOptions& options) {
  if (!options.savable) return Recognise(graph, results, wrt);
  Stabilise(graph, wrt);
}

std::vector<ValueId> VariablesFor(const Graph& graph, absl::Span<const ValueId> wrt,
                                  const DerivativeOptions& options) {
  std::vector<ValueId> variables;
  const std::vector<bool> is_wrt = Marked(graph, wrt);
  const std::vector<bool> is_frozen = Marked(graph, options.frozen);
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput) continue;
    if (is_wrt[leaf.value] || (leaf.kind == LeafKind::kParameter && !is_frozen[leaf.value])) {
      variables.push_back(leaf.value);
    }
  }
  return variables;
}

std::vector<Seed> AppendUpstreams(Graph& graph, absl::Span<const ValueId> outputs,
                                  const NamedTensors& upstreams, NamedTensors* inputs,
                                  const ops::RunControl& control) {
  const std::vector<TensorType> types =
      inputs == nullptr ? std::vector<TensorType>()
                        : SessionEvaluator(0, control).TypesOf(graph, outputs, *inputs);
  std::vector<Seed> seeds;
  std::vector<std::string> missing;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string name = graph.NameOf(outputs[index]);
    const auto found = upstreams.find(name);
    if (inputs == nullptr ? found == upstreams.end() : !IsFloat(types[index].dtype)) continue;
    if (found == upstreams.end()) {
      missing.push_back(name);
      continue;
    }
    const auto [input, upstream] = AppendInputFor(graph, outputs[index], ".upstream");
    seeds.push_back({outputs[index], upstream});
    if (inputs != nullptr) {
      (*inputs)[graph.NameOf(input)] =
          ConformTo("output " + Quoted(name), types[index], "upstream gradient", found->second);
    }
  }
  Require(missing.empty(), "no upstream gradient is given for output ", QuotedList(missing),
          ". Give one array for each float output, or choose among the outputs with --output.");
  Require(!seeds.empty(), "no float among the outputs, ", QuotedList(NamesOf(graph, outputs)),
          ", has an upstream gradient.");
  return seeds;
}

std::vector<Tangent> AppendTangents(Graph& graph, absl::Span<const ValueId> wrt,
                                    const NamedTensors& directions, NamedTensors* inputs,
                                    const ops::RunControl& control) {
  const std::vector<std::string> names = NamesOf(graph, wrt);
  std::vector<TensorType> types;
  if (inputs != nullptr) {
    std::vector<std::string> missing = names;
    std::erase_if(missing, [&](const std::string& name) { return directions.contains(name); });
    Require(missing.empty(), "no direction is given for ", QuotedList(missing),
            ". Give one array for each value that the product is taken with respect to.");
    types = SessionEvaluator(0, control).TypesOf(graph, wrt, *inputs);
  }
  std::vector<Tangent> tangents;
  for (size_t index = 0; index < wrt.size(); ++index) {
    const auto [input, direction] = AppendInputFor(graph, wrt[index], ".tangent");
    tangents.push_back({wrt[index], direction});
    if (inputs == nullptr) continue;
    (*inputs)[graph.NameOf(input)] =
        ConformTo(Quoted(names[index]), types[index], "direction", directions.at(names[index]));
  }
  return tangents;
}

Request RequestValues(Graph graph, std::vector<ValueId> values) {
  Recognise(graph, values);
  Request request{.names = NamesOf(graph, values)};
  request.results = std::move(values);
  request.graph = std::make_shared<Graph>(std::move(graph));
  return request;
}

Request RequestGradients(Graph graph, absl::Span<const Seed> seeds, absl::Span<const ValueId> wrt,
                         const DerivativeOptions& options, Warnings* warnings) {
  JoinPieces(graph, ValuesOf(seeds), wrt, options);
  std::vector<ValueId> results = AppendGradients(graph, seeds, wrt, warnings);
  return RequestDerivatives(std::move(graph), std::move(results), wrt, seeds, wrt, options);
}

Request RequestJvp(Graph graph, absl::Span<const ValueId> outputs,
                   absl::Span<const Tangent> tangents, const DerivativeOptions& options,
                   Warnings* warnings) {
  const std::vector<ValueId> wrt = ValuesOf(tangents);
  JoinPieces(graph, outputs, wrt, options);
  std::vector<ValueId> results = AppendJvp(graph, outputs, tangents, warnings);
  return RequestDerivatives(std::move(graph), std::move(results), outputs, {}, wrt, options);
}

Request RequestHvp(Graph graph, absl::Span<const Seed> seeds, absl::Span<const Tangent> tangents,
                   const DerivativeOptions& options, Warnings* warnings) {
  const std::vector<ValueId> wrt = ValuesOf(tangents);
  JoinPieces(graph, ValuesOf(seeds), wrt, options);
  std::vector<ValueId> results = AppendHvp(graph, seeds, tangents, warnings);
  return RequestDerivatives(std::move(graph), std::move(results), wrt, seeds, wrt, options);
}

BoundRequest::BoundRequest(Request request, const NamedTensors& inputs)
    : request_(std::move(request)),
      session_(
          OrRefuse(Session::Create(request_.graph, Joined(request_.results, request_.losses),
                                   request_.variables, request_.memory_limit, *request_.backend))),
      inputs_(Feed(*request_.graph, session_->inputs(), inputs)),
      outputs_(request_.results.size() + request_.losses.size()) {
  const Device* device = session_->device();
  if (device == nullptr) return;
  for (size_t index = 0; index < inputs_.size(); ++index) {
    inputs_[index] = About(Quoted(request_.graph->NameOf(session_->inputs()[index]->value)),
                           [&] { return inputs_[index].On(*device); });
  }
  for (Tensor& output : outputs_) output = StandInOn(device);
}

void BoundRequest::Run() {
  OrRefuse(session_->Run(inputs_, outputs_, request_.control));
  for (size_t index = 0; index < request_.losses.size(); ++index) {
    RequireFloatLoss(*request_.graph, request_.losses[index],
                     outputs_[request_.results.size() + index]);
  }
}

NamedTensors BoundRequest::Results() const {
  NamedTensors results;
  for (size_t index = 0; index < request_.names.size(); ++index) {
    results[request_.names[index]] = outputs_[index];
  }
  return results;
}

std::optional<double> BoundRequest::Loss() const {
  if (request_.losses.empty()) return std::nullopt;
  double sum = 0;
  for (size_t index = request_.results.size(); index < outputs_.size(); ++index) {
    for (const double element : outputs_[index].ToDoubles()) sum += element;
  }
  return sum;
}

}  // namespace flatgrad::runtime
