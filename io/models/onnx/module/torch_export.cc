// Restores a module from the file of PyTorch's default exporter, which stands on torch.export.
//
// That file lists the module's tensors and says which of them each node was called with. But its
// optimizer stores equal tensors once, drops biases of zeros, and folds small ones into whatever
// transposes, expands or normalises them.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/one_of.h"
#include "io/models/onnx/module/copies.h"
#include "io/models/onnx/module/fx_notes.h"
#include "io/models/onnx/module/layers.h"
#include "io/models/onnx/module/restore.h"
#include "io/models/onnx/module/stored_chains.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::NodeProto;
using Names = std::vector<std::string>;

StoredTensor Whole(const std::string& name) { return {.blocks = {{name}}}; }

class TorchExportRestorer {
 public:
  TorchExportRestorer(ModelEditor& editor, FxNotes& notes)
      : editor_(editor), notes_(notes), chains_(editor) {}

  StoredTensors Restore() && {
    RepeatMergedCalls(editor_, notes_);
    for (const std::string& name : editor_.FloatNames()) {
      if (notes_.listed.contains(name)) Hold(Whole(name), name);
    }
    for (const Group& group : GroupNodes()) Settle(group);
    RestoreFoldedTensors(editor_, notes_, result_);
    SetRoles();
    return std::move(result_);
  }

 private:
  // The nodes of one call, and their operands that have a root.
  struct Group {
    const FxCall* call;
    std::vector<NodeProto*> nodes;
    std::vector<Reading> slots;
  };

  std::string RootOf(Reading slot) const { return chains_.RootOf(slot.value()); }

  std::vector<Group> GroupNodes() {
    std::vector<Group> groups;
    absl::flat_hash_map<std::string, size_t> places;
    for (NodeProto* node : editor_.Nodes()) {
      const FxCall* call = notes_.CallOf(*node);
      // A node that names its tensor knows better than those that read its result.
      if ((call == nullptr || call->Tensors().empty()) && chains_.Extend(*node)) continue;
      if (call == nullptr) continue;
      const auto [place, added] = places.try_emplace(call->name, groups.size());
      Group& group = added ? groups.emplace_back(call) : groups[place->second];
      group.nodes.push_back(node);
      for (int index = 0; index < node->input_size(); ++index) {
        if (!chains_.RootOf(node->input(index)).empty()) group.slots.push_back({node, index});
      }
    }
    return groups;
  }

  // Two stored tensors with the same key are the same elements in the same order.
  static std::string KeyOf(const StoredTensor& form, const Tensor& data) {
    return absl::StrCat(absl::StrJoin(form.ModuleNames(), " "),
                        form.transposed ? " transposed " : " ",
                        form.folded_from.empty() ? "" : "folded ", ToString(data.shape()));
  }

  void Hold(StoredTensor form, const std::string& name) {
    holders_.try_emplace(KeyOf(form, editor_.Floats(name)), name);
    result_.by_name[name] = std::move(form);
  }

  // Makes the slot read the tensor that holds `form`: the one that it has, if that is free and came
  // from there, or else a copy.
  void Assign(Reading slot, StoredTensor form) {
    const std::string root = RootOf(slot);
    const Tensor data = editor_.Floats(root);
    const auto holder = holders_.find(KeyOf(form, data));
    std::string name = holder == holders_.end() ? root : holder->second;
    if (holder == holders_.end()) {
      const std::string first = form.ModuleNames()[0];
      const Names sources = notes_.SourcesOf(root);
      const bool is_its_own = notes_.folded_from.contains(root)
                                  ? std::ranges::count(sources, first) > 0
                                  : sources.empty();
      if (!is_its_own || result_.by_name.contains(root)) {
        const bool is_plain = form.blocks.size() == 1 && !form.transposed && form.module_rank < 0;
        name = editor_.AddTensor(is_plain ? first : first + ".stored", data);
      }
      Hold(std::move(form), name);
    }
    // Whatever the notes say, the slot keeps its value.
    if (name == root || editor_.Floats(name).Identical(data))
      editor_.SetInput(slot, chains_.Rerooted(slot.value(), name));
  }

  // A number in the model's code that happens to equal one of its tensors.
  void Detach(Reading slot) {
    const std::string root = RootOf(slot);
    if (notes_.SourcesOf(root).empty() || root != slot.value()) return;
    const std::string name = editor_.AddTensor("constant", editor_.Floats(root));
    notes_.folded_from[name];
    editor_.SetInput(slot, name);
  }

