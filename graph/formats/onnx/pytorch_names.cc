#include "flatgrad/graph/formats/onnx/pytorch_names.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "flatgrad/graph/formats/onnx/parsed_model.h"
#include "flatgrad/graph/metadata.h"

namespace flatgrad::onnx_format {
namespace {

// Where two messages keep their metadata_props, which libonnx 1.12 does not know.
constexpr int kGraphPropertiesField = 16;
constexpr int kValuePropertiesField = 4;

std::string Property(const google::protobuf::MessageLite& message, int field,
                     absl::string_view key) {
  for (const std::string& bytes : Payloads(message, field)) {
    onnx::StringStringEntryProto entry;
    MergeInto(entry, bytes);
    if (entry.key() == key) return entry.value();
  }
  return "";
}

void NoteName(Graph& graph, ValueId value, absl::string_view name) {
  graph.metadata.emplace(metadata::kModuleNamePrefix + graph.NameOf(value), name);
}

// For each tensor of the module, whether it is a parameter. The torch.export exporter has a line
// for each, such as "p_fc_bias: PARAMETER target='fc.bias'".
absl::flat_hash_map<std::string, bool> ModuleTensors(const onnx::GraphProto& proto) {
  const std::string signature =
      Property(proto, kGraphPropertiesField, "pkg.torch.export.ExportedProgram.graph_signature");
  absl::flat_hash_map<std::string, bool> tensors;
  for (const absl::string_view line : absl::StrSplit(signature, '\n')) {
    const std::vector<absl::string_view> parts = absl::StrSplit(line, '\'');
    if (parts.size() == 3) tensors[parts[1]] |= absl::StrContains(parts[0], ": PARAMETER ");
  }
  return tensors;
}

void FollowSignature(const onnx::GraphProto& proto, Graph& graph) {
  const absl::flat_hash_map<std::string, bool> tensors = ModuleTensors(proto);
  if (tensors.empty()) return;
  const auto is_parameter = [&](absl::string_view name) {
    return tensors.contains(name) && tensors.at(name);
  };
  absl::flat_hash_map<absl::string_view, const onnx::ValueInfoProto*> infos;
  for (const onnx::ValueInfoProto& info : proto.value_info()) infos[info.name()] = &info;
  for (Leaf& leaf : graph.leaves) {
    const std::string& name = graph.NameOf(leaf.value);
    if (leaf.kind == LeafKind::kInput || !IsFloat(leaf.data.dtype())) continue;
    if (tensors.contains(name)) {
      if (!is_parameter(name)) leaf.kind = LeafKind::kConstant;
      if (is_parameter(name) && leaf.data.rank() == 0) leaf.kind = LeafKind::kParameter;
    } else if (leaf.kind == LeafKind::kParameter && infos.contains(name)) {
      // A Python list of names.
      const std::string list =
          Property(*infos[name], kValuePropertiesField, "pkg.onnxscript.optimizer.folded_from");
      if (list.empty()) continue;
      const std::vector<absl::string_view> sources = absl::StrSplit(list, '\'');
      const auto source = std::ranges::find_if(sources, is_parameter);
      if (source == sources.end()) {
        leaf.kind = LeafKind::kConstant;
      } else {
        NoteName(graph, leaf.value, *source);
      }
    }
  }
}

// The TorchScript exporter names a node after its module: "/layer1/layer1.0/conv1/Conv" is in
// "layer1.0.conv1".
std::vector<absl::string_view> ModulePath(absl::string_view node_name) {
  std::vector<absl::string_view> path;
  for (const absl::string_view part : absl::StrSplit(node_name, '/', absl::SkipEmpty())) {
    if (!path.empty() && absl::StartsWith(part, absl::StrCat(path.back(), "."))) path.pop_back();
    path.push_back(part);
  }
  if (!path.empty()) path.pop_back();
  return path;
}

void FollowNodeNames(Graph& graph) {
  std::vector<bool> renamed(graph.value_count());
  for (const ValueId value : graph.LeavesOf(LeafKind::kParameter)) {
    renamed[value] = absl::StartsWith(graph.NameOf(value), "onnx::");
  }
  for (const Node& node : graph.nodes) {
    constexpr size_t kMaxPathBytes = 1024;  // Each of the node's operands may get a copy.
    if (node.name.size() > kMaxPathBytes) continue;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (node.inputs[index] == kNoValue || !renamed[node.inputs[index]]) continue;
      std::vector<absl::string_view> path = ModulePath(node.name);
      if (path.empty()) continue;
      const bool recurrent = node.op == "lstm" || node.op == "gru" || node.op == "rnn";
      path.emplace_back(index == (recurrent ? 3 : 2) ? "bias" : "weight");
      NoteName(graph, node.inputs[index], absl::StrJoin(path, "."));
    }
  }
}

}  // namespace

void RecoverModule(const onnx::GraphProto& proto, Graph& graph) {
  FollowSignature(proto, graph);
  FollowNodeNames(graph);
}

}  // namespace flatgrad::onnx_format
