// What flatgrad.torch.Layer needs of flatgrad._native: layer_graph.h, on DLPack's capsules.
#include <nanobind/stl/shared_ptr.h>

#include "api/cpp/model_state.h"
#include "api/python/calls.h"
#include "api/python/layer_graph.h"
#include "graph/signature.h"
#include "runtime/transform/modes/running_statistics.h"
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

nb::list WeightsOf(const LayerGraph& layer, const Model& model) {
  nb::list weights;
  for (auto& [name, trains, is_transposed, elements] : layer.WeightsOf(model)) {
    weights.append(nb::make_tuple(FromText(name), trains, is_transposed,
                                  Exported(api::WritableArray(std::move(elements)))));
  }
  return weights;
}

Model WithWeights(const LayerGraph& layer, const nb::list& weights) {
  const Lent lent(weights);
  return Perform([&] { return layer.WithWeights(lent.tensors); });
}

std::shared_ptr<Passes> Prepare(const LayerGraph& layer, const nb::list& example,
                                const std::vector<bool>& wanted, bool training) {
  const Lent lent(example);
  Strings warnings;
  auto passes = Perform([&] { return layer.Prepare(lent.tensors, wanted, training, warnings); });
  Warn(warnings);
  return passes;
}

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
  nb::class_<LayerGraph>(module, "Layer")
      .def(nb::init<const Model&>())
      .def("inputs", &LayerGraph::inputs)
      .def("outputs", &LayerGraph::outputs)
      .def("has_statistics", &LayerGraph::has_statistics)
      .def("trains", &LayerGraph::trains)
      .def("weights_of", WeightsOf)
      .def("with_weights", WithWeights)
      .def("prepare", Prepare);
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
