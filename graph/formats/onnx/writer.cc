#include "flatgrad/graph/formats/onnx/writer.h"

#include <algorithm>
#include <climits>
#include <filesystem>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/strip.h"
#include "flatgrad/graph/formats/onnx/merged_weights.h"
#include "flatgrad/graph/formats/onnx/op_table.h"
#include "flatgrad/graph/formats/onnx/parsed_model.h"
#include "flatgrad/graph/formats/onnx/reader.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/signature/signature_text.h"
#include "flatgrad/graph/memory.h"

namespace flatgrad {
namespace onnx_format {
namespace {

namespace fs = std::filesystem;
using onnx::TensorProto;

// Every tensor of the model, inside branches and functions too.
std::vector<TensorProto*> AllTensors(onnx::ModelProto& model) {
  std::vector<TensorProto*> tensors;
  std::vector<onnx::GraphProto*> graphs = {model.mutable_graph()};
  const auto add_sparse = [&](onnx::SparseTensorProto& sparse) {
    if (sparse.has_values()) tensors.push_back(sparse.mutable_values());
    if (sparse.has_indices()) tensors.push_back(sparse.mutable_indices());
  };
  const auto add_node = [&](onnx::NodeProto& node) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
      if (attribute.has_sparse_tensor()) add_sparse(*attribute.mutable_sparse_tensor());
      if (attribute.has_g()) graphs.push_back(attribute.mutable_g());
    }
  };
  for (auto& function : *model.mutable_functions()) {
    std::ranges::for_each(*function.mutable_node(), add_node);
  }
  while (!graphs.empty()) {
    onnx::GraphProto& graph = *graphs.back();
    graphs.pop_back();
    for (TensorProto& tensor : *graph.mutable_initializer()) tensors.push_back(&tensor);
    std::ranges::for_each(*graph.mutable_sparse_initializer(), add_sparse);
    std::ranges::for_each(*graph.mutable_node(), add_node);
  }
  return tensors;
}

void ClearElements(TensorProto& tensor) {
  TensorProto bare;
  bare.set_name(tensor.name());
  bare.set_data_type(tensor.data_type());
  *bare.mutable_dims() = tensor.dims();
  if (tensor.has_doc_string()) bare.set_doc_string(tensor.doc_string());
  tensor = std::move(bare);
}

void SetExternal(TensorProto& tensor, const std::string& location, int64_t offset, size_t length) {
  tensor.set_data_location(TensorProto::EXTERNAL);
  for (const auto& [key, value] :
       {std::pair("location", location), std::pair("offset", absl::StrCat(offset)),
        std::pair("length", absl::StrCat(length))}) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

class Writer {
 public:
  Writer(const SharedBytes& bytes, const std::string& folder, const Graph& trained)
      : model_(bytes, folder), graph_(*model_.proto().mutable_graph()), trained_(trained) {
    for (const Leaf& leaf : trained.leaves) {
      if (leaf.data) unplaced_[trained.NameOf(leaf.value)] = &leaf;
    }
    for (TensorProto* tensor : AllTensors(model_.proto())) {
      if (auto elsewhere = model_.BytesElsewhere(*tensor)) elements_[tensor] = *elsewhere;
    }
  }

  void PlaceWeights() {
    SeparateMergedWeights();
    MakeSparseWeightsDense();
    for (TensorProto& tensor : *graph_.mutable_initializer()) Place(tensor.name(), tensor);
    for (onnx::NodeProto& node : *graph_.mutable_node()) PlaceInAttributes(node);
    for (const Leaf& leaf : trained_.leaves) {
      const std::string& name = trained_.NameOf(leaf.value);
      if (leaf.kind == LeafKind::kParameter && (!leaf.data || unplaced_.contains(name))) {
        Refuse("parameter ", Quoted(name),
               leaf.data ? " has no place in this model" : " has no values yet",
               ". Save the graph as .fg, or its weights as .safetensors.");
      }
    }
    if (!reshaped_.empty()) CorrectDeclaredShapes();
  }

  // Sets the properties that the graph holds under "onnx.", as the reader puts them.
  void PlaceProperties() {
    auto& properties = *model_.proto().mutable_metadata_props();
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

  void Write(const std::string& path) {
    constexpr size_t kFieldBytes = 32;  // The most that a tag and the lengths around it can add.
    size_t total = model_.proto().ByteSizeLong();
    for (const auto& [tensor, bytes] : elements_) total += bytes.view.size() + kFieldBytes;
    for (const auto& [tensor, bytes] : elements_) {
      ClearElements(*tensor);
      if (total < INT_MAX) tensor->set_raw_data(bytes.view.data(), bytes.view.size());
    }
    if (total < INT_MAX) return WriteModel(path);
    const std::string data_path = WriteExternalData(path);
    const absl::Status status = Guarded([&] { WriteModel(path); });
    std::error_code ignored;
    if (!status.ok()) fs::remove(data_path, ignored);
    OrRefuse(status);
  }

 private:
  void SeparateMergedWeights() {
    const std::vector<int> sources = MergedWeights(model_.proto());
    for (int index = 0; index < std::ssize(sources); ++index) {
      TensorProto& copy = *graph_.add_initializer();
      TensorProto* source = graph_.mutable_initializer(sources[index]);
      copy = *source;
      copy.set_name(graph_.node(index).output(0));
      if (elements_.contains(source)) elements_.emplace(&copy, SharedBytes(elements_[source]));
    }
    graph_.mutable_node()->DeleteSubrange(0, static_cast<int>(sources.size()));
  }

  void MakeSparseWeightsDense() {
    auto& list = *graph_.mutable_sparse_initializer();
    for (int index = list.size(); index-- > 0;) {
      onnx::SparseTensorProto& sparse = list[index];
      const auto found = unplaced_.find(sparse.values().name());
      if (found == unplaced_.end() || found->second->kind != LeafKind::kParameter) continue;
      TensorProto& dense = *graph_.add_initializer();
      dense.set_name(sparse.values().name());
      dense.set_data_type(sparse.values().data_type());
      *dense.mutable_dims() = sparse.dims();
      elements_.erase(sparse.mutable_values());
      elements_.erase(sparse.mutable_indices());
      list.DeleteSubrange(index, 1);
    }
  }

  // False if the trained graph has no such value.
  Tensor Take(absl::string_view name) {
    const auto entry = unplaced_.extract(name);
    return entry.empty() ? Tensor() : entry.mapped()->data;
  }

  void Place(const std::string& name, TensorProto& tensor) {
    const Tensor data = Take(name);
    if (!data) return;
    const auto held = std::make_shared<const Tensor>(data.Cast(DTypeOf(tensor.data_type())));
    elements_[&tensor] = {BytesOf(*held), held};
    const Shape old_shape(tensor.dims().begin(), tensor.dims().end());
    if (old_shape == data.shape()) return;
    reshaped_[name] = data.shape();
    tensor.mutable_dims()->Assign(data.shape().begin(), data.shape().end());
    for (size_t axis = 0; axis < std::min(old_shape.size(), data.shape().size()); ++axis) {
      if (old_shape[axis] != data.shape()[axis]) new_sizes_[old_shape[axis]] = data.shape()[axis];
    }
  }

  void PlaceInAttributes(onnx::NodeProto& node) {
    if (node.output().empty()) return;
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (node.op_type() == "Constant" && attribute.has_t()) {
        Place(node.output(0), *attribute.mutable_t());
      } else if (node.domain() == kMlDomain && attribute.floats_size() > 0) {
        const std::string name = absl::StrCat(node.output(0), ".", attribute.name());
        const Tensor data = Take(name);
        if (!data) continue;
        Require(data.size() == attribute.floats_size(), "parameter ", Quoted(name), " has ",
                data.size(), " values, but the model has room for ", attribute.floats_size());
        for (int index = 0; index < attribute.floats_size(); ++index) {
          attribute.set_floats(index, static_cast<float>(data.DoubleAt(index)));
        }
      }
    }
  }

  // Where just one size of an output is one that changed in the weights, that is the new size.
  // Otherwise we cannot tell, and free the sizes that are in doubt.
  void CorrectOutput(onnx::TensorShapeProto& shape) const {
    const auto changed = [&](const auto& dim) {
      return dim.has_dim_value() && new_sizes_.contains(dim.dim_value());
    };
    const auto count = std::ranges::count_if(shape.dim(), changed);
    for (auto& dim : *shape.mutable_dim()) {
      if (count == 1 && changed(dim)) {
        dim.set_dim_value(new_sizes_.at(dim.dim_value()));
      } else if (count == 0 || changed(dim)) {
        dim.clear_dim_value();
      }
    }
  }

  void CorrectDeclaredShapes() {
    absl::flat_hash_set<absl::string_view> stale;
    for (const auto& [name, shape] : reshaped_) stale.insert(name);
    for (const onnx::NodeProto& node : graph_.node()) {  // ONNX keeps them in dependency order.
      if (std::ranges::any_of(node.input(),
                              [&](const auto& x) { return !x.empty() && stale.contains(x); })) {
        stale.insert(node.output().begin(), node.output().end());
      }
    }
    for (onnx::ValueInfoProto& input : *graph_.mutable_input()) {
      const auto found = reshaped_.find(input.name());
      if (found == reshaped_.end()) continue;
      onnx::TensorShapeProto& shape = *input.mutable_type()->mutable_tensor_type()->mutable_shape();
      shape.clear_dim();
      for (const int64_t size : found->second) shape.add_dim()->set_dim_value(size);
    }
    for (onnx::ValueInfoProto& output : *graph_.mutable_output()) {
      if (stale.contains(output.name()) && output.type().tensor_type().has_shape()) {
        CorrectOutput(*output.mutable_type()->mutable_tensor_type()->mutable_shape());
      }
    }
    auto& infos = *graph_.mutable_value_info();
    infos.erase(std::remove_if(infos.begin(), infos.end(),
                               [&](const auto& info) { return stale.contains(info.name()); }),
                infos.end());
  }

  // Takes a name that is free, so that the model being replaced keeps its data until it is.
  std::string WriteExternalData(const std::string& model_path) {
    std::string path = model_path + ".data";
    std::error_code error;
    for (int attempt = 2; fs::exists(path, error); ++attempt) {
      path = absl::StrCat(model_path, ".", attempt, ".data");
    }
    WriteFileAtomically(path, [&](ByteSink sink) {
      constexpr int64_t kPageBytes = 4096;  // ONNX asks for offsets that can be mapped.
      int64_t offset = 0;
      for (TensorProto* tensor : AllTensors(model_.proto())) {
        const auto found = elements_.find(tensor);
        if (found == elements_.end()) continue;
        const absl::string_view bytes = found->second.view;
        if (std::ssize(bytes) < kPageBytes) {  // Shape inference reads only what is inside.
          tensor->set_raw_data(bytes.data(), bytes.size());
          continue;
        }
        SetExternal(*tensor, fs::path(path).filename(), offset, bytes.size());
        const int64_t padded = RoundUp(std::ssize(bytes), kPageBytes);
        sink(bytes);
        sink(std::string(padded - bytes.size(), '\0'));
        offset += padded;
      }
    });
    return path;
  }

  void WriteModel(const std::string& path) {
    Require(model_.proto().ByteSizeLong() < INT_MAX, "the model is over protobuf's limit of 2 GiB");
    WriteFileAtomically(path, [&](ByteSink sink) { sink(model_.proto().SerializeAsString()); });
  }

  ParsedModel model_;
  onnx::GraphProto& graph_;
  const Graph& trained_;
  absl::flat_hash_map<absl::string_view, const Leaf*> unplaced_;
  absl::flat_hash_map<TensorProto*, SharedBytes> elements_;  // Those that are yet to be put in.
  std::map<std::string, Shape> reshaped_;
  absl::flat_hash_map<int64_t, int64_t> new_sizes_;  // By the old ones.
};

}  // namespace
}  // namespace onnx_format

absl::Status WriteOnnxWeights(const std::string& original_path, const Graph& trained,
                              const std::string& out_path) {
  std::optional<onnx_format::Writer> writer;
  const absl::Status placed = Guarded([&] {
    const SharedBytes bytes = MapFile(original_path);
    Require(LooksLikeOnnx(bytes.view), "it is not an ONNX model, so weights cannot be written ",
            "back into it. Save the graph as .fg.");
    const std::string folder = std::filesystem::path(original_path).parent_path();
    writer.emplace(bytes, folder.empty() ? "." : folder, trained).PlaceWeights();
    writer->PlaceProperties();
  });
  if (!placed.ok()) return Within(original_path, placed);
  return Within(out_path, Guarded([&] { writer->Write(out_path); }));
}

}  // namespace flatgrad
