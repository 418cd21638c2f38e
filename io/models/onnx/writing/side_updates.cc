// Writes an adapter's updates as nodes beside the layers whose weights cannot take them in.
#include "absl/container/flat_hash_set.h"
#include "base/refusal.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/writing/edits.h"

namespace flatgrad::importers::onnx_format {

NamedTensors AddSideUpdates(absl::Span<const SideUpdate> updates, onnx::ModelProto& model) {
  NamedTensors tensors;
  if (updates.empty()) return tensors;
  onnx::GraphProto& graph = *model.mutable_graph();
  Graph names;
  for (const onnx::GraphProto* each : AllGraphs(model)) ReserveNames(*each, names);
  absl::flat_hash_map<std::string, const SideUpdate*> waiting;
  for (const SideUpdate& update : updates) waiting[update.result] = &update;
  absl::flat_hash_set<std::string> defined;
  for (const onnx::ValueInfoProto& input : graph.input()) defined.insert(input.name());

  // The old nodes stay where they are in memory, since the writer knows their tensors by that.
  std::vector<onnx::NodeProto*> nodes(graph.node_size());
  graph.mutable_node()->ExtractSubrange(0, graph.node_size(), nodes.data());
  for (onnx::NodeProto* old : nodes) {
    graph.mutable_node()->AddAllocated(old);
    onnx::NodeProto& layer = *old;
    defined.insert(layer.output().begin(), layer.output().end());
    const auto found = layer.output().empty() ? waiting.end() : waiting.find(layer.output(0));
    if (found == waiting.end() || !defined.contains(found->second->input)) continue;
    const SideUpdate& update = *waiting.extract(found).mapped();
    const auto fresh = [&](const char* suffix) -> std::string {
      return names.NameOf(AddUnusedName(names, absl::StrCat(update.result, "/lora_", suffix)));
    };
    const auto add = [&](const char* op, const std::string& x, const std::string& y,
                         const std::string& result) {
      onnx::NodeProto& node = *graph.add_node();
      node.set_op_type(op);
      node.set_name(fresh(op));
      node.add_input(x);
      node.add_input(y);
      node.add_output(result);
      return result;
    };
    const auto times = [&](const std::string& x, const Tensor& data, const char* suffix) {
      const std::string name = DeclareInitializer(fresh(suffix), data.type(), model).name();
      tensors[name] = data;
      return add("MatMul", x, name, fresh("product"));
    };
    layer.set_output(0, fresh("plain"));
    add("Add", layer.output(0), times(times(update.input, update.down, "down"), update.up, "up"),
        update.result);
  }
  for (const SideUpdate& update : updates) {
    Require(!waiting.contains(update.result), "the adapter updates ", Quoted(update.result),
            ", which lies inside one of the ONNX model's nodes. Save the model as .fg, or the ",
            "adapter as .safetensors.");
  }
  return tensors;
}

}  // namespace flatgrad::importers::onnx_format
