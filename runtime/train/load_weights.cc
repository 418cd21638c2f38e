#include "flatgrad/runtime/train/load_weights.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/signature/signature.h"
#include "flatgrad/runtime/train/module_weights.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {
namespace {

using Names = std::vector<std::string>;

// "layers..fc" for "layers.3.fc.bias", which the same layer of every block shares.
std::string KindOfLayer(const std::string& name) {
  const size_t dot = name.rfind('.');
  std::string layer = dot == std::string::npos ? "" : name.substr(0, dot + 1);
  std::erase_if(layer, absl::ascii_isdigit);
  return layer;
}

class SpareArrays {
 public:
  SpareArrays(const Graph& graph, const NamedTensors& arrays, PlacedWeights& placed)
      : graph_(graph), tensors_(graph.signature().tensors), arrays_(arrays), placed_(placed) {}

  // Counters and indices, such as a batch norm's num_batches_tracked, are no weights. And a table
  // that the exporter cut short may be in the model as it is.
  void DropHarmless() {
    std::erase_if(placed_.spare, [&](const std::string& name) {
      const auto array = arrays_.find(name);
      return array != arrays_.end() &&
             (!IsFloat(array->second.dtype()) || IsAlreadyIn(array->second));
    });
  }

  // Why the spare array might have changed the model's results, or "".
  std::string Doubt(const std::string& name, const std::set<std::string>& layers) const {
    for (const auto& [stored, record] : tensors_.by_name) {
      if (std::ranges::count(record.folded_from, name) == 0) continue;
      return absl::StrCat("The exporter folded it into ", Quoted(stored),
                          ", in a way that cannot be redone. ",
                          "Export the module with the new weights.");
    }
    const auto array = arrays_.find(name);
    if (tensors_.absent && std::ranges::count(*tensors_.absent, name) > 0) {
      const bool was_dropped = array->second.rank() == 0 && array->second.DoubleAt(0) != 0 &&
                               array->second.DoubleAt(0) != 1;
      return was_dropped ? "The exporter dropped it, as it does a factor of 1. Export the module "
                           "with the new weights."
                         : "";
    }
    const bool is_unknown = tensors_.absent || layers.contains(KindOfLayer(name));
    return is_unknown ? "The arrays may be those of another model." : "";
  }

 private:
  bool IsAlreadyIn(const Tensor& array) {
    return std::ranges::any_of(graph_.leaves, [&](const Leaf& leaf) {
      const StoredTensor* record = tensors_.Find(graph_.NameOf(leaf.value));
      return record != nullptr && record->role == Role::kConstant && leaf.data &&
             leaf.data.size() > 1 && leaf.data.dtype() == array.dtype() &&
             absl::StartsWith(BytesOf(array), BytesOf(leaf.data));
    });
  }

  const Graph& graph_;
  const StoredTensors& tensors_;
  const NamedTensors& arrays_;
  PlacedWeights& placed_;
};

// The parameters that would keep their old values.
Names Unfilled(const Graph& graph, const PlacedWeights& placed,
               absl::Span<const ValueId> new_head) {
  std::vector<ValueId> values = graph.LeavesOf(LeafKind::kParameter);
  std::erase_if(values, [&](ValueId value) {
    return placed.values.contains(graph.NameOf(value)) || std::ranges::count(new_head, value) > 0;
  });
  return NamesOf(graph, values);
}

}  // namespace

void LoadWeights(Graph& graph, const NamedTensors& arrays, absl::Span<const ValueId> new_head,
                 Warnings& warnings) {
  PlacedWeights placed = PlaceModuleWeights(graph, arrays, new_head);
  SpareArrays spare(graph, arrays, placed);
  if (!placed.values.empty()) spare.DropHarmless();
  const Names unfilled = Unfilled(graph, placed, new_head);
  std::set<std::string> layers;
  for (const auto& [name, array] : arrays) {
    if (!std::ranges::binary_search(placed.spare, name)) layers.insert(KindOfLayer(name));
  }
  layers.erase("");
  for (const std::string& name : placed.spare) {
    const std::string doubt = spare.Doubt(name, layers);
    const bool is_listed = graph.signature().tensors.absent.has_value();
    if (doubt.empty() && (unfilled.empty() || (is_listed && !placed.values.empty()))) continue;
    const std::string hint = DidYouMeanOneOf(name, WeightNames(graph));
    Refuse("no parameter is named ", Quoted(name),
           placed.spare.size() > 1
               ? absl::StrCat(", nor like ", placed.spare.size() - 1, " more arrays")
               : "",
           unfilled.empty()
               ? ""
               : absl::StrCat(", while ", QuotedList(unfilled, 4), " would get no array"),
           ", so no weight is replaced.", hint, doubt.empty() || !hint.empty() ? "" : " ",
           hint.empty() ? doubt : "");
  }
  if (!placed.spare.empty()) {
    warnings.push_back(absl::StrCat("no parameter is named like ", QuotedList(placed.spare, 4),
                                    ", which the model does not use."));
  }
  SetWeights(graph, placed.values);
}

}  // namespace flatgrad::runtime
