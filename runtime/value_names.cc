#include "flatgrad/runtime/value_names.h"

#include <fnmatch.h>

#include "absl/container/flat_hash_set.h"
#include "flatgrad/graph/metadata.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {
namespace {

[[noreturn]] void RefuseUnmatched(const Graph& graph, const std::string& pattern,
                                  absl::Span<const ValueId> among, absl::string_view noun) {
  const std::string hint = DidYouMeanOneOf(pattern, NamesOf(graph, among));
  const bool is_glob = pattern.find_first_of("*?[") != std::string::npos;
  Refuse("no ", noun, is_glob ? " matches " : " is named ", Quoted(pattern), ".",
         hint.empty() ? " `flatgrad inspect --nodes` lists the names." : hint);
}

bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool MatchesModuleName(const Graph& graph, const std::string& pattern, ValueId value) {
  const auto found = graph.metadata.find(metadata::kModuleNamePrefix + graph.NameOf(value));
  return found != graph.metadata.end() && Matches(pattern, found->second);
}

std::vector<ValueId> FindAmong(const Graph& graph, absl::Span<const std::string> patterns,
                               absl::Span<const ValueId> among, absl::string_view noun,
                               bool module_names = false) {
  const std::vector<bool> eligible = Marked(graph, among);
  std::vector<ValueId> found;
  for (const std::string& pattern : patterns) {
    const ValueId exact = graph.Find(pattern);
    if (exact != kNoValue && eligible[exact]) {
      found.push_back(exact);
      continue;
    }
    const size_t before = found.size();
    for (const ValueId value : among) {
      if (Matches(pattern, graph.NameOf(value)) ||
          (module_names && MatchesModuleName(graph, pattern, value))) {
        found.push_back(value);
      }
    }
    if (found.size() == before) RefuseUnmatched(graph, pattern, among, noun);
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
  return FindAmong(graph, patterns, defined, "value");
}

std::vector<ValueId> FindParameters(const Graph& graph, absl::Span<const std::string> patterns) {
  return FindAmong(graph, patterns, graph.LeavesOf(LeafKind::kParameter), "parameter",
                   /*module_names=*/true);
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
