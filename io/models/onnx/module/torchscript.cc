// Restores a module from the file of PyTorch's older exporter, which stands on TorchScript.
//
// That file has no list of the module's tensors. It stores equal ones once, with an Identity for
// each further name, and gives those that it transposes or folds names such as "onnx::MatMul_812".
// What they were follows from the names of the nodes, which are their modules' paths.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "io/models/onnx/module/copies.h"
#include "io/models/onnx/module/layers.h"
#include "io/models/onnx/module/restore.h"
#include "io/models/onnx/module/scopes.h"
#include "io/models/onnx/module/simplified.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::NodeProto;

// Those Identity nodes come first, and have no scope in their names.
void StoreMergedTensors(ModelEditor& editor) {
  absl::flat_hash_set<absl::string_view>
      outputs;  // A copy that the model returns is its own doing.
  for (const onnx::ValueInfoProto& output : editor.graph().output()) outputs.insert(output.name());
  for (NodeProto* node : editor.Nodes()) {
    if (node->op_type() != "Identity" || !absl::StartsWith(node->name(), "Identity_") ||
        node->input_size() != 1 || node->output_size() != 1) {
      break;
    }
    const Tensor data = editor.Floats(node->input(0));
    if (data && !outputs.contains(node->output(0)) && !editor.IsInitializer(node->output(0))) {
      editor.StoreResult(*node, data);
    }
  }
}

// What PyTorch's layers call the operand.
const char* KindOf(Reading reading) {
  constexpr const char* kKinds[] = {"weight", "weight", "bias", "running_mean", "running_var"};
  return reading.node->op_type() == "Add" ? "bias" : kKinds[std::min(reading.index, 4)];
}

class TorchScriptRestorer {
 public:
  explicit TorchScriptRestorer(ModelEditor& editor) : editor_(editor), scopes_(editor) {}

  StoredTensors Restore() && {
    // The exporter itself declares no value's type, and simplifiers declare all.
    const bool is_simplified = !editor_.graph().value_info().empty();
    SplitSharedTensors(editor_, is_simplified,
                       [&](Reading reading) { return NameOfCopy(reading); });
    std::map<std::string, std::vector<NodeProto*>> by_scope;
    std::vector<std::string> order;
    for (NodeProto* node : editor_.Nodes()) {
      std::vector<NodeProto*>& nodes = by_scope[ScopeOf(*node)];
      if (nodes.empty()) order.push_back(ScopeOf(*node));
      nodes.push_back(node);
    }
    for (const std::string& scope : order) {
      NameAttention(by_scope[scope]);
      NameLayers(by_scope[scope]);
    }
    JoinRepeatedCalls();
    JoinTiedWeights();
    for (const std::string& name : editor_.FloatNames()) {
      if (IsMadeUp(name)) {
        Unfold(name);
      } else {
        NoteTies(name);
      }
    }
    return std::move(result_);
  }

 private:
  std::string NameOfCopy(Reading reading) const {
    const std::string& name = reading.value();
    const std::string module = scopes_.ModuleOf(*reading.node);
    if (module.empty() || IsMadeUp(name) || Scopes::Owns(*reading.node, name)) return name;
    // A layer's own tensors have names by their places. Others are called as in the other block.
    const std::string last = LastPartOf(name);
    const bool is_usual = last == "weight" || last == "bias" || absl::StartsWith(last, "running_");
    return MemberName(module, is_usual ? KindOf(reading) : last);
  }

  // Null unless the reading is of a renamed tensor that has no record yet.
  StoredTensor* Claim(Reading reading) {
    if (reading.node == nullptr || reading.index >= reading.node->input_size()) return nullptr;
    const std::string& name = reading.value();
    if (!editor_.Floats(name) || !IsMadeUp(name) || result_.by_name.contains(name)) return nullptr;
    readings_[name] = reading;
    return &result_.by_name[name];
  }

  // A linear layer's weights are transposed for a MatMul, which a simplifier may make a Gemm.
  bool HasTransposedWeights(const NodeProto& node) const {
    const Tensor weights = node.input_size() < 2 ? Tensor() : editor_.Floats(node.input(1));
    return weights && weights.rank() == 2 && IsMadeUp(node.input(1)) &&
           (node.op_type() == "MatMul" ||
            (node.op_type() == "Gemm" && IntOf(node, "transB", 0) == 0));
  }

