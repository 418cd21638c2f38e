#include "runtime/transform/adapters/module_names.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/one_of.h"
#include "graph/adapter.h"
#include "graph/origin.h"
#include "graph/signature.h"
#include "runtime/transform/values/stored_records.h"
#include "runtime/transform/values/walk.h"
#include "runtime/transform/weights/module_path.h"

namespace flatgrad::runtime {
namespace {

// "fc" for "fc.weight", and for a quantiser's "fc.weight_quantized". Else "".
std::string OwnerOf(absl::string_view tensor, absl::string_view member) {
  const size_t dot = tensor.rfind('.');
  absl::string_view rest = dot == absl::string_view::npos ? "" : tensor.substr(dot + 1);
  if (!absl::ConsumePrefix(&rest, member) || !(rest.empty() || rest[0] == '_')) return "";
  return std::string(tensor.substr(0, dot));
}

std::string ScopeOf(const Node& node) {
  if (node.origin && !node.origin->module.empty()) return node.origin->module;
  return absl::StartsWith(node.name, "/") ? absl::StrJoin(ModulePathOf(node.name), ".") : "";
}

// ONNX Runtime GenAI's builder, whose names Transformers.js's newer files have too.
bool IsBuilt(absl::string_view stored) {
  return absl::StrContains(stored, ".MatMul.weight") || absl::StrContains(stored, "_MatMul_weight");
}

bool IsBuilt(const Graph& graph) {
  return std::ranges::any_of(graph.leaves,
                             [&](const Leaf& leaf) { return IsBuilt(graph.NameOf(leaf.value)); });
}

std::string ModelTypeOf(const Graph& graph) {
  const auto found = graph.metadata.find(kModelType);
  return found == graph.metadata.end() ? "" : found->second;
}

// The rows of the modules' `member`, in blocks of one size. None if a part is not a whole module.
std::vector<ModuleBlock> BlocksOf(const Layer& layer, absl::string_view member) {
  int64_t unit = 0;
  for (const Layer::Part& part : layer.parts) unit = std::gcd(unit, part.count);
  std::vector<ModuleBlock> blocks;
  for (const Layer::Part& part : layer.parts) {
    if (part.count != part.rows || part.module == layer.stored || unit == 0) return {};
    const auto count = static_cast<int>(part.count / unit);
    for (int index = 0; index < count; ++index)
      blocks.push_back({absl::StrCat(part.module, member), index, count});
  }
  return blocks;
}

std::string ModuleOf(const StoredTensors& tensors, const Layer& layer) {
  const StoredTensor none;
  const StoredTensor& record = tensors.Find(layer.stored) ? *tensors.Find(layer.stored) : none;
  const std::string own = NameInModule(tensors, layer.stored);
  if (record.folded_norm || !record.folded_from.empty()) {
    const std::string owner = OwnerOf(own, "weight");
    return (owner.empty() ? layer.stored : owner) + kFoldedSuffix;
  }
  if (record.blocks.size() > 1 || (!record.blocks.empty() && record.blocks[0].count > 1))
    return layer.stored;
  const std::vector<std::string> tied = TiedNames(tensors, layer.stored);
  const std::string alias = tied.empty() ? "" : tied.back();
  // Tied weights have the name of only one of their modules.
  const bool is_tied = layer.is_shared || !alias.empty();
  for (const std::string& module :
       {is_tied ? "" : OwnerOf(own, "weight"), OwnerOf(layer.bias, "bias"), ScopeOf(layer.node),
        layer.is_shared ? OwnerOf(alias, "weight") : OwnerOf(own, "weight")}) {
    if (!module.empty()) return module;
  }
  return layer.stored;
}

// The builder calls every model's layers as Llama does, but for "attn", and joins q, k and v.
void NameBuiltLayer(const Graph& body, const std::string& model_type, Layer& layer) {
  std::string module = absl::StrReplaceAll(ScopeOf(layer.node), {{".attn.", ".self_attn."}});
  if (model_type == "phi") module = absl::StrReplaceAll(module, {{".o_proj", ".dense"}});
  const int64_t outputs = layer.type.shape[0];
  layer.parts = {{module, outputs, 0, outputs}};
  absl::string_view block = module;
  if (absl::StartsWith(model_type, "phi3") || !absl::ConsumeSuffix(&block, "qkv_proj")) return;
  const std::vector<bool> follows = Descendants(body, {layer.result});
  const auto attention = std::ranges::find_if(body.nodes, [&](const Node& node) {
    return node.attrs.Find("num_heads") != nullptr && ReadsAny(node, follows);
  });
  if (attention == body.nodes.end()) return;
  const int64_t heads = TypedAttr(*attention, "num_heads", 0).AsInt();
  const int64_t groups = TypedAttr(*attention, "kv_num_heads", heads).AsInt();
  if (groups <= 0 || groups > heads || heads > outputs || outputs % (heads + 2 * groups) != 0)
    return;
  layer.parts.clear();
  for (const auto& [name, count] :
       {std::pair("q_proj", heads), {"k_proj", groups}, {"v_proj", groups}}) {
    const int64_t rows = outputs / (heads + 2 * groups) * count;
    layer.parts.push_back({absl::StrCat(block, name), rows, 0, rows});
  }
}

// Phi-3 has one module where the builder has several layers, which come in the order of its rows.
void JoinPhi3Modules(std::vector<Layer>& layers) {
  std::map<std::string, int64_t> rows;
  for (Layer& layer : layers) {
    Layer::Part& part = layer.parts[0];
    part.module = absl::StrReplaceAll(part.module, {{".q_proj", ".qkv_proj"},
                                                    {".k_proj", ".qkv_proj"},
                                                    {".v_proj", ".qkv_proj"},
                                                    {".gate_proj", ".gate_up_proj"},
                                                    {".up_proj", ".gate_up_proj"}});
    part.first_row = std::exchange(rows[part.module], rows[part.module] + part.count);
  }
  for (Layer& layer : layers) layer.parts[0].rows = rows[layer.parts[0].module];
}

}  // namespace

void NameModules(const Graph& graph, const Graph& body, std::vector<Layer>& layers) {
  const std::string model_type = ModelTypeOf(graph);
  bool is_built = false;
  for (Layer& layer : layers) {
    if (IsBuilt(layer.stored) && !ScopeOf(layer.node).empty()) {
      NameBuiltLayer(body, model_type, layer);
      is_built = true;
    } else {
      const int64_t outputs = layer.type.shape[0];
      layer.parts = {{ModuleOf(graph.signature().tensors, layer), outputs, 0, outputs}};
    }
  }
  // A module with several matrices of its own is no linear layer.
  std::map<std::string, std::set<std::string>> matrices;
  for (const Layer& layer : layers) matrices[layer.parts[0].module].insert(layer.stored);
  for (Layer& layer : layers) {
    if (matrices[layer.parts[0].module].size() > 1) layer.parts[0].module = layer.stored;
  }
  if (is_built && absl::StartsWith(model_type, "phi3")) JoinPhi3Modules(layers);
}

void NameBuiltTensors(Graph& graph, absl::Span<const Layer> layers) {
  if (!IsBuilt(graph)) return;
  auto& records = graph.EditSignature().tensors.by_name;
  const auto note = [&](const std::string& stored, std::vector<ModuleBlock> blocks, bool turned) {
    const auto record = records.find(stored);
    if (record == records.end() || blocks.empty()) return;
    record->second.blocks = std::move(blocks);
    record->second.transposed = turned;
  };
  for (const Layer& layer : layers) {
    if (!IsBuilt(layer.stored)) continue;
    note(layer.bias, BlocksOf(layer, ".bias"), /*turned=*/false);
    if (layer.inputs_first && !layer.is_shared)
      note(layer.stored, BlocksOf(layer, ".weight"), *layer.inputs_first);
  }
  for (const auto& [stored, record] : records) {
    if (absl::EndsWith(stored, ".final_norm_layernorm.weight")) {
      note(stored, {{"model.norm.weight"}}, /*turned=*/false);
    } else if (absl::EndsWith(stored, "_norm.layernorm.weight")) {  // Of queries or keys.
      note(stored, {{absl::StrReplaceAll(stored, {{".attn.", ".self_attn."}, {".layernorm", ""}})}},
           /*turned=*/false);
    }
  }
}

double BuiltOffsetOf(const Graph& graph, absl::string_view tensor) {
  const std::string type = ModelTypeOf(graph);
  const bool adds_one = IsOneOf(type, {"gemma", "gemma2", "gemma3", "gemma3_text", "nemotron"}) ||
                        absl::StartsWith(type, "qwen3_5");
  // The gated norm of Qwen3.5's linear attention is a plain one.
  return adds_one && absl::EndsWith(tensor, "norm.weight") &&
                 !absl::StrContains(tensor, ".linear_attn.") && IsBuilt(graph)
             ? 1
             : 0;
}

}  // namespace flatgrad::runtime
