#include "flatgrad/runtime/request.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "flatgrad/graph/metadata.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/recognise/recognise.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::runtime {
namespace {

std::vector<bool> Marked(const Graph& graph, absl::Span<const ValueId> values) {
  std::vector<bool> marked(graph.value_count());
  for (const ValueId value : values) marked[value] = true;
  return marked;
}

// By value. Those that are not declared are worked out, if there are inputs to do it with.
std::vector<std::optional<DType>> DTypesOf(const Graph& graph, absl::Span<const ValueId> values,
                                           const NamedTensors* inputs,
                                           const ops::RunControl& control) {
  std::vector<std::optional<DType>> dtypes(graph.value_count());
  for (const Leaf& leaf : graph.leaves) dtypes[leaf.value] = leaf.dtype;
  std::vector<ValueId> unknown;
  for (const ValueId value : values) {
    if (!dtypes[value]) unknown.push_back(value);
  }
  if (inputs == nullptr || unknown.empty()) return dtypes;
  const std::vector<TensorType> types = TypesOf(graph, unknown, *inputs, control);
  for (size_t index = 0; index < unknown.size(); ++index) {
    dtypes[unknown[index]] = types[index].dtype;
  }
  return dtypes;
}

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
  const ValueId input = graph.AddUnique(name);
  graph.leaves.push_back({.kind = LeafKind::kInput, .value = input});
  return {input, graph.Append("cast_like", {input, value}, name + ".cast")};
}

// Each result goes by the name of the value at its place in `namesakes`.
Request RequestDerivatives(Graph graph, std::vector<ValueId> results,
                           absl::Span<const ValueId> namesakes, absl::Span<const Seed> seeds,
                           absl::Span<const ValueId> wrt, absl::Span<const ValueId> frozen) {
  Request request{.results = std::move(results), .names = NamesOf(graph, namesakes)};
  const std::vector<bool> is_wrt = Marked(graph, wrt);
  const std::vector<bool> is_frozen = Marked(graph, frozen);
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput) continue;
    if (is_wrt[leaf.value] || (leaf.kind == LeafKind::kParameter && !is_frozen[leaf.value])) {
      request.variables.push_back(leaf.value);
    }
  }
  for (const Seed& seed : seeds) {
    if (seed.upstream == kNoValue) request.losses.push_back(seed.value);
  }
  graph.outputs.insert(graph.outputs.end(), request.results.begin(), request.results.end());
  request.graph = std::make_shared<Graph>(std::move(graph));
  return request;
}

// Marks the values of metadata::kBranchCopies, and refuses one that a pattern names exactly.
std::vector<bool> BranchCopies(const Graph& graph, absl::Span<const std::string> patterns) {
  std::vector<bool> copies(graph.value_count());
  const auto names = graph.metadata.find(metadata::kBranchCopies);
  if (names == graph.metadata.end()) return copies;
  for (const absl::string_view name : absl::StrSplit(names->second, '\n')) {
    if (graph.Find(name) != kNoValue) copies[graph.Find(name)] = true;
  }
  for (const std::string& pattern : patterns) {
    if (graph.Find(pattern) == kNoValue || !copies[graph.Find(pattern)]) continue;
    Refuse("cannot differentiate with respect to ", Quoted(pattern), ": it is inside a branch. ",
           "Name a value that goes into the branch, or one that comes out.");
  }
  return copies;
}

// A plan keeps packed copies of constant weights, which is faster but doubles them. Of a large
// model, the large weights are variables instead, and so are read where they lie in its file.
std::vector<ValueId> WeightsLeftInPlace(const Graph& graph) {
  constexpr int64_t kLargeModelBytes = int64_t{1} << 30;
  constexpr int64_t kLargeWeightBytes = int64_t{1} << 16;
  std::vector<ValueId> large;
  int64_t bytes = 0;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput || !leaf.data || leaf.data.bytes() < kLargeWeightBytes)
      continue;
    large.push_back(leaf.value);
    bytes += leaf.data.bytes();
  }
  return bytes > kLargeModelBytes ? large : std::vector<ValueId>();
}

}  // namespace

std::vector<ValueId> ChooseOutputs(const Graph& graph, absl::Span<const std::string> patterns) {
  if (!patterns.empty()) return FindValues(graph, patterns);
  if (graph.outputs.empty() && !graph.losses.empty()) return Distinct(graph.losses);
  Require(!graph.outputs.empty(), "the graph lists no outputs. Name a value with --output.");
  return Distinct(graph.outputs);
}

std::vector<ValueId> ChooseLosses(const Graph& graph, absl::Span<const std::string> patterns) {
  if (!patterns.empty()) return FindValues(graph, patterns);
  if (!graph.losses.empty()) return graph.losses;
  std::vector<ValueId> outputs = Distinct(graph.outputs);
  Require(outputs.size() == 1, "the graph stores no loss, and has ", outputs.size(), " outputs",
          outputs.empty() ? "" : ": ", QuotedList(NamesOf(graph, outputs)),
          ". Name the loss with --loss, or add one with --attach.");
  return outputs;
}

