// A model's values and derivatives. Each distinct question gets a session, which the model keeps.
#include <algorithm>

#include "api/cpp/model_state.h"
#include "api/cpp/option_reader.h"
#include "api/cpp/prepared_call.h"
#include "base/wording.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace api {
namespace {

constexpr size_t kMaxPreparedCalls = 16;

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
    reader.Read("output", question.outputs);
  } else {
    ReadGradientOptions(reader, question);
    reader.Read("return_loss", question.return_loss);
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
std::vector<ValueId> FedWeights(const ModelState& model, const Arrays& inputs) {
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

std::shared_ptr<const PreparedCall> FindOrPrepare(const ModelState& model, const Question& question,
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

Tensors BindInputs(const PreparedCall& call, const Arguments& arguments,
                   runtime::Warnings& warnings) {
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
    runtime::CheckDeclaredShape(graph, *leaf, tensor.type(), &warnings);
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
    tensors[index] = BorrowedBuffer(found->second, "the buffer for", found->first);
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
    } else if (const TensorType given{ToDType(result.dtype()), result.shape()}; given != type) {
      // The session has written this one elsewhere.
      Refuse("the result ", Quoted(entry->first), " is ", ToString(type), ", but its buffer is ",
             ToString(given), ".");
    }
  }
  return results;
}

absl::StatusOr<Arrays> Perform(const ModelState& model, Verb verb, Arguments arguments,
                               const Options& options) {
  return Entry([&] {
    Question question{.verb = verb, .fed_weights = FedWeights(model, *arguments.inputs)};
    ReadOptions(options, question, arguments);
    const std::shared_ptr<const PreparedCall> call = FindOrPrepare(model, question, arguments);
    runtime::Warnings warnings = call->warnings;
    const Tensors inputs = BindInputs(*call, arguments, warnings);
    model.warnings.Add(warnings);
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
    runtime::Warnings warnings;
    Graph graph = api::WithGradientOutputs(state_->graph, question, warnings);
    graph.source = nullptr;  // Its ONNX file has no gradients.
    const Model model = api::MakeModel(std::move(graph), state_->heritage);
    model.state_->warnings.Add(warnings);
    return model;
  });
}

std::vector<std::string> Model::TakeWarnings() const { return state_->warnings.Take(); }

}  // namespace flatgrad
