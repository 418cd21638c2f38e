#include "io/models/onnx/writing/writer.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/strip.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/file/source_file.h"
#include "io/models/onnx/file/standard.h"
#include "io/models/onnx/file/wire.h"
#include "io/models/onnx/writing/edits.h"
#include "io/models/onnx/writing/stream_model.h"
#include "io/models/signature/signature_text.h"

namespace flatgrad {
namespace importers::onnx_format {
namespace {

using onnx::TensorProto;

class Writer {
 public:
  Writer(const Graph& trained, const WriteOptions& options)
      : source_(static_cast<const OnnxSource&>(*trained.source)),
        trained_(trained),
        options_(options) {
    OrRefuse(source_.unreadable);
    MergeInto(model_, source_.skeleton);
    const std::vector<TensorProto*> tensors = AllTensors(model_);
    for (const auto& [number, bytes] : source_.elements) elements_[tensors[number]] = bytes;
  }

  void PlaceWeights() {
    const std::vector<onnx::GraphProto*> graphs = AllGraphs(model_);
    std::vector<ValueId> outputs;
    for (const onnx::ValueInfoProto& output : graph_.output())
      outputs.push_back(trained_.Find(output.name()));
    std::erase(outputs, kNoValue);
    const std::vector<bool> needed = trained_.Ancestors(outputs);
    const std::vector<bool> of_losses = trained_.Ancestors(trained_.losses);  // Which stay behind.
    std::vector<NamedTensors> by_graph(graphs.size());
    for (const Leaf& leaf : trained_.leaves) {
      const std::string& name = trained_.NameOf(leaf.value);
      const auto as_read = source_.as_read.find(name);
      Require(leaf.data || leaf.kind == LeafKind::kInput, "parameter ", Quoted(name),
              " has no values yet.");
      if (!leaf.data || (as_read != source_.as_read.end() && as_read->second.Identical(leaf.data)))
        continue;
      if (const auto place = source_.places.find(name); place != source_.places.end()) {
        by_graph[place->second.first][place->second.second] = leaf.data;
      } else if ((leaf.kind == LeafKind::kParameter && !of_losses[leaf.value]) ||
                 needed[leaf.value] || !IsNew(name)) {
        by_graph[0][name] = leaf.data;
      }
    }
    // A seed's key is for this process alone.
    if (const auto key = trained_.metadata.find(metadata::kRandomKey);
        key != trained_.metadata.end()) {
      by_graph[0].erase(key->second);
    }
    RewriteClassLists(trained_, graph_, by_graph[0]);
    AddNewLeaves(by_graph[0]);
    AddNewHead(trained_, model_, by_graph[0]);
    for (size_t index = 0; index < graphs.size(); ++index) {
      PlaceIn(*graphs[index], by_graph[index]);
      if (by_graph[index].empty()) continue;
      Refuse(Quoted(by_graph[index].begin()->first), " has no place in the ONNX model. Save the ",
             "graph as .fg, or its weights as .safetensors.");
    }
    if (!resized_.empty()) CorrectDeclaredShapes();
    SwitchOffTrainingModes(trained_, model_);
  }

  // The tensors that they add never train.
  void PlaceUpdates(absl::Span<const SideUpdate> updates) {
    NamedTensors added = AddSideUpdates(updates, model_);
    for (const auto& [name, data] : added) {
      trained_.EditSignature().tensors.by_name[name] = {
          .role = Role::kFrozen, .basis = {Authority::kFile, "an adapter's update"}};
    }
    if (!added.empty()) PlaceIn(graph_, added);
  }

  // Sets the properties that the graph holds under "onnx.", as the reader puts them.
  void PlaceProperties() {
    auto& properties = *model_.mutable_metadata_props();
    for (const auto& [name, value] : MetadataToSave(trained_)) {
      absl::string_view key = name;
      if (!absl::ConsumePrefix(&key, "onnx.")) continue;
      const auto found = std::find_if(properties.begin(), properties.end(),
                                      [&](const auto& entry) { return entry.key() == key; });
      onnx::StringStringEntryProto& entry = found == properties.end() ? *properties.Add() : *found;
      entry.set_key(std::string(key));
      entry.set_value(value);
    }
  }

