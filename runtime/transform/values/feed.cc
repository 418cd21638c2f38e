#include "runtime/transform/values/feed.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "graph/metadata.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {
namespace {

// How many binary digits of a whole number the dtype holds exactly.
int WholeDigits(DType dtype) {
  switch (dtype) {
    case kBool:
      return 1;
    case kBFloat16:
      return 8;
    case kFloat16:
      return 11;
    case kFloat32:
      return 24;
    case kFloat64:
      return 53;
    default:
      return 8 * SizeOf(dtype) - (IsUnsigned(dtype) ? 0 : 1);
  }
}

// Doubles tell a changed sign or fraction, and integers the low digits that doubles round away.
bool SameElement(const Tensor& a, const Tensor& b, int64_t index) {
  const bool unsigned_wide = a.dtype() == kUInt64 || b.dtype() == kUInt64;
  if (a.DoubleAt(index) != b.DoubleAt(index)) return false;
  return (unsigned_wide && a.DoubleAt(index) >= 0x1p63) || a.IntAt(index) == b.IntAt(index);
}

std::string Describe(const Graph& graph, const Leaf& leaf) {
  constexpr const char* kKinds[] = {"input ", "parameter ", "constant "};
  return kKinds[static_cast<int>(leaf.kind)] + Quoted(graph.NameOf(leaf.value));
}

bool HasLooseShapes(const Graph& graph) {
  const auto found = graph.metadata.find(metadata::kLooseShapes);
  return found != graph.metadata.end() && found->second == "true";
}

absl::string_view ShapeHint(IntSpan shape, IntSpan declared) {
  if (!declared.empty() && FitsDeclared(shape, declared.subspan(1))) {
    return " For one sample, add a first axis of size 1.";
  }
  if (shape.size() == 2 && FitsDeclared({shape[1], shape[0]}, declared))
    return " It may be transposed.";
  return std::ranges::count(declared, kAnySize) > 0 ? " -1 stands for any size." : "";
}

}  // namespace

bool AlwaysFits(DType from, DType to) {
  if (from == to) return true;
  if (IsFloat(from)) return IsFloat(to) && SizeOf(to) > SizeOf(from);
  if (IsUnsigned(to) && IsInteger(from) && !IsUnsigned(from)) return false;
  return WholeDigits(from) <= WholeDigits(to);
}

Tensor Convert(const Tensor& array, DType dtype, absl::string_view what) {
  Tensor converted = array.Cast(dtype);
  if (AlwaysFits(array.dtype(), dtype) || (IsFloat(array.dtype()) && IsFloat(dtype))) {
    return converted;
  }
  for (int64_t index = 0; index < array.size(); ++index) {
    if (SameElement(array, converted, index)) continue;
    const bool is_integer = IsInteger(array.dtype()) && array.dtype() != kUInt64;
    Refuse(what, " is ", NameOf(dtype), ", but its array is ", ToString(array.type()),
           ", and element ", index, " (",
           is_integer ? absl::StrCat(array.IntAt(index)) : absl::StrCat(array.DoubleAt(index)),
           ") would change on the way. Save the array as ", NameOf(dtype), ".");
  }
  return converted;
}

void CheckDeclaredShape(const Graph& graph, const Leaf& leaf, const TensorType& type,
                        Warnings* warnings) {
  if (!leaf.shape || FitsDeclared(type.shape, *leaf.shape)) return;
  std::string message =
      absl::StrCat(Describe(graph, leaf), " is declared as ", DeclaredType(leaf),
                   ", but its array is ", ToString(type), ".", ShapeHint(type.shape, *leaf.shape));
  if (leaf.kind != LeafKind::kInput || !HasLooseShapes(graph)) Refuse(message);
  if (warnings != nullptr) warnings->push_back(std::move(message));
}

Tensor Conform(const Graph& graph, const Leaf& leaf, const Tensor& array, Warnings* warnings) {
  CheckDeclaredShape(graph, leaf, array.type(), warnings);
  if (!leaf.dtype || leaf.dtype == array.dtype()) return array;
  return Convert(array, *leaf.dtype, Describe(graph, leaf));
}

std::vector<const Leaf*> NeededInputs(const Graph& graph, absl::Span<const ValueId> values) {
  const std::vector<bool> needed = graph.Ancestors(values);
  std::vector<const Leaf*> inputs;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput && needed[leaf.value]) inputs.push_back(&leaf);
  }
  return inputs;
}

void RequireFed(const Graph& graph, absl::Span<const Leaf* const> leaves,
                const NamedTensors& arrays) {
  std::vector<std::string> missing;
  for (const Leaf* leaf : leaves) {
    if (leaf->data || arrays.contains(graph.NameOf(leaf->value))) continue;
    if (FollowsFromTokens(graph, *leaf, arrays)) continue;
    missing.push_back(absl::StrCat(Describe(graph, *leaf), " (", DeclaredType(*leaf), ")"));
  }
  Require(missing.empty(), "no array is given for ", absl::StrJoin(missing, ", "), ".");
}

std::vector<Tensor> Feed(const Graph& graph, absl::Span<const Leaf* const> leaves,
                         const NamedTensors& arrays, Warnings* warnings) {
  RequireFed(graph, leaves, arrays);
  std::vector<Tensor> tensors;
  tensors.reserve(leaves.size());
  for (const Leaf* leaf : leaves) {
    const auto found = arrays.find(graph.NameOf(leaf->value));
    tensors.push_back(found != arrays.end() ? Conform(graph, *leaf, found->second, warnings)
                      : leaf->data          ? leaf->data
                                            : FilledIn(graph, *leaf, arrays));
  }
  return tensors;
}

void SetWeights(Graph& graph, const NamedTensors& arrays) {
  for (Leaf& leaf : graph.leaves) {
    const auto found = arrays.find(graph.NameOf(leaf.value));
    if (leaf.kind == LeafKind::kInput || found == arrays.end()) continue;
    leaf.data = Conform(graph, leaf, found->second, nullptr);
    leaf.initializer.clear();
  }
}

NamedTensors WeightsOf(const Graph& graph) {
  NamedTensors weights;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kParameter && leaf.data) {
      weights[graph.NameOf(leaf.value)] = leaf.data;
    }
  }
  return weights;
}

std::string DeclaredType(const Leaf& leaf) {
  if (!leaf.dtype && !leaf.shape) return "any";
  return absl::StrCat(leaf.dtype ? NameOf(*leaf.dtype) : "any",
                      leaf.shape ? ToString(*leaf.shape) : "[...]");
}

}  // namespace flatgrad::runtime
