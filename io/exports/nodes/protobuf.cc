#include "io/exports/nodes/protobuf.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "graph/origin.h"
#include "io/files/text.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/file/properties.h"
#include "io/models/onnx/file/written.h"

namespace flatgrad::exporting {
namespace {

using onnx::AttributeProto;

// Opset 18 has the ops on bits, and scatters that take the maximum or the minimum.
bool NeedsOpset18(const Builder::Step& step) {
  const Attr* reduction = step.attrs.Find("reduction");
  return step.op.starts_with("Bitwise") ||
         (reduction != nullptr && (*reduction == "max" || *reduction == "min"));
}

void WriteOrigin(const Origin& origin, onnx::NodeProto& node) {
  const std::string source = SourceToSave(origin);
  namespace format = importers::onnx_format;
  const std::pair<const char*, const std::string&> parts[] = {{format::kModuleKey, origin.module},
                                                              {format::kSourceKey, source},
                                                              {format::kCodeKey, origin.code}};
  for (const auto& [key, text] : parts) {
    if (!text.empty() && IsUtf8(text))
      format::AddProperty(node, key, text);  // Protobuf wants UTF-8.
  }
}

class MessageWriter {
 public:
  MessageWriter(Builder& builder, const Graph& graph) : builder_(builder), graph_(graph) {}

  NamedTensors Write(onnx::ModelProto& model) {
    FindNeeded();
    int opset = 17;  // The first with LayerNormalization.
    for (const std::vector<Builder::Step*>& steps : steps_) {
      if (std::ranges::any_of(steps, [](auto* step) { return NeedsOpset18(*step); })) opset = 18;
    }
    if (opset == 18) MakeAxesOperands();
    model.set_ir_version(8);
    model.add_opset_import()->set_version(opset);
    WriteGraph(0, *model.mutable_graph());

    NamedTensors elements;
    for (int id = 0; id < std::ssize(builder_.slots); ++id) {
      if (!needed_[id] || !builder_.slots[id].stored) continue;

      const std::string& name = NameOf({&builder_, id});
      elements[name] = builder_.slots[id].stored;
      importers::onnx_format::DeclareInitializer(name, elements[name].type(), model);
    }
    return elements;
  }

 private:
  void FindNeeded() {
    const auto need_outputs_of = [&](int graph) {
      for (const Declared& output : builder_.graphs[graph].outputs) needed_[output.value.id] = true;
    };
    need_outputs_of(0);
    for (const Declared& input : builder_.graphs[0].inputs) needed_[input.value.id] = true;
    for (size_t index = builder_.steps.size(); index-- > 0;) {
      Builder::Step& step = builder_.steps[index];
      if (std::ranges::none_of(step.outputs, [&](Value y) { return needed_[y.id]; })) continue;
      steps_[builder_.slots[step.outputs[0].id].graph].push_back(&step);
      for (const Value input : step.inputs) {
        if (!input) continue;
        needed_[input.id] = true;
        if (builder_.slots[input.id].subgraph >= 0)
          need_outputs_of(builder_.slots[input.id].subgraph);
      }
    }
  }

  void MakeAxesOperands() {
    for (Builder::Step& step : builder_.steps) {
      if (!needed_[step.outputs[0].id] || step.attrs.Find("axes") == nullptr) continue;
      step.inputs.push_back(builder_.List(step.attrs.at("axes").AsInts()));
      step.attrs.Erase("axes");
      needed_.resize(builder_.slots.size());
      needed_[step.inputs.back().id] = true;
    }
  }

  const std::string& NameOf(Value value) {
    Builder::Slot& slot = builder_.slots[value.id];
    if (!slot.name.empty()) return slot.name;
    const absl::string_view stem = slot.step >= 0 ? absl::string_view(builder_.steps[slot.step].op)
                                   : slot.stored  ? "constant"
                                                  : "input";
    slot.name = absl::StrCat(stem, "_", value.id);
    while (graph_.Find(slot.name) != kNoValue) slot.name += '_';
    return slot.name;
  }

  void Declare(const Declared& declared, onnx::ValueInfoProto& info) {
    info.set_name(NameOf(declared.value));
    onnx::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
    type.set_elem_type(importers::onnx_format::NumberOf(declared.value.dtype()));
    onnx::TensorShapeProto& shape = *type.mutable_shape();
    for (size_t axis = 0; axis < declared.shape.size(); ++axis) {
      onnx::TensorShapeProto::Dimension& dim = *shape.add_dim();
      if (declared.shape[axis] != kAnySize) {
        dim.set_dim_value(declared.shape[axis]);
      } else if (!declared.names.empty() && !declared.names[axis].empty()) {
        dim.set_dim_param(declared.names[axis]);
      }
    }
  }

  // The recursion is as deep as branches and loops nest, which call_limits.h bounds.
  void WriteGraph(int index, onnx::GraphProto& graph) {
    graph.set_name(index == 0 ? "main" : absl::StrCat("body_", index));
    for (const Declared& input : builder_.graphs[index].inputs) Declare(input, *graph.add_input());
    for (const Declared& output : builder_.graphs[index].outputs)
      Declare(output, *graph.add_output());
    for (auto step = steps_[index].rbegin(); step != steps_[index].rend(); ++step) {
      WriteNode(**step, *graph.add_node());
    }
  }

  void WriteNode(const Builder::Step& step, onnx::NodeProto& node) {
    node.set_op_type(step.op);
    // ONNX Runtime wants each node's name to be its own.
    std::string name = step.name.empty() && step.origin != nullptr ? step.origin->name : step.name;
    while (name.empty() || !node_names_.insert(name).second) {
      absl::StrAppend(&name, name.empty() ? "" : "/", step.op, "_", step.outputs[0].id);
    }
    node.set_name(name);
    if (step.origin != nullptr && step.origin->origin) WriteOrigin(*step.origin->origin, node);
    for (const Value output : step.outputs) node.add_output(NameOf(output));
    for (const Value input : step.inputs) {
      const int subgraph = input ? builder_.slots[input.id].subgraph : -1;
      if (subgraph < 0) {
        node.add_input(input ? NameOf(input) : "");
        continue;
      }
      AttributeProto& body = *node.add_attribute();
      body.set_name(step.op == "Loop"            ? "body"
                    : node.attribute_size() == 1 ? "then_branch"
                                                 : "else_branch");
      body.set_type(AttributeProto::GRAPH);
      WriteGraph(subgraph, *body.mutable_g());
    }
    for (const auto& [key, value] : step.attrs) {
      if (key == "doc_string") {
        node.set_doc_string(value.AsString());
      } else {
        importers::onnx_format::SetAttribute(key, value, node);
      }
    }
  }

  Builder& builder_;
  const Graph& graph_;
  std::vector<bool> needed_ = std::vector<bool>(builder_.slots.size());
  // For each graph, from its last.
  std::vector<std::vector<Builder::Step*>> steps_{builder_.graphs.size()};
  absl::flat_hash_set<std::string> node_names_;
};

}  // namespace

NamedTensors WriteMessages(Builder& builder, const Graph& graph, onnx::ModelProto& model) {
  return MessageWriter(builder, graph).Write(model);
}

}  // namespace flatgrad::exporting