  void Write(const std::string& path) { SaveOnnxFile(model_, elements_, path, options_); }

 private:
  // Removes from `values` those that it places.
  void PlaceIn(onnx::GraphProto& graph, NamedTensors& values) {
    const auto take = [&](const std::string& name) {
      const auto entry = values.extract(name);
      return entry.empty() ? Tensor() : entry.mapped();
    };
    for (onnx::SparseTensorProto& sparse : *graph.mutable_sparse_initializer()) {
      if (values.contains(sparse.values().name())) *graph.add_initializer() = DenseFormOf(sparse);
    }
    EraseIf(*graph.mutable_sparse_initializer(),
            [&](auto& sparse) { return values.contains(sparse.values().name()); });
    for (TensorProto& tensor : *graph.mutable_initializer()) {
      if (const Tensor data = take(tensor.name())) Place(tensor.name(), data, tensor);
    }
    for (onnx::NodeProto& node : *graph.mutable_node()) {
      if (node.output().empty()) continue;
      if (node.op_type() == "Constant" && node.attribute_size() == 1) {
        const Tensor data = take(node.output(0));
        if (data) Place(node.output(0), data, TensorOf(*node.mutable_attribute(0), data));
      } else if (node.domain() == kMlDomain &&
                 (absl::StartsWith(node.op_type(), "Linear") || node.op_type() == "Scaler")) {
        // Their lists become leaves as they are. A tree's do not.
        for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
          const Tensor data = take(absl::StrCat(node.output(0), ".", attribute.name()));
          if (data) PlaceInList(data, attribute, node);
        }
      }
    }
  }

  // Without its elements.
  TensorProto DenseFormOf(onnx::SparseTensorProto& sparse) {
    TensorProto dense;
    dense.set_name(sparse.values().name());
    dense.set_data_type(sparse.values().data_type());
    *dense.mutable_dims() = sparse.dims();
    elements_.erase(sparse.mutable_values());
    elements_.erase(sparse.mutable_indices());
    return dense;
  }

  // A Constant node's value, as a tensor whatever it was.
  TensorProto& TensorOf(onnx::AttributeProto& value, const Tensor& data) {
    if (value.has_t()) return *value.mutable_t();
    TensorProto tensor;
    if (value.has_sparse_tensor()) {
      tensor = DenseFormOf(*value.mutable_sparse_tensor());
    } else {
      SetType(data.type(), tensor);
    }
    value.Clear();
    value.set_name("value");
    value.set_type(onnx::AttributeProto::TENSOR);
    return *value.mutable_t() = tensor;
  }

  void PlaceInList(const Tensor& data, onnx::AttributeProto& list, const onnx::NodeProto& node) {
    if (data.size() != list.floats_size()) resized_.insert(*node.output().rbegin());
    list.mutable_floats()->Resize(static_cast<int>(data.size()), 0);
    for (int index = 0; index < list.floats_size(); ++index) {
      list.set_floats(index, static_cast<float>(data.DoubleAt(index)));
    }
  }

  void Place(const std::string& name, const Tensor& data, TensorProto& tensor) {
    const auto held = std::make_shared<const Tensor>(data.Cast(DTypeOf(tensor.data_type())));
    elements_[&tensor] = {BytesOf(*held), held};
    if (!std::ranges::equal(tensor.dims(), data.shape())) resized_.insert(name);
    tensor.mutable_dims()->Assign(data.shape().begin(), data.shape().end());
  }

