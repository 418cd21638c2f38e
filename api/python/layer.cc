// What stands behind flatgrad.torch.Layer: a model whose weights are its caller's, and are read in
// place by each forward and backward pass.
#include <nanobind/stl/shared_ptr.h>

#include "api/cpp/model_state.h"
#include "api/python/calls.h"
#include "base/joined.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/execute/sessions/two_passes.h"
#include "runtime/transform/modes/one_run.h"
#include "runtime/transform/modes/running_statistics.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::python {
namespace {

using Tensors = std::vector<Tensor>;

// Dense arrays on the host, from DLPack's capsules. It must end with the GIL held.
struct Lent {
  explicit Lent(const nb::list& capsules) {
    for (const nb::handle capsule : capsules) {
      tensors.push_back(api::Borrowed(arrays.emplace_back(FromCapsule(capsule)), "array", ""));
    }
  }

  std::vector<Array> arrays;
  Tensors tensors;
};

nb::list ToList(Tensors tensors) {
  nb::list arrays;
  for (Tensor& tensor : tensors) arrays.append(Exported(api::WritableArray(std::move(tensor))));
  return arrays;
}

template <typename Work>
auto Perform(const Work& work) {
  return ValueOrRaise(Working([&] { return api::Entry(work); }));
}

// For one mode, and one choice of the operands that want gradients. The operands are the model's
// inputs, then its weights, and then a key if the passes are random.
struct Passes {
  std::shared_ptr<const Graph> graph;
  std::vector<Leaf> declared;   // The first operands, as the graph has them.
  std::vector<size_t> floats;   // The outputs that take upstreams.
  std::vector<size_t> updated;  // The operands whose next values follow the outputs.
  bool is_random = false;
  std::unique_ptr<runtime::TwoPasses> two;
};

struct Halfway {
  explicit Halfway(std::shared_ptr<const Passes> of) : passes(std::move(of)), left(*passes->two) {}