  // MultiheadAttention cuts its one projection into those of queries, keys and values, unless all
  // three have the same input. It has three of their own if keys or values have another width.
  void NameAttention(const std::vector<NodeProto*>& nodes) {
    std::optional<absl::string_view> module;
    int64_t width = 0;
    std::vector<NodeProto*> products;
    for (NodeProto* node : nodes) {
      if (HasTransposedWeights(*node)) products.push_back(node);
      absl::string_view name = node->input_size() > 1 ? absl::string_view(node->input(1)) : "";
      const Tensor data = editor_.Floats(name);
      if (data && data.rank() == 2 && absl::ConsumeSuffix(&name, "out_proj.weight")) {
        module = absl::StripSuffix(name, ".");
        width = data.shape()[0];
      }
    }
    if (!module || products.empty() || products.size() > 3) return;
    const auto shape = [&](const NodeProto* node) {
      return editor_.Floats(node->input(1)).shape();
    };
    int64_t columns = 0;
    for (const NodeProto* node : products)
      columns += shape(node)[1] % width == 0 ? shape(node)[1] : 4 * width;
    if (columns != 3 * width) return;
    const bool is_packed =
        std::ranges::all_of(products, [&](auto* node) { return shape(node)[0] == width; });
    int first = 0;
    for (NodeProto* node : products) {
      StoredTensor* weights = Claim({node, 1});
      StoredTensor* bias = Claim(BiasOf(editor_, *node));
      const int end = first + static_cast<int>(shape(node)[1] / width);
      for (; first < end; ++first) {
        if (bias != nullptr)
          bias->blocks.push_back({MemberName(*module, "in_proj_bias"), first, 3});
        if (weights == nullptr) continue;
        weights->transposed = true;
        weights->blocks.push_back(
            is_packed
                ? ModuleBlock{MemberName(*module, "in_proj_weight"), first, 3}
                : ModuleBlock{MemberName(*module, std::string(1, "qkv"[first]) + "_proj_weight")});
      }
    }
  }

  // The nodes of one call of a module.
  void NameLayers(const std::vector<NodeProto*>& nodes) {
    const std::string module = scopes_.ModuleOf(*nodes[0]);
    // At the top, or with no scopes at all, a module's name says nothing of its tensors.
    const bool has_scope = !ScopeOf(*nodes[0]).empty();
    const auto count = [&](auto&& holds) {
      return std::ranges::count_if(nodes, [&](auto* node) { return holds(*node); });
    };
    const bool is_linear =
        has_scope && count([&](auto& node) { return HasTransposedWeights(node); }) == 1;
    const bool is_group_norm = has_scope && count([](auto& node) {
                                              return node.op_type() == "InstanceNormalization";
                                            }) == 1;
    int layer = 0;
    for (NodeProto* node : nodes) {
      for (int index = 0; index < node->input_size(); ++index) {
        const Reading reading{node, index};
        StoredTensor* tensor = Claim(reading);
        if (tensor == nullptr) continue;
        const Tensor data = editor_.Floats(reading.value());
        const std::string& op = node->op_type();
        if (IsRecurrent(*node) && index >= 1 && index <= 3 &&
            (has_scope || absl::StartsWith(node->name(), "/"))) {
          *tensor = RecurrentTensor(reading, data, module, layer);
        } else if (const std::string name =
                       index == 1 ? NameOfWeights(*node, module, is_linear) : "";
                   !name.empty()) {
          *tensor = {.blocks = {{name}}, .transposed = true};
        } else if ((has_scope && reading.Is("PRelu", 1)) ||
                   (is_group_norm && (op == "Mul" || op == "Add"))) {
          *tensor = {.blocks = {{MemberName(module, KindOf(reading))}}, .module_rank = 1};
        } else if (has_scope) {
          tensor->folded_from = {
              MemberName(module, op == "Conv" || op == "Gemm" ? KindOf(reading) : "?")};
        }
      }
      layer += IsRecurrent(*node) ? 1 : 0;
    }
  }

  // Of a product with transposed weights. A bias that kept its name tells best. "" if nothing does.
  std::string NameOfWeights(NodeProto& node, const std::string& module,
                            bool is_only_product) const {
    if (!HasTransposedWeights(node)) return "";
    const Reading bias = BiasOf(editor_, node);
    absl::string_view name = bias.node == nullptr ? "" : absl::string_view(bias.value());
    if (bias.node != nullptr && ScopeOf(*bias.node) == ScopeOf(node) && !IsMadeUp(name) &&
        name.size() <= kMaxPathBytes && absl::ConsumeSuffix(&name, "bias") &&
        Scopes::Owns(node, bias.value())) {
      return absl::StrCat(name, "weight");
    }
    return is_only_product ? MemberName(module, "weight") : "";
  }

  bool Join(const std::string& copy, const std::string& original, bool transposed) {
    if (!JoinCopy(editor_, copy, original, transposed)) return false;
    const StoredTensor& tensor = result_.by_name[copy];
    const StoredTensor* other = result_.Find(original);
    const std::string name =
        other == nullptr || other->blocks.empty() ? original : other->blocks[0].tensor;
    if (tensor.blocks.size() == 1 && tensor.blocks[0].tensor != name)
      result_.tied[tensor.blocks[0].tensor] = name;
    result_.by_name.erase(copy);
    return true;
  }