  // A new head gets its own copy of a tensor that other nodes read too, and a value that the file
  // computes may have become a parameter. Other new leaves are those of an attached loss, which the
  // file's outputs do not need.
  void AddNewLeaves(NamedTensors& values) {
    absl::flat_hash_map<std::string, onnx::NodeProto*> producers;
    for (onnx::NodeProto& node : *graph_.mutable_node()) {
      if (!node.output().empty()) producers[node.output(0)] = &node;
    }
    absl::flat_hash_set<ValueId> added;
    for (const Node& node : trained_.nodes) {
      const auto found = node.outputs[0] == kNoValue
                             ? producers.end()
                             : producers.find(trained_.NameOf(node.outputs[0]));
      for (int index = 0; found != producers.end() && index < std::ssize(node.inputs); ++index) {
        if (node.inputs[index] == kNoValue || !IsNew(trained_.NameOf(node.inputs[index]))) continue;
        const auto leaf = values.find(trained_.NameOf(node.inputs[index]));
        if (leaf == values.end()) continue;
        while (found->second->input_size() <= index) found->second->add_input();
        found->second->set_input(index, leaf->first);
        if (!added.insert(node.inputs[index]).second) continue;
        DeclareInitializer(leaf->first, leaf->second.type(), model_);
        resized_.insert(leaf->first);
      }
    }
    EraseIf(*graph_.mutable_node(), [&](const onnx::NodeProto& node) {
      return !node.output().empty() && added.contains(trained_.Find(node.output(0)));
    });
  }

  bool IsNew(const std::string& name) const {
    return !source_.places.contains(name) && !source_.as_read.contains(name);
  }

  // Only a new head resizes tensors, and it states where the outputs have their classes.
  void CorrectOutput(const std::string& name, onnx::TensorShapeProto& shape) const {
    const auto& outputs = trained_.signature().ports.outputs;
    const auto found = outputs.find(name);
    const int rank = shape.dim_size();
    if (found != outputs.end() && found->second.class_axis && found->second.class_count) {
      const int64_t axis = found->second.class_axis->value;
      if (axis >= -rank && axis < rank) {
        return shape.mutable_dim(static_cast<int>((axis + rank) % rank))
            ->set_dim_value(found->second.class_count->value);
      }
    }
    for (auto& dim : *shape.mutable_dim()) {
      if (dim.has_dim_value()) dim.clear_dim_value();
    }
  }

  void CorrectDeclaredShapes() {
    absl::flat_hash_set<absl::string_view> stale(resized_.begin(), resized_.end());
    for (const onnx::NodeProto& node : graph_.node()) {  // ONNX keeps them in dependency order.
      if (std::ranges::any_of(node.input(),
                              [&](const auto& x) { return !x.empty() && stale.contains(x); })) {
        stale.insert(node.output().begin(), node.output().end());
      }
    }
    absl::flat_hash_set<std::string> listed;
    EraseIf(*graph_.mutable_input(), [&](auto& input) {
      return resized_.contains(input.name()) && listed.insert(input.name()).second;
    });
    for (const TensorProto& tensor : graph_.initializer()) {
      if (listed.contains(tensor.name())) ListAsInput(tensor, graph_);
    }
    for (onnx::ValueInfoProto& output : *graph_.mutable_output()) {
      if (stale.contains(output.name()) && output.type().tensor_type().has_shape()) {
        CorrectOutput(output.name(),
                      *output.mutable_type()->mutable_tensor_type()->mutable_shape());
      }
    }
    EraseIf(*graph_.mutable_value_info(), [&](auto& info) { return stale.contains(info.name()); });
  }

  const OnnxSource& source_;
  Graph trained_;
  const WriteOptions options_;
  onnx::ModelProto model_;
  onnx::GraphProto& graph_ = *model_.mutable_graph();
  RawData elements_;  // Those that are yet to be put in.
  absl::flat_hash_set<std::string> resized_;
};

}  // namespace
}  // namespace importers::onnx_format

absl::Status WriteOnnxWeights(const Graph& trained, const std::string& path,
                              const WriteOptions& options, absl::Span<const SideUpdate> updates) {
  return Within(path, Guarded([&] {
                  importers::onnx_format::Writer writer(trained, options);
                  writer.PlaceWeights();
                  writer.PlaceUpdates(updates);
                  writer.PlaceProperties();
                  writer.Write(path);
                }));
}

}  // namespace flatgrad
