#include "api/cpp/prepared_call.h"

#include <algorithm>

#include "base/about.h"
#include "base/joined.h"
#include "base/wording.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::api {
namespace {

// No globs, since each has an array.
Names Exactly(const Graph& graph, const Names& names) {
  Require(runtime::NamesOf(graph, runtime::FindValues(graph, names)) == names,
          "arrays go by exact names, but these are ", QuotedList(names), ".");
  return names;
}

// Where a call's options name no values, its arrays do.
void NameByArrays(const Question& question, const Graph& graph, const Asking& asking,
                  RequestOptions& asked) {
  const bool gives_outputs = question.call == kRun || question.call == kJvp;
  if (asked.outputs.empty()) {
    asked.outputs = gives_outputs ? question.into : Exactly(graph, question.upstreams);
  }
  if (question.call == kJvp || question.call == kHvp) {
    Require(!question.tangents.empty(), "no tangent is given.");
    asked.wrt = Exactly(graph, question.tangents);
  }
  if (question.call != kGrad || !asked.wrt.empty()) return;
  asked.wrt = question.into;
  if (asked.wrt.empty() || !asked.return_loss) return;
  for (const ValueId loss : asking.ChooseEnds(/*prefers_outputs=*/false)) {
    std::erase(asked.wrt, graph.NameOf(loss));
  }
  if (asked.attach.empty()) return;
  // An attached loss is not in the graph yet.
  std::erase_if(asked.wrt, [&](const std::string& name) { return graph.Find(name) == kNoValue; });
}

}  // namespace

std::shared_ptr<const PreparedCall> Prepare(const ModelState& model, const Question& question,
                                            const Options& options, const CallOptions& given,
                                            Feeding feeding) {
  Settings settings(options, question.call);
  settings.request.device = question.request.device;
  settings.call = given;
  Job job{model.graph};
  // No pass may take a fed constant's stored value for granted.
  for (const ValueId value : question.fed_weights) {
    job.graph.FindLeaf(value)->kind = LeafKind::kParameter;
  }
  Asking asking(job, settings, feeding);
  NameByArrays(question, job.graph, asking, settings.request);
  const auto [request, inputs, added, key] = asking.Request(question.call);
  for (const std::string& name : question.into) {
    Require(std::ranges::count(request.names, name) > 0, "option \"into\" has a buffer for ",
            Quoted(name), ", but the results are ", QuotedList(request.names), ".");
  }
  auto call = std::make_shared<PreparedCall>(PreparedCall{.question = question,
                                                          .results = request.names,
                                                          .warnings = std::move(job.warnings),
                                                          .key = key});
  call->session = OrRefuse(runtime::Session::Create(
      request.graph, request.results,
      Joined(Joined(request.variables, question.fed_weights), model.trained), request.memory_limit,
      *request.backend));
  for (const Leaf* leaf : call->session->inputs()) {
    const auto found = added.find(leaf->value);
    const InputSource input{&CallOptions::inputs, request.graph->NameOf(leaf->value)};
    call->sources.push_back(found == added.end() ? input : found->second);
    const bool stays = call->session->device() != nullptr && leaf->data &&
                       !std::ranges::binary_search(model.trained, leaf->value) &&
                       std::ranges::count(question.fed_weights, leaf->value) == 0;
    const auto place = [&] { return runtime::Placed(leaf->data, *call->session->device()); };
    call->stored.push_back(stays ? About(Quoted(input.name), place) : leaf->data);
  }
  if (feeding == Feeding::kOnce) call->inputs = ReadOnlyArrays(inputs);
  return call;
}

}  // namespace flatgrad::api
