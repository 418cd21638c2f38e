#include "io/models/onnx/module/simplified.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "io/models/onnx/module/copies.h"
#include "io/models/onnx/module/layers.h"
#include "io/models/onnx/module/scopes.h"

namespace flatgrad::importers::onnx_format {
namespace {

// PyTorch numbers the calls of one module, and Keras its different layers.
std::string LayerOf(const onnx::NodeProto& node) {
  const std::string scope = ScopeOf(node);
  return absl::StartsWith(scope, "/") ? std::string(Unnumbered(scope)) : scope;
}

// Readings of one tensor of the module have the same owner. "" if it is no layer's operand.
std::string OwnerOf(const ModelEditor& editor, Reading reading) {
  onnx::NodeProto& node = *reading.node;
  const bool is_sum = node.op_type() == "Add" && node.input_size() == 2;
  onnx::NodeProto* layer = is_sum ? editor.Producer(node.input(1 - reading.index)) : &node;
  if (layer != nullptr && layer->input_size() > 1) {
    const Reading bias = BiasOf(editor, *layer);
    const Tensor weights = editor.Floats(layer->input(1));
    if (bias.node == &node && bias.index == reading.index && weights) {
      return absl::StrCat(LayerOf(node), " bias of ", reinterpret_cast<uintptr_t>(weights.data()));
    }
  }
  const std::string scope = LayerOf(node);
  if (scope.empty() && !absl::EndsWith(node.op_type(), "Normalization")) return "";
  return absl::StrCat(scope.empty() ? node.output(0) : scope, " ", node.op_type(), reading.index);
}

bool AreOneLayerOfBlocks(absl::Span<const Reading> readers) {
  const auto kind = [](Reading reading) {
    std::string scope = ScopeOf(*reading.node);
    std::erase_if(scope, absl::ascii_isdigit);
    return scope;
  };
  return absl::StrContains(kind(readers[0]), '.') &&
         std::ranges::all_of(readers,
                             [&](Reading reading) { return kind(reading) == kind(readers[0]); });
}

}  // namespace

void RestoreScopes(ModelEditor& editor) {
  for (onnx::NodeProto* node : editor.Nodes()) {
    if (node->op_type() != "Gemm" || absl::StrContains(node->name(), '/')) continue;
    const std::vector<Reading> readers = editor.Readers(node->output(0));
    const bool is_reshaped = readers.size() == 1 && readers[0].Is("Reshape", 0);
    const std::string& result = (is_reshaped ? readers[0].node : node)->output(0);
    if (!absl::StartsWith(result, "/") || result.size() > kMaxPathBytes) continue;
    node->set_name(result.substr(0, result.rfind('/') + 1) + node->name());
  }
}

void SplitSharedTensors(ModelEditor& editor, bool splits_blocks,
                        absl::FunctionRef<std::string(Reading)> name_for) {
  for (const std::string& name : editor.FloatNames()) {
    const Tensor data = editor.Floats(name);
    std::vector<Reading> readers = editor.Readers(name);
    if (readers.size() < 2 || data.size() < 2 || name.size() > kMaxPathBytes ||
        !(IsFilled(data) || (splits_blocks && AreOneLayerOfBlocks(readers)))) {
      continue;
    }
    std::ranges::stable_partition(readers,
                                  [&](Reading reading) { return name_for(reading) == name; });
    std::vector<std::string> owners;
    owners.reserve(readers.size());
    for (const Reading reading : readers) owners.push_back(OwnerOf(editor, reading));
    if (std::ranges::count(owners, "") > 0) continue;
    absl::flat_hash_map<std::string, std::string> copies = {{owners[0], name}};
    for (size_t index = 1; index < readers.size(); ++index) {
      std::string& copy = copies[owners[index]];
      if (copy.empty()) copy = editor.AddTensor(name_for(readers[index]), data);
      editor.SetInput(readers[index], copy);
    }
  }
}

}  // namespace flatgrad::importers::onnx_format
