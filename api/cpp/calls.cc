// A model's values and derivatives. Each distinct question gets a session, which the model keeps.
#include <algorithm>

#include "api/cpp/model_state.h"
#include "api/cpp/prepared_call.h"
#include "api/options/reader.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "graph/mirror.h"
#include "graph/signature.h"
#include "runtime/transform/modes/one_run.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/text_feed.h"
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

// The parameters and constants among `inputs`.
std::vector<ValueId> FedWeights(const ModelState& model, const Arrays& inputs,
                                const RequestOptions& asked) {
  std::vector<ValueId> weights;
  for (const auto& [name, array] : inputs) {
    if (!asked.attach.empty() && (name == asked.labels || name == asked.loss.sample_weights))
      continue;
    const ValueId value = model.graph.Find(name);
    if (value == kNoValue || model.leaves[value] == nullptr) {
      const Names known = runtime::NamesOf(model.graph, model.graph.LeavesOf(LeafKind::kInput));
      Refuse("no input or parameter is named ", Quoted(name), ".", DidYouMean(name, known),
             " The model's inputs are ", known.empty() ? "none" : QuotedList(known), ".");
    }
    if (model.leaves[value]->kind != LeafKind::kInput) weights.push_back(value);
  }
  return weights;
}

// The GPU on which the first of these arrays lies that does on any.
std::optional<int> DeviceOf(const Arrays* arrays) {
  if (arrays == nullptr) return std::nullopt;
  for (const auto& [name, array] : *arrays) {
    if (array.on_gpu()) return array.location().gpu;
  }
  return std::nullopt;
}

std::optional<int> DeviceOfInputs(const CallOptions& given) {
  for (const Supply* supply : {&given.inputs, &given.upstreams, &given.tangents}) {
    if (const std::optional<int> index = DeviceOf(supply->arrays)) return index;
  }
  return std::nullopt;
}

// Completes `question` with what the call's arrays decide.
void NoteArrays(const ModelState& model, const CallOptions& given, Question& question) {
  question.upstreams = KeysOf(given.upstreams.arrays);
  question.tangents = KeysOf(given.tangents.arrays);
  question.into = KeysOf(given.into);
  for (const std::optional<int> index : {DeviceOfInputs(given), DeviceOf(given.into)}) {
    std::optional<DeviceChoice>& chosen = question.request.device;
    if (index && (!chosen || (chosen->is_cuda && !chosen->index))) chosen = {true, index};
  }
  if (given.inputs.arrays == nullptr) return;
  question.fed_weights = FedWeights(model, *given.inputs.arrays, question.request);
  const bool needs_sizes = !question.request.attach.empty() || question.call == kJacobian;
  if (!needs_sizes && !question.request.per_sample) return;
  for (const auto& [name, array] : *given.inputs.arrays)
    question.shapes[name] = needs_sizes ? array.shape() : Sizes(array.shape().size());
}

std::shared_ptr<const PreparedCall> FindOrPrepare(const ModelState& model, const Question& question,
                                                  const Options& options, CallOptions& given) {
  if (given.inputs.frame != nullptr || !given.inputs.paths.empty() ||
      !given.upstreams.paths.empty()) {
    // Files may have changed by the next call, so nothing is kept.
    auto call = Prepare(model, question, options, given, Feeding::kOnce);
    given.inputs.arrays = &call->inputs;
    return call;
  }
  auto& calls = model.calls->latest_first;
  const auto find = [&]() -> std::shared_ptr<const PreparedCall> {
    const auto found = std::ranges::find(calls, question, &PreparedCall::question);
    if (found == calls.end()) return nullptr;
    std::rotate(calls.begin(), found, found + 1);
    return calls.front();
  };
  std::unique_lock lock(model.calls->mutex);
  if (auto call = find()) return call;
  lock.unlock();  // Other threads keep running meanwhile.
  std::shared_ptr<const PreparedCall> call =
      Prepare(model, question, options, given, Feeding::kEachCall);
  lock.lock();
  if (auto other = find()) return other;
  if (calls.size() == kMaxPreparedCalls) calls.pop_back();
  calls.insert(calls.begin(), call);
  return call;
}

