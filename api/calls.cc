// A model's values and derivatives. Each distinct question gets a session, which the model keeps.
#include <algorithm>

#include "flatgrad/api/model_state.h"
#include "flatgrad/api/option_reader.h"
#include "flatgrad/runtime/recognise/recognise.h"
#include "flatgrad/runtime/request.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad {
namespace api {
namespace {

constexpr size_t kMaxPreparedCalls = 16;

using Names = std::vector<std::string>;

enum class Verb : uint8_t { kRun, kGrad };

// All of a call that decides its session.
struct Question {
  Verb verb = Verb::kRun;
  Names outputs;
  Names losses;
  Names wrt;
  Names freeze;
  Names upstreams;
  Names into;
  std::vector<ValueId> fed_weights;
  bool with_loss = false;
  int64_t memory_limit = 0;

  bool operator==(const Question&) const = default;
};

// The rest of a call.
struct Arguments {
  const Arrays* inputs = nullptr;
  const Arrays* upstreams = nullptr;
  const Arrays* into = nullptr;
  ops::RunControl control;
};

// Where one of a session's inputs is looked for.
struct Source {
  const Arrays* Arguments::*arrays;
  std::string name;
};

}  // namespace

struct PreparedCall {
  Question question;
  std::unique_ptr<runtime::Session> session;
  std::vector<Source> sources;  // For each of the session's inputs.
  Names results;                // For each of its outputs.
};

namespace {

Names KeysOf(const Arrays* arrays) {
  Names names;
  if (arrays == nullptr) return names;
  for (const auto& [name, array] : *arrays) names.push_back(name);
  return names;
}

void ReadGradientOptions(OptionReader& reader, Question& question) {
  reader.Read("loss", question.losses);
  reader.Read("wrt", question.wrt);
  reader.Read("freeze", question.freeze);
}

void ReadOptions(const Options& options, Question& question, Arguments& arguments) {
  OptionReader reader(options);
  if (question.verb == Verb::kRun) {
    reader.Read("outputs", question.outputs);
  } else {
    ReadGradientOptions(reader, question);
    reader.Read("with_loss", question.with_loss);
    if (reader.Read("upstream", arguments.upstreams)) {
      Require(question.losses.empty(), "give either a loss or upstream gradients.");
      Require(!arguments.upstreams->empty(), "option \"upstream\" holds no array.");
    }
  }
  reader.Read("into", arguments.into);
  reader.Read("cancel", arguments.control.cancelled);
  reader.Read("memory_limit", question.memory_limit);
  reader.Read("max_iterations", arguments.control.max_iterations);
  reader.Finish();
  question.upstreams = KeysOf(arguments.upstreams);
  question.into = KeysOf(arguments.into);
}

// The parameters and constants among `inputs`.
std::vector<ValueId> FedWeights(const Model::State& model, const Arrays& inputs) {
  std::vector<ValueId> weights;
  for (const auto& [name, array] : inputs) {
    const ValueId value = model.graph.Find(name);
    if (value == kNoValue || model.leaves[value] == nullptr) {
      const Names known = runtime::NamesOf(model.graph, model.graph.LeavesOf(LeafKind::kInput));
      Refuse("no input or parameter is named ", Quoted(name), ".",
             runtime::DidYouMeanOneOf(name, known), " The model's inputs are ",
             known.empty() ? "none" : runtime::QuotedList(known), ".");
    }
    if (model.leaves[value]->kind != LeafKind::kInput) weights.push_back(value);
  }
  return weights;
}

// A request, and the inputs that it adds to the model's.
struct ExtendedRequest {
  runtime::Request request;
  std::map<ValueId, Source> added;
};

// `inputs` may be null, if there are none yet.
ExtendedRequest AskForGradients(Graph graph, const Question& question, const NamedTensors* inputs) {
  ExtendedRequest extended;
  const std::vector<ValueId> ends = question.upstreams.empty()
                                        ? runtime::ChooseLosses(graph, question.losses)
                                        : runtime::FindValues(graph, question.upstreams);
  const Names end_names = runtime::NamesOf(graph, ends);
  Names patterns = question.wrt;
  if (patterns.empty()) {
    std::ranges::copy_if(question.into, std::back_inserter(patterns), [&](const std::string& name) {
      return !question.with_loss || std::ranges::count(end_names, name) == 0;
    });
  }
  std::vector<ValueId> wrt = patterns.empty() ? runtime::ChooseTrainable(graph, {}, question.freeze)
                                              : runtime::FindValues(graph, patterns);
  wrt = runtime::KeepFloats(graph, wrt, patterns, inputs);
  std::vector<runtime::Seed> seeds = runtime::SeedsFor(ends);
  if (!question.upstreams.empty()) {
    NamedTensors upstreams;
    for (const std::string& name : end_names) upstreams[name] = {};
    const size_t first_added = graph.leaves.size();
    seeds = runtime::AppendUpstreams(graph, ends, upstreams, nullptr);
    for (size_t index = 0; index < seeds.size(); ++index) {
      extended.added[graph.leaves[first_added + index].value] = {&Arguments::upstreams,
                                                                 graph.NameOf(seeds[index].value)};
    }
  }
  runtime::Request& request = extended.request;
  // Without inputs, the graph is for the caller to keep, and stays as written.
  if (inputs != nullptr) runtime::Recognise(graph, ends, wrt);
  request = runtime::RequestGradients(std::move(graph), seeds, wrt, {}, nullptr);
  for (size_t index = 0; question.with_loss && index < ends.size(); ++index) {
    Require(std::ranges::count(wrt, ends[index]) == 0, Quoted(end_names[index]),
            " cannot name both a value and its gradient among the results.");
    request.results.push_back(ends[index]);
    request.names.push_back(end_names[index]);
  }
  return extended;
}

ExtendedRequest Ask(const Graph& graph, const Question& question, const Arguments& arguments) {
  if (question.verb == Verb::kRun) {
    const Names& patterns = question.outputs.empty() ? question.into : question.outputs;
    return {runtime::RequestValues(graph, runtime::ChooseOutputs(graph, patterns))};
  }
  const NamedTensors inputs = Borrowed(*arguments.inputs, "input");
  return AskForGradients(graph, question, &inputs);
}

std::shared_ptr<const PreparedCall> Prepare(const Graph& graph, const Question& question,
                                            const Arguments& arguments) {
  auto [request, added] = Ask(graph, question, arguments);
  for (const std::string& name : question.into) {
    Require(std::ranges::count(request.names, name) > 0, "option \"into\" has a buffer for ",
            Quoted(name), ", but the results are ", runtime::QuotedList(request.names), ".");
  }
  auto call = std::make_shared<PreparedCall>();
  call->question = question;
  call->results = std::move(request.names);
  // A model's own weights never change, so only those that are fed are variables.
  call->session = OrRefuse(runtime::Session::Create(request.graph, request.results,
                                                    question.fed_weights, question.memory_limit));
  for (const Leaf* leaf : call->session->inputs()) {
    const auto found = added.find(leaf->value);
    call->sources.push_back(found != added.end()
                                ? found->second
                                : Source{&Arguments::inputs, request.graph->NameOf(leaf->value)});
  }
  return call;
}

std::shared_ptr<const PreparedCall> FindOrPrepare(const Model::State& model,
                                                  const Question& question,
                                                  const Arguments& arguments) {
  auto& calls = model.calls;
  const auto find = [&]() -> std::shared_ptr<const PreparedCall> {
    const auto found = std::ranges::find(calls, question, &PreparedCall::question);
    if (found == calls.end()) return nullptr;
    std::rotate(calls.begin(), found, found + 1);
    return calls.front();
  };
  std::unique_lock lock(model.mutex);
  if (auto call = find()) return call;
  lock.unlock();  // Other threads keep running meanwhile.
  std::shared_ptr<const PreparedCall> call = Prepare(model.graph, question, arguments);
  lock.lock();
  if (auto other = find()) return other;
  if (calls.size() == kMaxPreparedCalls) calls.pop_back();
  calls.insert(calls.begin(), call);
  return call;
}

using Tensors = absl::InlinedVector<Tensor, 4>;

Tensors BindInputs(const PreparedCall& call, const Arguments& arguments) {
  const Graph& graph = call.session->graph();
  Tensors tensors;
  for (const Leaf* leaf : call.session->inputs()) {
    const Source& source = call.sources[tensors.size()];
    const Arrays& arrays = *(arguments.*source.arrays);
    const auto found = arrays.find(source.name);
    if (found == arrays.end()) {
      if (!leaf->data) runtime::RequireFed(graph, {leaf}, {});
      tensors.push_back(leaf->data);
      continue;
    }
    const Tensor& tensor = tensors.emplace_back(Borrowed(found->second, "input", source.name));
    if (leaf->dtype && leaf->dtype != tensor.dtype()) {
      Refuse("input ", Quoted(source.name), " is declared as ", runtime::DeclaredType(*leaf),
             ", but its array is ", ToString(tensor.type()), ". Arrays are read in place, so ",
             "convert it to ", NameOf(*leaf->dtype), " first.");
    }
    runtime::CheckDeclaredShape(graph, *leaf, tensor.type(), nullptr);
  }
  return tensors;
}

void RequireApart(absl::Span<const Tensor> inputs, absl::Span<const Tensor> outputs,
                  const Names& names) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& output = outputs[index];
    const auto overlaps = [&](const Tensor& other) {
      return other && std::less()(other.data(), output.data() + output.bytes()) &&
             std::less()(output.data(), other.data() + other.bytes());
    };
    if (output && (std::ranges::any_of(inputs, overlaps) ||
                   std::ranges::any_of(outputs.first(index), overlaps))) {
      Refuse("the buffer for ", Quoted(names[index]), " overlaps an input or another result.");
    }
  }
}