std::vector<ValueId> ChooseTrainable(const Graph& graph, absl::Span<const std::string> train,
                                     absl::Span<const std::string> freeze) {
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  const std::vector<bool> frozen = Marked(graph, FindParameters(graph, freeze));
  std::vector<ValueId> chosen =
      train.empty() ? graph.LeavesOf(LeafKind::kParameter) : FindParameters(graph, train);
  std::erase_if(chosen, [&](ValueId value) {
    return frozen[value] || !IsFloat(leaves[value]->dtype.value_or(kFloat32));
  });
  return chosen;
}

std::vector<ValueId> KeepFloats(const Graph& graph, absl::Span<const ValueId> wrt,
                                absl::Span<const std::string> patterns, const NamedTensors* inputs,
                                const ops::RunControl& control) {
  const std::vector<std::optional<DType>> dtypes = DTypesOf(graph, wrt, inputs, control);
  for (const std::string& pattern : patterns) {
    const ValueId value = graph.Find(pattern);
    const DType dtype = value == kNoValue ? kFloat32 : dtypes[value].value_or(kFloat32);
    if (IsFloat(dtype)) continue;
    Refuse("cannot differentiate with respect to ", Quoted(pattern), ": it is ", NameOf(dtype),
           ", and only floats have gradients.");
  }
  const std::vector<bool> copies = BranchCopies(graph, patterns);
  std::vector<ValueId> floats;
  for (const ValueId value : wrt) {
    if (IsFloat(dtypes[value].value_or(kFloat32)) && !copies[value]) floats.push_back(value);
  }
  Require(!floats.empty(), "there is no float ",
          patterns.empty() ? "parameter" : "among " + QuotedList(NamesOf(graph, wrt)),
          " to differentiate with respect to. Name an input or any other value with --wrt.");
  return floats;
}

std::vector<Seed> AppendUpstreams(Graph& graph, absl::Span<const ValueId> outputs,
                                  const NamedTensors& upstreams, NamedTensors* inputs,
                                  const ops::RunControl& control) {
  const std::vector<TensorType> types =
      inputs == nullptr ? std::vector<TensorType>() : TypesOf(graph, outputs, *inputs, control);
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
    types = TypesOf(graph, wrt, *inputs, control);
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
  std::vector<std::string> names = NamesOf(graph, values);
  Recognise(graph, values);
  std::vector<ValueId> variables = WeightsLeftInPlace(graph);
  return {std::make_shared<Graph>(std::move(graph)),
          std::move(values),
          std::move(names),
          {},
          std::move(variables)};
}

Request RequestGradients(Graph graph, absl::Span<const Seed> seeds, absl::Span<const ValueId> wrt,
                         absl::Span<const ValueId> frozen, Warnings* warnings) {
  std::vector<ValueId> results = AppendGradients(graph, seeds, wrt, warnings);
  return RequestDerivatives(std::move(graph), std::move(results), wrt, seeds, wrt, frozen);
}

Request RequestJvp(Graph graph, absl::Span<const ValueId> outputs,
                   absl::Span<const Tangent> tangents, absl::Span<const ValueId> frozen,
                   Warnings* warnings) {
  std::vector<ValueId> results = AppendJvp(graph, outputs, tangents, warnings);
  return RequestDerivatives(std::move(graph), std::move(results), outputs, {}, ValuesOf(tangents),
                            frozen);
}

Request RequestHvp(Graph graph, absl::Span<const Seed> seeds, absl::Span<const Tangent> tangents,
                   absl::Span<const ValueId> frozen, Warnings* warnings) {
  std::vector<ValueId> results = AppendHvp(graph, seeds, tangents, warnings);
  const std::vector<ValueId> wrt = ValuesOf(tangents);
  return RequestDerivatives(std::move(graph), std::move(results), wrt, seeds, wrt, frozen);
}

BoundRequest::BoundRequest(Request request, const NamedTensors& inputs)
    : request_(std::move(request)) {
  std::vector<ValueId> outputs = request_.results;
  outputs.insert(outputs.end(), request_.losses.begin(), request_.losses.end());
  session_ = OrRefuse(Session::Create(request_.graph, std::move(outputs), request_.variables));
  inputs_ = Feed(*request_.graph, session_->inputs(), inputs);
}

void BoundRequest::Run() {
  OrRefuse(session_->Run(inputs_, outputs_, request_.control));
  for (size_t index = 0; index < request_.losses.size(); ++index) {
    const Tensor& loss = outputs_[request_.results.size() + index];
    if (IsFloat(loss.dtype())) continue;
    Refuse("the loss ", Quoted(request_.graph->NameOf(request_.losses[index])), " is ",
           ToString(loss.type()), ", and only floats have gradients.");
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
