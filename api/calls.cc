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

enum class Verb : uint8_t { kRun, kGrad, kJvp, kHvp };

// All of a call that decides its session.
struct Question {
  Verb verb = Verb::kRun;
  Names outputs;
  Names losses;
  Names wrt;
  Names freeze;
  Names upstreams;
  Names tangents;
  Names into;
  std::vector<ValueId> fed_weights;
  bool with_loss = false;
  int64_t memory_limit = 0;

  bool operator==(const Question&) const = default;
};

// The rest of a call.
struct Arguments {
  const Arrays* inputs = nullptr;
  const Arrays* tangents = nullptr;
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
  if (question.verb == Verb::kHvp) return;
  reader.Read("wrt", question.wrt);
  reader.Read("freeze", question.freeze);
  Require(question.wrt.empty() || question.freeze.empty(), "give either \"wrt\" or \"freeze\".");
}

void ReadOptions(const Options& options, Question& question, Arguments& arguments) {
  OptionReader reader(options);
  if (question.verb == Verb::kRun || question.verb == Verb::kJvp) {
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
  question.tangents = KeysOf(arguments.tangents);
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

// Turns a question into a request, on a graph that it adds to.
class Planner {
 public:
  Planner(Graph graph, const Question& question) : graph_(std::move(graph)), question_(question) {
    // No pass may take a fed constant's stored value for granted.
    for (const ValueId value : question.fed_weights) {
      graph_.FindLeaf(value)->kind = LeafKind::kParameter;
    }
  }

  // With null for `inputs`, the request's graph is one that can be saved.
  runtime::Request Request(const NamedTensors* inputs) {
    if (question_.verb == Verb::kRun) {
      std::vector<ValueId> outputs = Outputs();
      return runtime::RequestValues(std::move(graph_), std::move(outputs));
    }
    if (question_.verb == Verb::kJvp) {
      const std::vector<ValueId> outputs = Outputs();
      const std::vector<runtime::Tangent> tangents = Tangents(inputs);
      return runtime::RequestJvp(std::move(graph_), outputs, tangents, {}, nullptr);
    }
    const std::vector<runtime::Seed> seeds = Seeds();
    if (question_.verb == Verb::kHvp) {
      const std::vector<runtime::Tangent> tangents = Tangents(inputs);
      return WithLosses(runtime::RequestHvp(std::move(graph_), seeds, tangents, {}, nullptr),
                        seeds);
    }
    const std::vector<ValueId> wrt = Wrt(seeds, inputs);
    if (inputs != nullptr) {
      std::vector<ValueId> ends = wrt;
      for (const runtime::Seed& seed : seeds) ends.push_back(seed.value);
      runtime::Recognise(graph_, ends, wrt);
    }
    return WithLosses(runtime::RequestGradients(std::move(graph_), seeds, wrt, {}, nullptr), seeds);
  }

  // Null unless the request added this input.
  const Source* SourceOf(ValueId input) const {
    const auto found = added_.find(input);
    return found == added_.end() ? nullptr : &found->second;
  }

 private:
  std::vector<ValueId> Outputs() const {
    return runtime::ChooseOutputs(graph_,
                                  question_.outputs.empty() ? question_.into : question_.outputs);
  }

  // The graph's last inputs are for `names`, in their order.
  void NoteAdded(const Names& names, const Arrays* Arguments::*arrays) {
    const size_t first = graph_.leaves.size() - names.size();
    for (size_t index = 0; index < names.size(); ++index) {
      added_[graph_.leaves[first + index].value] = {arrays, names[index]};
    }
  }

  // No globs, since each has an array.
  std::vector<ValueId> Exactly(const Names& names) const {
    std::vector<ValueId> values = runtime::FindValues(graph_, names);
    Require(runtime::NamesOf(graph_, values) == names, "arrays go by exact names, but these are ",
            runtime::QuotedList(names), ".");
    return values;
  }

  std::vector<runtime::Seed> Seeds() {
    if (question_.upstreams.empty()) {
      return runtime::SeedsFor(runtime::ChooseLosses(graph_, question_.losses));
    }
    NamedTensors upstreams;
    for (const std::string& name : question_.upstreams) upstreams[name] = {};
    std::vector<runtime::Seed> seeds =
        runtime::AppendUpstreams(graph_, Exactly(question_.upstreams), upstreams, nullptr);
    NoteAdded(question_.upstreams, &Arguments::upstreams);
    return seeds;
  }

  std::vector<runtime::Tangent> Tangents(const NamedTensors* inputs) {
    const Names& names = question_.tangents;
    Require(!names.empty(), "no tangent is given.");
    const std::vector<ValueId> wrt = runtime::KeepFloats(graph_, Exactly(names), names, inputs);
    std::vector<runtime::Tangent> tangents = runtime::AppendTangents(graph_, wrt, {}, nullptr);
    NoteAdded(names, &Arguments::tangents);
    return tangents;
  }

  std::vector<ValueId> Wrt(absl::Span<const runtime::Seed> seeds,
                           const NamedTensors* inputs) const {
    Names patterns = question_.wrt.empty() ? question_.into : question_.wrt;
    if (question_.wrt.empty() && question_.with_loss) {
      for (const runtime::Seed& seed : seeds) std::erase(patterns, graph_.NameOf(seed.value));
    }
    const std::vector<ValueId> wrt = patterns.empty()
                                         ? runtime::ChooseTrainable(graph_, {}, question_.freeze)
                                         : runtime::FindValues(graph_, patterns);
    return runtime::KeepFloats(graph_, wrt, patterns, inputs);
  }

  runtime::Request WithLosses(runtime::Request request,
                              absl::Span<const runtime::Seed> seeds) const {
    if (!question_.with_loss) return request;
    for (const runtime::Seed& seed : seeds) {
      const std::string& name = request.graph->NameOf(seed.value);
      Require(std::ranges::count(request.names, name) == 0, Quoted(name),
              " cannot name both a value and its derivative among the results.");
      request.results.push_back(seed.value);
      request.names.push_back(name);
    }
    return request;
  }

  Graph graph_;
  const Question& question_;
  std::map<ValueId, Source> added_;
};

std::shared_ptr<const PreparedCall> Prepare(const Graph& graph, const Question& question,
                                            const Arguments& arguments) {
  const NamedTensors inputs = Borrowed(*arguments.inputs, "input");
  Planner planner(graph, question);
  runtime::Request request = planner.Request(&inputs);
  for (const std::string& name : question.into) {
    Require(std::ranges::count(request.names, name) > 0, "option \"into\" has a buffer for ",
            Quoted(name), ", but the results are ", runtime::QuotedList(request.names), ".");
  }
  auto call = std::make_shared<PreparedCall>();
  call->question = question;
  call->results = std::move(request.names);
  request.variables.insert(request.variables.end(), question.fed_weights.begin(),
                           question.fed_weights.end());
  call->session = OrRefuse(runtime::Session::Create(request.graph, request.results,
                                                    request.variables, question.memory_limit));
  for (const Leaf* leaf : call->session->inputs()) {
    const Source* added = planner.SourceOf(leaf->value);
    call->sources.push_back(added ? *added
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

absl::StatusOr<Arrays> Perform(const Model::State& model, Verb verb, Arguments arguments,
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
  return api::Perform(*state_, api::Verb::kRun, {&inputs}, options);
}

absl::StatusOr<Arrays> Model::Grad(const Arrays& inputs, const Options& options) const {
  return api::Perform(*state_, api::Verb::kGrad, {&inputs}, options);
}

absl::StatusOr<Arrays> Model::Jvp(const Arrays& inputs, const Arrays& tangents,
                                  const Options& options) const {
  return api::Perform(*state_, api::Verb::kJvp, {&inputs, &tangents}, options);
}

absl::StatusOr<Arrays> Model::Hvp(const Arrays& inputs, const Arrays& tangents,
                                  const Options& options) const {
  return api::Perform(*state_, api::Verb::kHvp, {&inputs, &tangents}, options);
}

absl::StatusOr<Model> Model::WithGradients(const Options& options) const {
  return api::Entry([&] {
    api::Question question{api::Verb::kGrad};
    api::OptionReader reader(options);
    api::ReadGradientOptions(reader, question);
    reader.Finish();
    return api::MakeModel(*api::Planner(state_->graph, question).Request(nullptr).graph,
                          state_->heritage.WithoutFile());
  });
}

}  // namespace flatgrad