  // Each call of a module folds its tensors anew.
  void JoinRepeatedCalls() {
    absl::flat_hash_map<std::string, std::string> first;
    for (const std::string& name : editor_.FloatNames()) {
      const StoredTensor* tensor = result_.Find(name);
      if (tensor == nullptr || tensor->ModuleNames().empty()) continue;
      const Reading reading = readings_[name];
      const absl::string_view node = reading.node->name();
      const std::string key =
          tensor->blocks.empty()
              ? absl::StrCat(tensor->folded_from[0], node.substr(node.rfind('/') + 1),
                             reading.index)
              : absl::StrCat(tensor->blocks[0].tensor, " ", tensor->blocks[0].index);
      const auto [entry, added] = first.try_emplace(key, name);
      if (!added) Join(name, entry->second, /*transposed=*/false);
    }
  }

  // Weights that were drawn or learnt are equal only if they are one tensor, or if a whole layer
  // was copied, and then its bias is equal too.
  void JoinTiedWeights() {
    // A matrix and its transpose have the same size, and the same first and last element.
    const auto key_of = [](const Tensor& data) {
      const absl::string_view bytes = BytesOf(data);
      const size_t width = SizeOf(data.dtype());
      return absl::StrCat(data.size(), " ", bytes.substr(0, width),
                          bytes.substr(bytes.size() - width));
    };
    absl::flat_hash_map<std::string, std::string> named;
    absl::flat_hash_map<std::string, std::string> transposed;
    const std::vector<std::string> names = editor_.FloatNames();
    for (const std::string& name : names) {
      const Tensor data = editor_.Floats(name);
      if (data.rank() == 2 && !IsMadeUp(name)) named.try_emplace(key_of(data), name);
    }
    for (const std::string& name : names) {
      const Tensor data = editor_.Floats(name);
      const StoredTensor* tensor = result_.Find(name);
      if (tensor == nullptr || data.rank() != 2 || readings_[name].index != 1 ||
          !HasTransposedWeights(*readings_[name].node)) {
        continue;
      }
      if (tensor->blocks.size() == 1 && Join(name, std::string(tensor->blocks[0].tensor), true))
        continue;
      if (IsFilled(data)) continue;
      if (const auto found = named.find(key_of(data));
          found != named.end() && Join(name, found->second, true))
        continue;
      const auto [first, added] = transposed.try_emplace(key_of(data), name);
      if (added) continue;
      const Tensor ours = BiasBeside(name);
      const Tensor theirs = BiasBeside(first->second);
      if (ours && theirs ? !ours.Identical(theirs) : ours || theirs)
        Join(name, first->second, false);
    }
  }

  Tensor BiasBeside(const std::string& weights) {
    const Reading bias = BiasOf(editor_, *readings_[weights].node);
    return bias.node == nullptr ? Tensor() : editor_.Floats(bias.value());
  }

  // What is added or joined to a layer's input may be a parameter that was repeated or looked up.
  void Unfold(const std::string& name) {
    const auto reading = readings_.find(name);
    if (reading == readings_.end() || !result_.by_name[name].blocks.empty()) return;
    const std::string& op = reading->second.node->op_type();
    // A simplifier folds the token that a vision transformer puts before each sample.
    const bool is_token =
        op == "Concat" && absl::StrContains(name, "/Expand") && !IsFilled(editor_.Floats(name));
    if (!is_token && ((op != "Add" && op != "Concat") || !absl::StartsWith(name, "onnx::"))) return;
    if (is_token) {
      result_.by_name[name].role = Role::kTrains;
      result_.by_name[name].basis = {Authority::kGuess,
                                     "a token that was repeated for each sample"};
    }
    const std::string stored =
        UnfoldLookup(editor_, UnfoldExpansion(editor_, name, name + ".stored", false));
    if (stored != name) result_.by_name[stored] = std::move(result_.by_name.extract(name).mapped());
  }

  // A layer that reads the weights of another, which reads them too, has them under its own name.
  void NoteTies(const std::string& name) {
    const std::vector<Reading> readers = editor_.Readers(name);
    if (readers.size() < 2 || name.size() > kMaxPathBytes) return;
    for (const Reading reading : readers) {
      const std::string& op = reading.node->op_type();
      const bool is_layer = op == "Gemm" || op == "Conv" || op == "ConvTranspose" || op == "Gather";
      if (!is_layer || Scopes::Owns(*reading.node, name)) continue;
      result_.tied[MemberName(scopes_.ModuleOf(*reading.node), KindOf(reading))] = name;
    }
  }

  ModelEditor& editor_;
  const Scopes scopes_;
  StoredTensors result_;
  absl::flat_hash_map<std::string, Reading> readings_;  // For each renamed tensor, the first.
};

}  // namespace

StoredTensors RestoreTorchScript(ModelEditor& editor) {
  StoreMergedTensors(editor);
  RestoreScopes(editor);
  return TorchScriptRestorer(editor).Restore();
}

}  // namespace flatgrad::importers::onnx_format