  // How the slot holds a tensor that its call names.
  StoredTensor FormOf(Reading slot, const FxCall& call, const std::string& tensor) const {
    StoredTensor form = Whole(tensor);
    const std::string root = RootOf(slot);
    const int rank = editor_.Floats(root).rank();
    if (root != slot.value()) return form;
    form.transposed = call.target == "linear" && slot.Is("MatMul", 1) && rank == 2;
    if (rank > 1 && IsOneOf(call.target, {"group_norm", "native_group_norm", "prelu"}))
      form.module_rank = 1;
    const bool is_as_it_was =
        !notes_.folded_from.contains(root) || form.transposed || form.module_rank == 1;
    return is_as_it_was ? form : StoredTensor{.folded_from = {tensor}};
  }

  void Settle(const Group& group) {
    const FxCall& call = *group.call;
    const bool is_norm = absl::StrContains(call.target, "_norm");
    NodeProto& first = *group.nodes[0];
    if (std::ranges::any_of(group.nodes, [](auto* node) { return IsRecurrent(*node); })) {
      return SettleRecurrence(group);
    }
    if (is_norm && IsLayer(first)) return SettleFoldedNorm(first, call);

    Names tensors = call.Tensors();
    std::vector<Reading> slots = group.slots;
    const bool has_bias_first = call.target == "addmm" && call.arguments.size() == 3;
    if (has_bias_first && !call.arguments[0].tensor.empty())
      std::ranges::rotate(tensors, tensors.begin() + 1);
    const auto layer = std::ranges::find_if(group.nodes, [](auto* node) { return IsLayer(*node); });
    if (layer != group.nodes.end() && call.arguments.size() == 3 && !tensors.empty() &&
        call.arguments[has_bias_first ? 0 : 2].tensor == tensors.back() && !HasBias(**layer)) {
      RestoreBias(**layer, tensors.back());
      tensors.pop_back();
    }
    NoteTies(call);
    // A norm's own constants come before its tensors. Elsewhere, the odd slot may be anywhere.
    if (!is_norm && slots.size() != tensors.size()) {
      std::erase_if(slots, [&](Reading slot) {
        const Names sources = notes_.SourcesOf(RootOf(slot));
        const auto own = std::ranges::find_first_of(tensors, sources);
        if (own == tensors.end()) return false;
        Assign(slot, FormOf(slot, call, *own));
        tensors.erase(own);
        return true;
      });
    }
    for (; !slots.empty() && !tensors.empty(); slots.pop_back(), tensors.pop_back()) {
      Assign(slots.back(), FormOf(slots.back(), call, tensors.back()));
    }
    const bool names_all = std::ssize(call.arguments) - std::ssize(call.Tensors()) <= 1;
    const bool has_literal =
        std::ranges::any_of(call.arguments, [](const FxCall::Argument& argument) {
          return IsOneOf(Unnumbered(argument.result),
                         {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like",
                          "new_zeros", "new_ones"});
        });
    // The sum of addcmul comes last, but its term is the first argument.
    if (call.target == "addcmul") std::ranges::reverse(slots);
    Names taken;
    for (const Reading slot : slots) {
      // With one other argument, that is the input, unless no other operand is left to be it.
      if ((names_all && (is_norm || ReadsComputedValue(group))) ||
          (has_literal && IsFilled(editor_.Floats(RootOf(slot))))) {
        Detach(slot);
      } else {
        SettleIndirect(slot, call, taken);
      }
    }
  }

  static bool IsLayer(const NodeProto& node) {
    return IsOneOf(node.op_type(), {"Conv", "ConvTranspose", "Gemm"}) && node.input_size() >= 2;
  }

  bool ReadsComputedValue(const Group& group) const {
    return std::ranges::any_of(group.nodes[0]->input(),
                               [&](auto& input) { return !chains_.IsStored(input); });
  }

  // Gives a layer that has no bias one of zeros, if its weights tell the size.
  void RestoreBias(NodeProto& layer, const std::string& name) {
    const Tensor weights = editor_.Floats(layer.input(1));
    if (!weights || weights.rank() < 2) return;
    const int axis = ChannelAxis(layer);
    const int64_t groups = layer.op_type() == "ConvTranspose" ? IntOf(layer, "group", 1) : 1;
    if (groups < 1 || groups > weights.shape()[0]) return;
    const Tensor zeros = Tensor::Zeros({weights.dtype(), {weights.shape()[axis] * groups}});
    const auto holder = holders_.find(KeyOf(Whole(name), zeros));
    if (holder != holders_.end() && !editor_.Floats(holder->second).Identical(zeros)) return;
    editor_.SetInput({&layer, 2},
                     holder == holders_.end() ? editor_.AddTensor(name, zeros) : holder->second);
    Hold(Whole(name), layer.input(2));
  }

