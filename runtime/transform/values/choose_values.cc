#include "runtime/transform/values/choose_values.h"

#include "absl/strings/str_split.h"
#include "base/joined.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/transform/values/stored_records.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// By value. Those that are not declared are worked out, if there are inputs to do it with.
std::vector<std::optional<DType>> DTypesOf(const Graph& graph, absl::Span<const ValueId> values,
                                           const NamedTensors* inputs, const Evaluator& evaluator) {
  std::vector<std::optional<DType>> dtypes(graph.value_count());
  for (const Leaf& leaf : graph.leaves) dtypes[leaf.value] = leaf.dtype;
  std::vector<ValueId> unknown;
  for (const ValueId value : values) {
    if (!dtypes[value]) unknown.push_back(value);
  }
  if (inputs == nullptr || unknown.empty()) return dtypes;
  const std::vector<TensorType> types = evaluator.TypesOf(graph, unknown, *inputs);
  for (size_t index = 0; index < unknown.size(); ++index) {
    dtypes[unknown[index]] = types[index].dtype;
  }
  return dtypes;
}

// Marks the values of metadata::kBranchCopies, and refuses one that a pattern names exactly.
std::vector<bool> BranchCopies(const Graph& graph, absl::Span<const std::string> patterns) {
  std::vector<bool> copies(graph.value_count());
  const auto names = graph.metadata.find(metadata::kBranchCopies);
  if (names == graph.metadata.end()) return copies;
  for (const absl::string_view name : absl::StrSplit(names->second, '\n')) {
    if (graph.Find(name) != kNoValue) copies[graph.Find(name)] = true;
  }
  for (const std::string& pattern : patterns) {
    if (graph.Find(pattern) == kNoValue || !copies[graph.Find(pattern)]) continue;
    Refuse("cannot differentiate with respect to ", Quoted(pattern), ": it is inside a branch. ",
           "Name a value that goes into the branch, or one that comes out.");
  }
  return copies;
}

}  // namespace

std::vector<ValueId> ChooseOutputs(const Graph& graph, absl::Span<const std::string> patterns) {
  if (!patterns.empty()) return FindValues(graph, patterns);
  if (graph.outputs.empty() && !graph.losses.empty()) return Distinct(graph.losses);
  Require(!graph.outputs.empty(), "the graph lists no outputs. Name a value with --output.");
  return Distinct(graph.outputs);
}

std::vector<ValueId> ChooseLosses(const Graph& graph, absl::Span<const std::string> patterns) {
  if (!patterns.empty()) return FindValues(graph, patterns);
  if (!graph.losses.empty()) return graph.losses;
  std::vector<ValueId> outputs = Distinct(graph.outputs);
  Require(outputs.size() == 1, "the graph stores no loss, and has ", outputs.size(), " outputs",
          outputs.empty() ? "" : ": ", QuotedList(NamesOf(graph, outputs)),
          ". Name the loss with --loss, or add one with --attach.");
  return outputs;
}

void RequireFloatLoss(const Graph& graph, ValueId loss, const Tensor& result) {
  if (IsFloat(result.dtype())) return;
  Refuse("the loss ", Quoted(graph.NameOf(loss)), " is ", ToString(result.type()),
         ", and only floats have gradients.");
}

std::vector<ValueId> ChooseTrainable(const Graph& graph, absl::Span<const std::string> train,
                                     absl::Span<const std::string> freeze) {
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  const std::vector<bool> frozen = Marked(graph, FindParameters(graph, freeze));
  std::vector<ValueId> chosen =
      train.empty() ? graph.LeavesOf(LeafKind::kParameter) : FindParameters(graph, train);
  if (graph.signature().tensors.adapter)
    chosen = Distinct(Joined(graph.LeavesOf(LeafKind::kParameter), chosen));
  std::erase_if(chosen, [&](ValueId value) {
    return frozen[value] || !IsFloat(leaves[value]->dtype.value_or(kFloat32));
  });
  return chosen;
}

void KeepTrainable(Graph& graph, absl::Span<const std::string> train) {
  const std::vector<bool> is_named = Marked(graph, FindParameters(graph, train));
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kConstant && is_named[leaf.value])
      SetRole(graph, leaf, Role::kTrains, {Authority::kUser, "named to train"});
  }
}

std::vector<ValueId> KeepFloats(const Graph& graph, absl::Span<const ValueId> wrt,
                                absl::Span<const std::string> patterns, const NamedTensors* inputs,
                                const Evaluator& evaluator) {
  const std::vector<std::optional<DType>> dtypes = DTypesOf(graph, wrt, inputs, evaluator);
  for (const std::string& pattern : patterns) {
    const ValueId value = graph.Find(pattern);
    const DType dtype = value == kNoValue ? kFloat32 : dtypes[value].value_or(kFloat32);
    if (IsFloat(dtype)) continue;
    Refuse("cannot differentiate with respect to ", Quoted(pattern), ": it is ", NameOf(dtype),
           ", and only floats have gradients.");
  }
  const std::vector<bool> copies = BranchCopies(graph, patterns);
  std::vector<ValueId> floats;
  for (const ValueId value : wrt) {
    if (IsFloat(dtypes[value].value_or(kFloat32)) && !copies[value]) floats.push_back(value);
  }
  Require(!floats.empty(), "there is no float ",
          patterns.empty() ? "parameter" : "among " + QuotedList(NamesOf(graph, wrt)),
          " to differentiate with respect to. Name an input or any other value with --wrt.");
  return floats;
}

}  // namespace flatgrad::runtime
