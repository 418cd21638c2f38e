#include "runtime/transform/weights/load_weights.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/refusal.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "graph/signature.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/module_weights.h"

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

// Whether both are the same kind of tensor, and one's module holds the other's.
bool AreKin(absl::string_view a, absl::string_view b) {
  const size_t a_end = a.rfind('.') + 1;
  const size_t b_end = b.rfind('.') + 1;
  const size_t shared = std::min(a_end, b_end);
  return a.substr(a_end) == b.substr(b_end) && a.substr(0, shared) == b.substr(0, shared);
}

// Whether an exporter's constant is the first rows of `array`, as of a table of positions.
bool IsCutFrom(const Tensor& constant, const Tensor& array) {
  return constant.dtype() == array.dtype() && absl::StartsWith(BytesOf(array), BytesOf(constant));
}

// Why the spare array might have changed the model's results, or "". `layers` are the kinds of
// those that got arrays.
std::string DoubtAbout(const std::string& name, const Tensor& array, const StoredTensors& tensors,
                       const std::set<std::string>& layers) {
  for (const auto& [stored, record] : tensors.by_name) {
    if (std::ranges::count(record.folded_from, name) == 0) continue;
    return absl::StrCat(
        "The exporter folded ", Quoted(name), " into ", Quoted(stored),
        " in a way that cannot be redone, so export the module with the new weights.");
  }
  if (tensors.absent && std::ranges::count(*tensors.absent, name) > 0) {
    if (array.rank() > 0 || array.DoubleAt(0) == 0 || array.DoubleAt(0) == 1) return "";
    return absl::StrCat("The exporter dropped ", Quoted(name),
                        ", as it does a factor of 1, so export the module with the new weights.");
  }
  const bool is_unknown = tensors.absent || layers.contains(KindOfLayer(name));
  return is_unknown ? "The arrays may be those of another model." : "";
}

}  // namespace

void LoadWeights(Graph& graph, const NamedTensors& arrays, absl::Span<const ValueId> new_head,
                 Warnings& warnings) {
  const StoredTensors& tensors = graph.signature().tensors;
  PlacedWeights placed = PlaceModuleWeights(graph, arrays, new_head);
  std::set<std::string> layers;
  for (const auto& [name, array] : arrays) {
    if (!std::ranges::binary_search(placed.spare, name)) layers.insert(KindOfLayer(name));
  }
  layers.erase("");
  Names& spare = placed.spare;
  // Counters and indices, such as a batch norm's num_batches_tracked, are no weights.
  if (!placed.values.empty())
    std::erase_if(spare, [&](auto& name) { return !IsFloat(arrays.at(name).dtype()); });

  // A module lists a tied tensor under each of its names, and a file may know just one.
  const auto is_placed_as = [&](const std::string& name, const std::string& other) {
    return !std::ranges::binary_search(spare, other) && AreKin(name, other) &&
           arrays.at(name).Identical(arrays.at(other));
  };
  Names unplaced;
  std::ranges::copy_if(spare, std::back_inserter(unplaced), [&](const std::string& name) {
    return std::ranges::none_of(arrays,
                                [&](const auto& other) { return is_placed_as(name, other.first); });
  });
  spare = unplaced;

  Names unfilled;  // What would keep its old value, and might have come from a spare array.
  const std::vector<bool> is_new = Marked(graph, new_head);
  for (const Leaf& leaf : graph.leaves) {
    const std::string& name = graph.NameOf(leaf.value);
    const StoredTensor* record = tensors.Find(name);
    if (spare.empty() || placed.values.contains(name) || is_new[leaf.value]) continue;
    if (leaf.kind == LeafKind::kConstant && record != nullptr && IsFloat(*leaf.dtype) &&
        leaf.data.size() > 1) {
      if (std::erase_if(spare,
                        [&](auto& other) { return IsCutFrom(leaf.data, arrays.at(other)); }) > 0)
        continue;
    } else if (leaf.kind != LeafKind::kParameter) {
      continue;
    }
    unfilled.push_back(name);
  }

  std::string doubt;
  for (const std::string& name : spare) {
    if (doubt.empty()) doubt = DoubtAbout(name, arrays.at(name), tensors, layers);
  }
  const std::string cause = "no parameter is named like " + QuotedList(spare, 4);
  // A file that lists its module's tensors vouches that the others went into nothing.
  const bool may_mix = placed.values.empty() || (!unfilled.empty() && !tensors.absent);
  if (!spare.empty() && (may_mix || !doubt.empty())) {
    const std::string hint = spare.size() == 1 ? DidYouMean(spare[0], WeightNames(graph)) : "";
    Refuse(cause, unfilled.empty() ? "" : ", while none is for " + QuotedList(unfilled, 4),
           ", so no weight is replaced.", doubt.empty() ? "" : " ", doubt, hint);
  }
  if (!spare.empty()) warnings.push_back(cause + ", which the model does not use.");
  SetWeights(graph, placed.values);
}

}  // namespace flatgrad::runtime