  std::shared_ptr<const Passes> passes;
  runtime::TwoPasses::Halfway left;
};

nb::list Forward(Halfway& halfway, const nb::list& operands) {
  const Passes& passes = *halfway.passes;
  const Lent lent(operands);
  return ToList(Perform([&] {
    for (size_t index = 0; index < passes.declared.size(); ++index) {
      const Leaf& leaf = passes.declared[index];
      const TensorType& type = lent.tensors.at(index).type();
      if (leaf.dtype && leaf.dtype != type.dtype) {
        Refuse(Quoted(passes.graph->NameOf(leaf.value)), " is declared as ",
               runtime::DeclaredType(leaf), ", but its tensor is ", ToString(type), ".");
      }
      runtime::CheckDeclaredShape(*passes.graph, leaf, type, nullptr);
    }
    return passes.two->Forward(lent.tensors, halfway.left);
  }));
}

nb::list Backward(Halfway& halfway, const nb::list& operands) {
  const Lent lent(operands);
  return ToList(Perform([&] { return halfway.passes->two->Backward(lent.tensors, halfway.left); }));
}

class Layer {
 public:
  // It keeps nothing of the parameters' elements.
  explicit Layer(const Model& model) {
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

  Strings inputs() const { return runtime::NamesOf(graph_, inputs_); }

  Strings outputs() const { return runtime::NamesOf(graph_, Outputs()); }

  bool has_statistics() const { return !runtime::BatchNormStatistics(graph_).empty(); }

  bool trains() const {
    const auto has_training_node = [&](const Graph& part) {
      return std::ranges::any_of(part.nodes, [&](const Node& node) {
        return runtime::ModalOp(graph_, node) && AttrOr(node, "training", false).AsBool();
      });
    };
    return has_training_node(graph_) || std::ranges::any_of(graph_.functions, has_training_node);
  }

  // For each: its name in the module, whether it trains, whether the module has its transpose, and
  // a copy of the elements that it has in `model`.
  nb::list WeightsOf(const Model& model) const {
    const std::vector<const Leaf*>& leaves = api::ModelState::Of(model).leaves;
    nb::list weights;
    for (const ValueId value : weights_) {
      const StoredTensor* whole = WholeInModule(value);
      weights.append(
          nb::make_tuple(FromText(whole ? whole->blocks[0].tensor : graph_.NameOf(value)),
                         leaves[value]->kind == LeafKind::kParameter, whole && whole->transposed,
                         Exported(api::WritableArray(leaves[value]->data.Resident().Clone()))));
    }
    return weights;
  }

  // From weights in the graph's own layouts.
  Model WithWeights(const nb::list& weights) const {
    const Lent lent(weights);
    return Perform([&] {
      api::Job job{graph_, heritage_};
      NamedTensors copies;
      for (size_t index = 0; index < weights_.size(); ++index) {
        copies[graph_.NameOf(weights_[index])] = lent.tensors.at(index).Clone();
        job.heritage.changed.insert(graph_.NameOf(weights_[index]));
      }
      runtime::SetWeights(job.graph, copies);
      return api::MakeModel(std::move(job));
    });
  }

  std::shared_ptr<Passes> Prepare(const nb::list& example, const std::vector<bool>& wanted,
                                  bool training) const {
    const Lent lent(example);
    Strings warnings;
    auto passes = Perform([&] { return PassesFor(lent.tensors, wanted, training, warnings); });
    Warn(warnings);
    return passes;
  }

 private:
  std::vector<ValueId> Outputs() const {
    return runtime::Distinct(Joined(graph_.outputs, graph_.losses));
  }

  // Its record, if it is all of one tensor of the module.
  const StoredTensor* WholeInModule(ValueId value) const {
    const StoredTensor* record = graph_.signature().tensors.Find(graph_.NameOf(value));
    const bool is_whole = record != nullptr && record->blocks.size() == 1 &&
                          record->blocks[0].count == 1 && record->module_rank < 0;
    return is_whole ? record : nullptr;
  }

  // Makes the leaf one in the module's layout, and its former value the transpose of that.
  static ValueId Transpose(Graph& graph, ValueId value) {
    Leaf& leaf = *graph.FindLeaf(value);
    leaf.value = graph.AddUnique(graph.NameOf(value) + ".T");
    if (leaf.shape) std::ranges::reverse(*leaf.shape);
    graph.nodes.insert(graph.nodes.begin(),
                       {graph.NameOf(value), "transpose", {leaf.value}, {value}});
    return leaf.value;
  }

  std::shared_ptr<Passes> PassesFor(const Tensors& example, const std::vector<bool>& wanted,
                                    bool training, Strings& warnings) const {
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
    passes->two = std::make_unique<runtime::TwoPasses>(passes->graph, fed, std::move(results),
                                                       seeds, std::move(gradients));
    return passes;
  }

  Graph graph_;
  api::Heritage heritage_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> weights_;  // The parameters, and then the batch norms' statistics.
};

// Notes in a model's signature that these stored tensors are a module's.
Model WithModuleTensors(const Model& model, const Strings& buffers, const nb::dict& tied) {
  std::vector<std::pair<std::string, std::string>> aliases;
  for (const auto [alias, name] : tied) aliases.emplace_back(ToText(alias), ToText(name));
  return ValueOrRaise(api::ModelState::Of(model).With([&](api::Job& job) {
    Graph& graph = job.graph;
    const Strings parameters = runtime::NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
    const Strings statistics = runtime::NamesOf(graph, runtime::BatchNormStatistics(graph));
    StoredTensors& tensors = graph.EditSignature().tensors;
    const auto note = [&](const Strings& names, Role role) {
      for (const std::string& name : names) {
        tensors.by_name[name] = {role, {Authority::kFile, "the module says so"}};
      }
    };
    note(parameters, Role::kTrains);
    note(buffers, Role::kFrozen);
    note(statistics, Role::kStatistic);
    tensors.tied.insert(aliases.begin(), aliases.end());
  }));
}

}  // namespace

void DefineLayer(nb::module_& module) {
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<const Model&>())
      .def("inputs", &Layer::inputs)
      .def("outputs", &Layer::outputs)
      .def("has_statistics", &Layer::has_statistics)
      .def("trains", &Layer::trains)
      .def("weights_of", &Layer::WeightsOf)
      .def("with_weights", &Layer::WithWeights)
      .def("prepare", &Layer::Prepare);
  nb::class_<Passes>(module, "Passes")
      .def_ro("floats", &Passes::floats)
      .def_ro("updated", &Passes::updated)
      .def_ro("is_random", &Passes::is_random);
  nb::class_<Halfway>(module, "Halfway")
      .def(nb::init<std::shared_ptr<const Passes>>())
      .def("forward", Forward)
      .def("backward", Backward);
  module.def("with_module_tensors", WithModuleTensors);
}

}  // namespace flatgrad::python
