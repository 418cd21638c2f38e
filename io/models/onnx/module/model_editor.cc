#include "io/models/onnx/module/model_editor.h"

#include <algorithm>

#include "io/models/onnx/file/messages.h"

namespace flatgrad::importers::onnx_format {

using onnx::NodeProto;

ModelEditor::ModelEditor(onnx::ModelProto& model, DecodedTensors& decoded, Allowance& allowance)
    : model_(model), graph_(*model.mutable_graph()), decoded_(decoded), allowance_(allowance) {
  for (const onnx::GraphProto* graph : AllGraphs(model)) ReserveNames(*graph, names_);
  for (const auto& tensor : graph_.initializer())
    is_sound_ &= initializers_.emplace(tensor.name(), &tensor).second;
  for (int place = 0; place < graph_.node_size(); ++place)
    Index(*graph_.mutable_node(place), place);
}

void ModelEditor::Index(NodeProto& node, int place) {
  places_[&node] = place;
  if (node.output().empty()) return;
  for (const std::string& output : node.output()) {
    if (!output.empty())
      is_sound_ &= producers_.emplace(output, &node).second && !IsInitializer(output);
  }
  for (int index = 0; index < node.input_size(); ++index) {
    readers_[node.input(index)].push_back({&node, index});
  }
}

std::vector<NodeProto*> ModelEditor::Nodes() {
  auto& all = *graph_.mutable_node();
  std::stable_sort(all.pointer_begin(), all.pointer_end(),
                   [&](const NodeProto* a, const NodeProto* b) { return places_[a] < places_[b]; });
  std::vector<NodeProto*> nodes(all.pointer_begin(), all.pointer_end());
  std::erase_if(nodes, [](const NodeProto* node) { return node->output().empty(); });
  return nodes;
}

std::vector<std::string> ModelEditor::FloatNames() const {
  std::vector<std::string> names;
  for (const auto& tensor : graph_.initializer()) {
    if (Floats(tensor.name())) names.push_back(tensor.name());
  }
  return names;
}

Tensor ModelEditor::Floats(absl::string_view name) const {
  const auto found = initializers_.find(name);
  const auto data = found == initializers_.end() ? decoded_.end() : decoded_.find(found->second);
  const bool has_floats = data != decoded_.end() && data->second && IsFloat(data->second.dtype()) &&
                          data->second.size() > 0;
  return has_floats && !name.empty() ? data->second : Tensor();
}

NodeProto* ModelEditor::Producer(absl::string_view name) const {
  const auto found = producers_.find(name);
  return name.empty() || found == producers_.end() ? nullptr : found->second;
}

std::vector<Reading> ModelEditor::Readers(absl::string_view name) const {
  const auto found = readers_.find(name);
  if (found == readers_.end()) return {};
  std::vector<Reading> readers = found->second;
  std::erase_if(readers, [&](const Reading& reader) {
    return reader.index >= reader.node->input_size() || reader.value() != name;
  });
  return readers;
}

std::string ModelEditor::FreshName(absl::string_view wanted) {
  std::string name = names_.NameOf(AddUnusedName(names_, wanted));
  allowance_.Spend(name.size());
  return name;
}

void ModelEditor::Define(const std::string& name, Tensor data) {
  allowance_.Spend(data.bytes());
  const onnx::TensorProto& tensor = DeclareInitializer(name, data.type(), model_);
  initializers_[name] = &tensor;
  decoded_[&tensor] = std::move(data);
}

std::string ModelEditor::AddTensor(absl::string_view wanted, Tensor data) {
  std::string name = FreshName(wanted);
  Define(name, std::move(data));
  return name;
}

NodeProto& ModelEditor::Repeat(const NodeProto& node) {
  allowance_.Spend(sizeof node + node.ByteSizeLong());
  NodeProto& copy = *graph_.add_node() = node;
  for (std::string& output : *copy.mutable_output()) {
    if (!output.empty()) output = FreshName(output);
  }
  copy.set_name(absl::StrCat(node.name(), "_", graph_.node_size()));
  Index(copy, places_[&node]);
  return copy;
}

void ModelEditor::SetInput(Reading reading, const std::string& name) {
  while (reading.node->input_size() <= reading.index) reading.node->add_input();
  if (reading.value() == name) return;
  reading.node->set_input(reading.index, name);
  readers_[name].push_back(reading);
}

void ModelEditor::StoreResult(NodeProto& node, Tensor data) {
  producers_.erase(node.output(0));
  Define(node.output(0), std::move(data));
  node.Clear();
}

NodeProto& ModelEditor::Compute(const std::string& name, absl::string_view op,
                                absl::Span<const std::string> inputs) {
  decoded_.erase(initializers_.at(name));
  initializers_.erase(name);
  computed_.insert(name);
  NodeProto& node = *graph_.add_node();
  node.set_op_type(std::string(op));
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  node.add_output(name);
  // Its inputs may be computed in their turn, but only later, so the latest goes first.
  Index(node, -graph_.node_size());
  return node;
}

void ModelEditor::Finish() {
  Nodes();
  const auto is_computed = [&](const auto& item) { return computed_.contains(item.name()); };
  EraseIf(*graph_.mutable_initializer(), is_computed);
  EraseIf(*graph_.mutable_input(), is_computed);
  EraseIf(*graph_.mutable_node(), [](const NodeProto& node) { return node.output().empty(); });
}

int64_t IntOf(const NodeProto& node, absl::string_view attribute, int64_t fallback) {
  const auto found = std::ranges::find(node.attribute(), attribute, &onnx::AttributeProto::name);
  return found == node.attribute().end() ? fallback : found->i();
}

}  // namespace flatgrad::importers::onnx_format
