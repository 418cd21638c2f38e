#include "runtime/transform/values/value_names.h"

#include <fnmatch.h>

#include "absl/container/flat_hash_set.h"
#include "base/joined.h"
#include "base/refusal.h"
#include "base/spelling.h"
#include "graph/signature.h"
#include "runtime/transform/values/stored_records.h"

namespace flatgrad::runtime {
namespace {

[[noreturn]] void RefuseUnmatched(const Graph& graph, const std::string& pattern,
                                  absl::Span<const ValueId> among, absl::string_view noun) {
  const std::string hint = DidYouMean(pattern, NamesOf(graph, among));
  const bool is_glob = pattern.find_first_of("*?[") != std::string::npos;
  Refuse("no ", noun, is_glob ? " matches " : " is named ", Quoted(pattern), ".",
         hint.empty() ? " `flatgrad inspect --nodes` lists the names." : hint);
}

// The names that the value had in the module that the graph was exported from.
std::vector<std::string> ModuleNamesOf(const Graph& graph, ValueId value) {
  const StoredTensors& tensors = graph.signature().tensors;
  const StoredTensor* record = tensors.Find(graph.NameOf(value));
  if (record == nullptr) return {};
  return Joined(record->ModuleNames(), TiedNames(tensors, graph.NameOf(value)));
}

std::vector<ValueId> Matching(const Graph& graph, const std::string& pattern,
                              absl::Span<const ValueId> among) {
  const auto matches = [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  std::vector<ValueId> found;
  for (const ValueId value : among) {
    if (matches(graph.NameOf(value)) || std::ranges::any_of(ModuleNamesOf(graph, value), matches)) {
      found.push_back(value);
    }
  }
  return found;
}

// An exact name may be of either list. A glob looks at `others` only if none of `usual` matches.
std::vector<ValueId> FindAmong(const Graph& graph, absl::Span<const std::string> patterns,
                               const std::vector<ValueId>& usual, absl::Span<const ValueId> others,
                               absl::string_view noun) {
  const std::vector<bool> is_listed = Marked(graph, Joined(usual, others));
  std::vector<ValueId> found;
  for (const std::string& pattern : patterns) {
    std::vector<ValueId> matched = {graph.Find(pattern)};
    if (matched[0] == kNoValue || !is_listed[matched[0]]) matched = Matching(graph, pattern, usual);
    if (matched.empty()) matched = Matching(graph, pattern, others);
    if (matched.empty()) RefuseUnmatched(graph, pattern, usual, noun);
    found.insert(found.end(), matched.begin(), matched.end());
  }
  return Distinct(found);
}

}  // namespace

std::vector<ValueId> FindValues(const Graph& graph, absl::Span<const std::string> patterns) {
  std::vector<ValueId> defined;
  defined.reserve(graph.value_count());
  for (const Leaf& leaf : graph.leaves) defined.push_back(leaf.value);
  for (const Node& node : graph.nodes) {
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) defined.push_back(output);
    }
  }
  return FindAmong(graph, patterns, defined, {}, "value");
}

std::vector<ValueId> FindParameters(const Graph& graph, absl::Span<const std::string> patterns) {
  std::vector<ValueId> constants;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kConstant && IsFloat(*leaf.dtype)) constants.push_back(leaf.value);
  }
  return FindAmong(graph, patterns, graph.LeavesOf(LeafKind::kParameter), constants, "parameter");
}

std::vector<const Leaf*> IndexLeaves(const Graph& graph) {
  std::vector<const Leaf*> leaves(graph.value_count());
  for (const Leaf& leaf : graph.leaves) leaves[leaf.value] = &leaf;
  return leaves;
}

std::vector<bool> Marked(const Graph& graph, absl::Span<const ValueId> values) {
  std::vector<bool> marked(graph.value_count());
  for (const ValueId value : values) marked[value] = true;
  return marked;
}

std::vector<ValueId> AllValues(const Graph& graph) {
  const Ints all = Iota(graph.value_count());
  return {all.begin(), all.end()};
}

std::vector<ValueId> Distinct(absl::Span<const ValueId> values) {
  absl::flat_hash_set<ValueId> seen;
  std::vector<ValueId> distinct;
  for (const ValueId value : values) {
    if (seen.insert(value).second) distinct.push_back(value);
  }
  return distinct;
}

std::vector<std::string> NamesOf(const Graph& graph, absl::Span<const ValueId> values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const ValueId value : values) names.push_back(graph.NameOf(value));
  return names;
}

}  // namespace flatgrad::runtime
