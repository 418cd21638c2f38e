// Finds the module's tensors in what torch.export's optimizer has folded them into.
#include <algorithm>

#include "base/one_of.h"
#include "io/models/onnx/module/copies.h"
#include "io/models/onnx/module/fx_notes.h"
#include "io/models/onnx/module/layers.h"

namespace flatgrad::importers::onnx_format {
namespace {

using Names = std::vector<std::string>;

// A tensor that no call names is named after the last op that was folded into it.
void Unfold(const std::string& name, ModelEditor& editor, const FxNotes& notes,
            StoredTensors& tensors) {
  const Names sources = notes.SourcesOf(name);
  if (sources.empty() || !notes.folded_from.contains(name)) return;
  Names steps = {std::string(Unnumbered(name))};
  for (const std::string& step : notes.folded_from.at(name)) {
    const absl::string_view op = Unnumbered(step);
    if (op != "val" && !notes.listed.contains(step)) steps.emplace_back(op);
  }
  const auto only = [&](std::initializer_list<absl::string_view> ops) {
    return sources.size() == 1 &&
           std::ranges::all_of(steps, [&](auto& op) { return IsOneOf(op, ops); });
  };
  const auto has = [&](absl::string_view op) { return std::ranges::count(steps, op) > 0; };
  const bool trains =
      std::ranges::any_of(sources, [&](auto& x) { return notes.listed.at(x).is_parameter; });
  StoredTensor form = {.blocks = {{sources[0]}}};
  std::string stored = name;
  if (only({"view", "reshape", "unsqueeze", "expand", "repeat"})) {
    const bool was_expanded = has("expand") || has("repeat");
    if (was_expanded) stored = UnfoldExpansion(editor, name, sources[0], true);
    const Tensor data = editor.Floats(stored);
    const bool is_vector = std::ranges::count(data.shape(), 1) + 1 >= data.rank();
    if (is_vector && (has("view") || has("reshape") || has("unsqueeze"))) form.module_rank = 1;
  } else if (only({"t", "permute", "transpose", "numpy_t"}) && steps.size() == 1 &&
             editor.Floats(name).rank() == 2) {
    form.transposed = true;
  } else if (trains && only({"exp"}) && steps.size() == 1) {
    stored = UnfoldExponential(editor, name, sources[0]);
    if (stored == name) form = {.folded_from = sources};
  } else {
    form = {.folded_from = sources};
    if (trains) stored = UnfoldExpansion(editor, name, name + ".stored", has("expand"));
    if (trains) stored = UnfoldLookup(editor, stored);
  }
  tensors.by_name[stored] = std::move(form);
}

// Of all the tensors that hold one of the module's, keeps the one that is most like it.
void JoinForms(ModelEditor& editor, const FxNotes& notes, StoredTensors& tensors) {
  Names names = editor.FloatNames();
  std::erase_if(names, [&](const std::string& name) { return !tensors.by_name.contains(name); });
  std::ranges::stable_sort(names, {}, [&](const std::string& name) {
    const StoredTensor& form = tensors.by_name[name];
    return std::tuple(form.blocks.empty(), form.transposed, !notes.listed.contains(name));
  });
  absl::flat_hash_map<std::string, std::string> kept;
  for (const std::string& name : names) {
    const StoredTensor form = tensors.by_name[name];
    if (form.folded_norm) continue;
    const bool is_joined = std::ranges::any_of(form.ModuleNames(), [&](const std::string& source) {
      const auto original = kept.find(source);
      if (original == kept.end() || (!form.folded_from.empty() && IsFilled(editor.Floats(name))))
        return false;
      return JoinCopy(editor, name, original->second,
                      form.transposed != tensors.by_name[original->second].transposed);
    });
    if (is_joined) {
      tensors.by_name.erase(name);
    } else if (!form.blocks.empty()) {
      kept.try_emplace(form.blocks[0].tensor, name);
    }
  }
}

}  // namespace

void RestoreFoldedTensors(ModelEditor& editor, const FxNotes& notes, StoredTensors& tensors) {
  for (const std::string& name : editor.FloatNames()) {
    if (!tensors.by_name.contains(name)) Unfold(name, editor, notes, tensors);
  }
  JoinForms(editor, notes, tensors);
}

}  // namespace flatgrad::importers::onnx_format