// The caller's buffer for each result that has one.
std::vector<Tensor> BindOutputs(const PreparedCall& call, const Arrays& into) {
  std::vector<Tensor> tensors(call.results.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto found = into.find(call.results[index]);
    if (found == into.end()) continue;
    tensors[index] = Borrowed(found->second, "the buffer for", found->first);
    if (found->second.mutable_data() != found->second.data()) {
      Refuse("the buffer for ", Quoted(found->first), " is read-only.");
    }
  }
  return tensors;
}

Arrays Collect(const PreparedCall& call, std::vector<Tensor>& tensors, const Arrays* into) {
  Arrays results = into != nullptr ? *into : Arrays();
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto [entry, added] = results.try_emplace(call.results[index]);
    Array& result = entry->second;
    const TensorType& type = tensors[index].type();
    if (added) {
      result = WritableArray(std::move(tensors[index]));
    } else if (const TensorType given{ToDType(result.type()), result.shape()}; given != type) {
      // The session has written this one elsewhere.
      Refuse("the result ", Quoted(entry->first), " is ", ToString(type), ", but its buffer is ",
             ToString(given), ".");
    }
  }
  return results;
}

absl::StatusOr<Arrays> Answer(const Model::State& model, Verb verb, Arguments arguments,
                              const Options& options) {
  return Entry([&] {
    Question question{.verb = verb, .fed_weights = FedWeights(model, *arguments.inputs)};
    ReadOptions(options, question, arguments);
    const std::shared_ptr<const PreparedCall> call = FindOrPrepare(model, question, arguments);
    const Tensors inputs = BindInputs(*call, arguments);
    std::vector<Tensor> outputs;
    if (arguments.into != nullptr) {
      outputs = BindOutputs(*call, *arguments.into);
      RequireApart(inputs, outputs, call->results);
    }
    arguments.control.RefuseIfCancelled();
    OrRefuse(call->session->Run(inputs, outputs, arguments.control));
    return Collect(*call, outputs, arguments.into);
  });
}

}  // namespace
}  // namespace api

absl::StatusOr<Arrays> Model::Run(const Arrays& inputs, const Options& options) const {
  return api::Answer(*state_, api::Verb::kRun, {&inputs}, options);
}

absl::StatusOr<Arrays> Model::Grad(const Arrays& inputs, const Options& options) const {
  return api::Answer(*state_, api::Verb::kGrad, {&inputs}, options);
}

absl::StatusOr<Model> Model::WithGradients(const Options& options) const {
  return api::Entry([&] {
    api::Question question;
    api::OptionReader reader(options);
    api::ReadGradientOptions(reader, question);
    reader.Finish();
    return api::MakeModel(*api::AskForGradients(state_->graph, question, nullptr).request.graph,
                          state_->heritage.WithoutFile());
  });
}

}  // namespace flatgrad
