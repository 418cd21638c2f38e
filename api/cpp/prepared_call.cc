#include "api/cpp/prepared_call.h"

#include <algorithm>

#include "base/joined.h"
#include "base/wording.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::api {
namespace {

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
  runtime::Request Request(const NamedTensors* inputs, runtime::Warnings& warnings) {
    if (question_.verb == Verb::kRun) {
      std::vector<ValueId> outputs = Outputs();
      return runtime::RequestValues(std::move(graph_), std::move(outputs));
    }
    if (question_.verb == Verb::kJvp) {
      const std::vector<ValueId> outputs = Outputs();
      const std::vector<runtime::Tangent> tangents = Tangents(inputs);
      return runtime::RequestJvp(std::move(graph_), outputs, tangents, {}, &warnings);
    }
    const std::vector<runtime::Seed> seeds = Seeds();
    if (question_.verb == Verb::kHvp) {
      const std::vector<runtime::Tangent> tangents = Tangents(inputs);
      return WithLosses(runtime::RequestHvp(std::move(graph_), seeds, tangents, {}, &warnings),
                        seeds);
    }
    const std::vector<ValueId> wrt = Wrt(seeds, inputs);
    return WithLosses(runtime::RequestGradients(std::move(graph_), seeds, wrt,
                                                {.savable = inputs == nullptr}, &warnings),
                      seeds);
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
    const std::vector<ValueId> wrt =
        runtime::KeepFloats(graph_, Exactly(names), names, inputs, runtime::SessionEvaluator());
    std::vector<runtime::Tangent> tangents = runtime::AppendTangents(graph_, wrt, {}, nullptr);
    NoteAdded(names, &Arguments::tangents);
    return tangents;
  }

  std::vector<ValueId> Wrt(absl::Span<const runtime::Seed> seeds,
                           const NamedTensors* inputs) const {
    Names patterns = question_.wrt.empty() ? question_.into : question_.wrt;
    if (question_.wrt.empty() && question_.return_loss) {
      for (const runtime::Seed& seed : seeds) std::erase(patterns, graph_.NameOf(seed.value));
    }
    const std::vector<ValueId> wrt = patterns.empty()
                                         ? runtime::ChooseTrainable(graph_, {}, question_.freeze)
                                         : runtime::FindValues(graph_, patterns);
    return runtime::KeepFloats(graph_, wrt, patterns, inputs, runtime::SessionEvaluator());
  }

  runtime::Request WithLosses(runtime::Request request,
                              absl::Span<const runtime::Seed> seeds) const {
    if (!question_.return_loss) return request;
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

}  // namespace

std::shared_ptr<const PreparedCall> Prepare(const Graph& graph, const Question& question,
                                            const Arguments& arguments) {
  const NamedTensors inputs = Borrowed(*arguments.inputs, "input");
  Planner planner(graph, question);
  auto call = std::make_shared<PreparedCall>();
  runtime::Request request = planner.Request(&inputs, call->warnings);
  for (const std::string& name : question.into) {
    Require(std::ranges::count(request.names, name) > 0, "option \"into\" has a buffer for ",
            Quoted(name), ", but the results are ", runtime::QuotedList(request.names), ".");
  }
  call->question = question;
  call->results = std::move(request.names);
  call->session = OrRefuse(runtime::Session::Create(request.graph, request.results,
                                                    Joined(request.variables, question.fed_weights),
                                                    question.memory_limit));
  for (const Leaf* leaf : call->session->inputs()) {
    const Source* added = planner.SourceOf(leaf->value);
    call->sources.push_back(added ? *added
                                  : Source{&Arguments::inputs, request.graph->NameOf(leaf->value)});
  }
  return call;
}

Graph WithGradientOutputs(const Graph& graph, const Question& question,
                          runtime::Warnings& warnings) {
  return *Planner(graph, question).Request(nullptr, warnings).graph;
}

}  // namespace flatgrad::api
