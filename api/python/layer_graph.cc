#include "api/python/layer_graph.h"

#include "api/cpp/model_state.h"
#include "base/joined.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/modes/one_run.h"
#include "runtime/transform/modes/running_statistics.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::python {
namespace {

// Makes the leaf one in the module's layout, and its former value the transpose of that.
ValueId Transpose(Graph& graph, ValueId value) {
  Leaf& leaf = *graph.FindLeaf(value);
  leaf.value = graph.AddUnique(graph.NameOf(value) + ".T");
  if (leaf.shape) std::ranges::reverse(*leaf.shape);
  graph.nodes.insert(graph.nodes.begin(),
                     {graph.NameOf(value), "transpose", {leaf.value}, {value}});
  return leaf.value;
}

}  // namespace

LayerGraph::LayerGraph(const Model& model) {
  const api::ModelState& state = api::ModelState::Of(model);
  graph_ = state.graph;
  heritage_ = state.heritage;
  for (Leaf& leaf : graph_.leaves) {
    if (leaf.kind == LeafKind::kInput && !leaf.data) inputs_.push_back(leaf.value);
    if (leaf.kind != LeafKind::kParameter) continue;
    weights_.push_back(leaf.value);
    leaf.data = {};
  }
  weights_ = runtime::Distinct(Joined(weights_, runtime::BatchNormStatistics(graph_)));
}

std::vector<std::string> LayerGraph::inputs() const { return runtime::NamesOf(graph_, inputs_); }

std::vector<std::string> LayerGraph::outputs() const { return runtime::NamesOf(graph_, Outputs()); }

bool LayerGraph::has_statistics() const { return !runtime::BatchNormStatistics(graph_).empty(); }

bool LayerGraph::trains() const {
  const auto has_training_node = [&](const Graph& part) {
    return std::ranges::any_of(part.nodes, [&](const Node& node) {
      return runtime::ModalOp(graph_, node) && AttrOr(node, "training", false).AsBool();
    });
  };
  return has_training_node(graph_) || std::ranges::any_of(graph_.functions, has_training_node);
}

std::vector<LayerGraph::Weight> LayerGraph::WeightsOf(const Model& model) const {
  const std::vector<const Leaf*>& leaves = api::ModelState::Of(model).leaves;
  std::vector<Weight> weights;
  for (const ValueId value : weights_) {
    const StoredTensor* whole = WholeInModule(value);
    weights.push_back({whole ? whole->blocks[0].tensor : graph_.NameOf(value),
                       leaves[value]->kind == LeafKind::kParameter, whole && whole->transposed,
                       leaves[value]->data.Resident().Clone()});
  }
  return weights;
}

Model LayerGraph::WithWeights(absl::Span<const Tensor> weights) const {
  api::Job job{graph_, heritage_};
  NamedTensors copies;
  for (size_t index = 0; index < weights_.size(); ++index) {
    copies[graph_.NameOf(weights_[index])] = weights.at(index).Clone();
    job.heritage.changed.insert(graph_.NameOf(weights_[index]));
  }
  runtime::SetWeights(job.graph, copies);
  return api::MakeModel(std::move(job));
}

std::shared_ptr<Passes> LayerGraph::Prepare(absl::Span<const Tensor> example,
                                            const std::vector<bool>& wanted, bool training,
                                            std::vector<std::string>& warnings) const {
  Graph graph = graph_;
  std::vector<ValueId> fed = inputs_;
  for (const ValueId value : weights_) {
    const StoredTensor* whole = WholeInModule(value);
    fed.push_back(whole && whole->transposed ? Transpose(graph, value) : value);
  }
  Require(example.size() == fed.size() && wanted.size() == fed.size(), "an operand is missing.");
  auto passes = std::make_shared<Passes>();
  std::vector<ValueId> results = Outputs();
  const auto keys =
      runtime::SetModeOfRun(graph, results, training, runtime::KeyOfRun(0, 0), &warnings);
  const std::vector<runtime::Update> updates =
      training ? runtime::TrackStatistics(graph, results) : std::vector<runtime::Update>();

  std::vector<ValueId> wrt;
  NamedTensors named;
  for (size_t index = 0; index < fed.size(); ++index) {
    Leaf& leaf = *graph.FindLeaf(fed[index]);
    passes->declared.push_back(leaf);
    leaf.kind = LeafKind::kInput;  // No pass may take a stored value for granted.
    leaf.data = {};
    named[graph.NameOf(fed[index])] = example[index];
    if (wanted[index]) wrt.push_back(fed[index]);
  }
  std::vector<runtime::Seed> seeds;
  const ops::Types types = runtime::SessionEvaluator().TypesOf(graph, results, named);
  for (size_t index = 0; index < results.size(); ++index) {
    if (!IsFloat(types[index].dtype) || wrt.empty()) continue;
    passes->floats.push_back(index);
    seeds.push_back({results[index], runtime::AppendInput(graph, "upstream")});
  }
  for (const runtime::Update& update : updates) {
    passes->updated.push_back(std::ranges::find(fed, update.variable) - fed.begin());
    results.push_back(update.next);
  }
  passes->is_random = keys && graph.Ancestors(results)[keys->step];
  if (passes->is_random) fed.push_back(keys->step);

  runtime::Recognise(graph, results, wrt);
  std::vector<ValueId> gradients;
  if (!seeds.empty()) gradients = runtime::AppendGradients(graph, seeds, wrt, &warnings);
  passes->graph = std::make_shared<Graph>(std::move(graph));
  passes->two = std::make_unique<runtime::TwoPasses>(passes->graph, fed, std::move(results), seeds,
                                                     std::move(gradients));
  return passes;
}

std::vector<ValueId> LayerGraph::Outputs() const {
  return runtime::Distinct(Joined(graph_.outputs, graph_.losses));
}

const StoredTensor* LayerGraph::WholeInModule(ValueId value) const {
  const StoredTensor* record = graph_.signature().tensors.Find(graph_.NameOf(value));
  const bool is_whole = record != nullptr && record->blocks.size() == 1 &&
                        record->blocks[0].count == 1 && record->module_rank < 0;
  return is_whole ? record : nullptr;
}

}  // namespace flatgrad::python