using Tensors = absl::InlinedVector<Tensor, 4>;

// For an input that is left out, and has no default.
Tensor FilledIn(const Graph& graph, const Leaf& leaf, const Arrays& arrays) {
  const auto is_given = [&](const std::string& name) { return arrays.contains(name); };
  if (!runtime::FollowsFromTokens(graph, leaf, is_given)) runtime::RequireFed(graph, {&leaf}, {});
  return runtime::FilledIn(*graph.signature().preparation.text, graph.NameOf(leaf.value),
                           leaf.dtype, [&](const std::string& name) {
                             return is_given(name) ? Borrowed(arrays.at(name), "input", name)
                                                   : Tensor();
                           });
}

Tensors BindInputs(const ModelState& model, const PreparedCall& call, const CallOptions& given,
                   runtime::Warnings& warnings) {
  const Graph& graph = call.session->graph();
  Tensors tensors;
  for (const Leaf* leaf : call.session->inputs()) {
    if (leaf->value == call.key) {
      Draws& draws = *model.heritage.draws;
      tensors.push_back(given.seed ? runtime::KeyOfRun(*given.seed, 0)
                                   : runtime::KeyOfRun(draws.seed, draws.calls++));
      continue;
    }
    const InputSource& source = call.sources[tensors.size()];
    const Arrays& arrays = *(given.*source.supply).arrays;
    const auto found = arrays.find(source.name);
    if (found == arrays.end() && !leaf->data) {
      tensors.push_back(FilledIn(graph, *leaf, arrays));
      continue;
    }
    if (found == arrays.end()) {
      const bool is_trained = std::ranges::binary_search(model.trained, leaf->value);
      const Device* device = call.session->device();
      tensors.push_back(!is_trained         ? call.stored[tensors.size()]
                        : device != nullptr ? model.placed.Of(*model.leaves[leaf->value], *device)
                                            : model.leaves[leaf->value]->data);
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

// The host and its devices share one space of addresses.
const std::byte* AddressOf(const Tensor& tensor) {
  return tensor.mirror() != nullptr ? tensor.mirror()->address() : tensor.data();
}

// The results whose buffer is an input's. Refuses any other overlap.
std::vector<runtime::Donation> FindShared(absl::Span<const Tensor> inputs,
                                          absl::Span<const Tensor> outputs, const Names& names) {
  std::vector<runtime::Donation> shared;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const Tensor& output = outputs[index];
    if (!output) continue;
    const auto overlaps = [&](const Tensor& other) {
      return other && std::less()(AddressOf(other), AddressOf(output) + output.bytes()) &&
             std::less()(AddressOf(output), AddressOf(other) + other.bytes());
    };
    bool is_apart = std::ranges::none_of(outputs.first(index), overlaps);
    for (int input = 0; input < std::ssize(inputs); ++input) {
      if (!overlaps(inputs[input])) continue;
      is_apart &=
          AddressOf(inputs[input]) == AddressOf(output) && inputs[input].type() == output.type();
      shared.push_back({index, input});
    }
    if (!is_apart) {
      Refuse("the buffer for ", Quoted(names[index]), " overlaps an input or another result. ",
             "To update an input in place, give the very same array as the buffer.");
    }
  }
  return shared;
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
    } else if (Mirror* mirror = tensors[index].mirror()) {
      mirror->OnDevice();  // Another device may have computed it.
    }
  }
  return results;
}

