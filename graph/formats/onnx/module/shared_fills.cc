#include "flatgrad/graph/formats/onnx/module/shared_fills.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "flatgrad/graph/formats/onnx/module/copies.h"
#include "flatgrad/graph/formats/onnx/module/layers.h"
#include "flatgrad/graph/formats/onnx/module/scopes.h"

namespace flatgrad::onnx_format {
namespace {

// A bias belongs to its layer's weights, and a norm's tensor to its scope. "" for any other use.
std::string OwnerOf(const ModelEditor& editor, Reading reading) {
  onnx::NodeProto& node = *reading.node;
  const bool is_sum = node.op_type() == "Add" && node.input_size() == 2;
  onnx::NodeProto* layer = is_sum ? editor.Producer(node.input(1 - reading.index)) : &node;
  if (layer != nullptr && layer->input_size() > 1) {
    const Reading bias = BiasOf(editor, *layer);
    const Tensor weights = editor.Floats(layer->input(1));
    if (bias.node == &node && bias.index == reading.index && weights) {
      return absl::StrCat("bias of ", reinterpret_cast<uintptr_t>(weights.data()));
    }
  }
  const std::string scope = ScopeOf(node);
  const bool is_norm = absl::EndsWith(node.op_type(), "Normalization") && reading.index > 0;
  if (!is_norm && (scope.empty() || (!is_sum && node.op_type() != "Mul"))) return "";
  return absl::StrCat(scope.empty() ? node.output(0) : Unnumbered(scope), " ", node.op_type(),
                      reading.index);
}

}  // namespace

void SplitSharedFills(ModelEditor& editor, absl::FunctionRef<std::string(Reading)> name_for) {
  for (const std::string& name : editor.FloatNames()) {
    const Tensor data = editor.Floats(name);
    std::vector<Reading> readers = editor.Readers(name);
    if (readers.size() < 2 || data.size() < 2 || name.size() > kMaxPathBytes || !IsFilled(data))
      continue;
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

}  // namespace flatgrad::onnx_format