  static int ChannelAxis(const NodeProto& layer) {
    return layer.op_type() == "Conv" || IntOf(layer, "transB", 0) != 0 ? 0 : 1;
  }

  // A layer that is called with another's tensor, and never with its own of that kind, shares it.
  void NoteTies(const FxCall& call) {
    for (const std::string& tensor : call.Tensors()) {
      const std::string own = MemberName(call.scope, LastPartOf(tensor));
      if (notes_.unseen.contains(own)) result_.tied[own] = tensor;
    }
  }

  // The tensor that stands to `scope` as `source` does to its own module, if the file names it
  // nowhere: "layers.1.token" for "layers.0.token" in "layers.1.fc". Otherwise `source`.
  std::string CounterpartOf(const std::string& source, const std::string& scope) const {
    const Names parts = absl::StrSplit(source, '.');
    const Names path = absl::StrSplit(scope, '.');
    for (size_t count = std::min(parts.size() - 1, path.size()); count > 0; --count) {
      const std::string name =
          absl::StrCat(absl::StrJoin(path.begin(), path.begin() + count, "."), ".",
                       absl::StrJoin(parts.begin() + count, parts.end(), "."));
      if (name == source || (notes_.unseen.contains(name) && !result_.tied.contains(name)))
        return name;
    }
    return source;
  }

  // The call got the result of another, which was folded or merged, so only its scope tells whose
  // tensor that was. `taken` are those of its earlier slots.
  void SettleIndirect(Reading slot, const FxCall& call, Names& taken) {
    const std::string root = RootOf(slot);
    const Names sources = notes_.SourcesOf(root);
    if (sources.size() != 1) return;
    std::string own = CounterpartOf(sources[0], call.scope);
    absl::flat_hash_set<absl::string_view> alike;  // The results that the root may stand for.
    for (const FxCall::Argument& argument : call.arguments) {
      if (Unnumbered(argument.result) == Unnumbered(root)) alike.insert(argument.result);
    }
    if (alike.size() > taken.size() && std::ranges::count(taken, own) > 0) {
      const auto sibling = std::ranges::find_if(notes_.order, [&](const std::string& name) {
        return notes_.unseen.contains(name) && ParentOf(name) == ParentOf(own) &&
               std::ranges::count(taken, name) == 0;
      });
      if (sibling != notes_.order.end()) own = *sibling;
    }
    taken.push_back(own);
    if (own == sources[0]) return;
    if (root == sources[0]) return Assign(slot, Whole(own));
    std::string& copy = folded_copies_[{root, own}];
    if (copy.empty()) {
      copy = editor_.AddTensor(Unnumbered(root), editor_.Floats(root));
      Names steps = notes_.folded_from[root];
      std::ranges::replace(steps, sources[0], own);
      notes_.folded_from[copy] = steps;
    }
    editor_.SetInput(slot, chains_.Rerooted(slot.value(), copy));
  }

  void SettleRecurrence(const Group& group) {
    const Names tensors = group.call->Tensors();
    if (tensors.empty()) return;
    absl::flat_hash_map<const NodeProto*, int> layers;
    for (const NodeProto* node : group.nodes) {
      if (IsRecurrent(*node)) layers.emplace(node, layers.size());
    }
    for (const Reading slot : group.slots) {
      const Tensor data = editor_.Floats(slot.value());
      if (!data || !layers.contains(slot.node) || slot.index < 1 || slot.index > 3) continue;
      StoredTensor form = RecurrentTensor(slot, data, ParentOf(tensors.back()), layers[slot.node]);
      if (std::ranges::all_of(form.ModuleNames(),
                              [&](auto& name) { return notes_.listed.contains(name); })) {
        Assign(slot, std::move(form));
      }
    }
  }