Arrays Answer(const ModelState& model, const PreparedCall& call, const CallOptions& given) {
  runtime::Warnings warnings = call.warnings;
  const Tensors inputs = BindInputs(model, call, given, warnings);
  model.warnings.Add(warnings);
  std::vector<Tensor> outputs;
  std::vector<runtime::Donation> shared;
  if (given.into != nullptr) {
    outputs = BindOutputs(call, *given.into);
    shared = FindShared(inputs, outputs, call.results);
  }
  if (const std::optional<int> index = DeviceOfInputs(given)) {
    const Device* device = &GpuNumber(*index);
    outputs.resize(call.results.size());
    for (Tensor& output : outputs) {
      if (!output) output = runtime::StandInOn(device);
    }
  }
  const ops::RunControl control = {given.cancelled, given.max_iterations};
  control.RefuseIfCancelled();
  OrRefuse(call.session->Run(inputs, outputs, control, shared));
  return Collect(call, outputs, given.into);
}

// The arrays that a run's files or table give. From there on it is a run like any other.
Arrays ReadInputs(const ModelState& model, const Options& options) {
  Settings settings(options, kRun);
  if (settings.request.outputs.empty()) settings.request.outputs = KeysOf(settings.call.into);
  ModelJob job(model);
  Asking asking(job, settings);
  std::vector<ValueId> outputs = asking.ChooseEnds(/*prefers_outputs=*/true);
  asking.CheckOps(outputs);
  return ReadOnlyArrays(asking.Feed(outputs));
}

absl::StatusOr<Arrays> Perform(const ModelState& model, Taker call, const Arrays& inputs,
                               const Arrays* tangents, const Options& options) {
  return Entry([&] {
    Question question{call};
    CallOptions given{.tangents = {tangents}};
    ReadOptions(options, call, {&question.request, &question.request.loss, &given});
    given.inputs.OrElse(inputs, "inputs");
    if (given.upstreams.arrays != nullptr && given.upstreams.arrays->empty()) {
      Refuse("option \"upstream\" holds no array.");
    }
    Arrays read;
    if (call == kRun && given.inputs.arrays == nullptr) {
      read = OnThreads(given.threads, [&] { return ReadInputs(model, options); });
      given.inputs = {&read};
    }
    NoteArrays(model, given, question);
    return OnThreads(given.threads, [&] {
      return Answer(model, *FindOrPrepare(model, question, options, given), given);
    });
  });
}

}  // namespace

Tensor PlacedWeights::Of(const Leaf& leaf, const Device& device) {
  std::unique_lock lock(mutex);
  if (Tensor copy = copies[{&device, leaf.value}]) return copy;
  lock.unlock();
  Tensor copy = leaf.data.On(device);
  lock.lock();
  return copies[{&device, leaf.value}] = std::move(copy);
}

}  // namespace api

absl::StatusOr<Arrays> Model::Run(const Arrays& inputs, const Options& options) const {
  return api::Perform(*state_, api::kRun, inputs, nullptr, options);
}

absl::StatusOr<Arrays> Model::Grad(const Arrays& inputs, const Options& options) const {
  return api::Perform(*state_, api::kGrad, inputs, nullptr, options);
}

absl::StatusOr<Arrays> Model::Jvp(const Arrays& inputs, const Arrays& tangents,
                                  const Options& options) const {
  return api::Perform(*state_, api::kJvp, inputs, &tangents, options);
}

absl::StatusOr<Arrays> Model::Hvp(const Arrays& inputs, const Arrays& tangents,
                                  const Options& options) const {
  return api::Perform(*state_, api::kHvp, inputs, &tangents, options);
}

absl::StatusOr<Arrays> Model::Jacobian(const Arrays& inputs, const Options& options) const {
  return api::Perform(*state_, api::kJacobian, inputs, nullptr, options);
}

absl::StatusOr<Arrays> Model::Hessian(const Arrays& inputs, const Options& options) const {
  return api::Perform(*state_, api::kHessian, inputs, nullptr, options);
}

std::vector<std::string> Model::TakeWarnings() const { return state_->warnings.Take(); }

}  // namespace flatgrad