  // The node is a layer, but the call is that of the batch norm that went into it. The weights have
  // kept their name.
  void SettleFoldedNorm(NodeProto& layer, const FxCall& call) {
    const Names tensors = call.Tensors();
    const Names sources = notes_.SourcesOf(layer.input(1));
    if (sources.size() != 1 || !editor_.Floats(layer.input(1))) return;
    const std::string weights = CounterpartOf(sources[0], call.scope);
    Assign({&layer, 1}, Whole(weights));
    const std::string bias = MemberName(ParentOf(weights), "bias");
    const bool has_bias = notes_.listed.contains(bias);
    const std::string stored_bias = has_bias ? bias : weights + "_bias";
    if (!HasBias(layer)) RestoreBias(layer, stored_bias);
    const Tensor sums = HasBias(layer) ? editor_.Floats(layer.input(2)) : Tensor();
    if (!sums) return;
    if (layer.input(2) != stored_bias && editor_.Readers(layer.input(2)).size() > 1) {
      editor_.SetInput({&layer, 2}, editor_.AddTensor(stored_bias, sums));
    }
    Names from = tensors;
    if (has_bias) from.insert(from.begin(), bias);
    result_.by_name[layer.input(2)] = {.role = Role::kTrains, .folded_from = from};

    // Both forms of the call have the input and four tensors first, and the momentum just before.
    const size_t place = absl::StrContains(call.target, "no_training") ? 6 : 7;
    FoldedNorm norm{.is_affine = tensors.size() == 4,
                    .module_bias = has_bias ? bias : "",
                    .stored_bias = layer.input(2),
                    .axis = ChannelAxis(layer)};
    StoredTensor& form = result_.by_name[layer.input(1)];
    if (tensors.size() % 2 == 0 && !tensors.empty() &&
        LastPartOf(tensors.back()) == "running_var" && place < call.words.size() &&
        absl::SimpleAtod(call.words[place], &norm.epsilon) &&
        editor_.Floats(layer.input(1)).rank() > norm.axis &&
        editor_.Floats(layer.input(1)).shape()[norm.axis] == sums.size()) {
      norm.norm = ParentOf(tensors.back());
      form.folded_norm = norm;
    } else {
      from.insert(from.begin(), weights);
      form = {.folded_from = from};
    }
  }

  void SetRoles() {
    const Basis basis{Authority::kFile, "torch.export's list of tensors"};
    absl::flat_hash_set<std::string> held;
    for (const std::string& name : editor_.FloatNames()) {
      const bool is_known = result_.by_name.contains(name);
      if (!is_known && !notes_.folded_from.contains(name)) continue;
      StoredTensor& tensor = result_.by_name[name];
      tensor.basis = basis;
      for (const std::string& source : tensor.ModuleNames()) {
        held.insert(source);
        const auto listed = notes_.listed.find(source);
        if (listed == notes_.listed.end()) continue;
        if (listed->second.is_parameter) tensor.role = Role::kTrains;
        if (listed->second.is_saved && !tensor.blocks.empty())
          tensor.role = std::min(tensor.role, Role::kFrozen);
      }
      if (tensor.blocks.size() == 1 && tensor.blocks[0].tensor == name) tensor.blocks.clear();
    }
    std::erase_if(result_.by_name, [&](const auto& entry) { return !editor_.Floats(entry.first); });
    result_.absent.emplace();
    for (const std::string& name : notes_.order) {
      if (held.contains(name) || result_.tied.contains(name) || !notes_.listed[name].is_saved)
        continue;
      if (editor_.IsInitializer(name)) {  // Of integers.
        result_.by_name[name] = {Role::kFrozen, basis};
      } else {
        result_.absent->push_back(name);
      }
    }
    // With every parameter found, what is left are the numbers in the module's code.
    if (std::ranges::any_of(*result_.absent,
                            [&](auto& name) { return notes_.listed[name].is_parameter; }))
      return;
    for (const std::string& name : editor_.FloatNames()) {
      result_.by_name.try_emplace(name, Role::kConstant, basis);
    }
  }

  ModelEditor& editor_;
  FxNotes& notes_;
  StoredChains chains_;
  StoredTensors result_;
  absl::flat_hash_map<std::string, std::string> holders_;  // By KeyOf.
  // By a folded tensor and the module's tensor that the copy is for.
  absl::flat_hash_map<std::pair<std::string, std::string>, std::string> folded_copies_;
};

}  // namespace

StoredTensors RestoreTorchExport(ModelEditor& editor, FxNotes& notes) {
  return TorchExportRestorer(editor, notes).Restore();
}

}  // namespace flatgrad::importers::onnx_format
