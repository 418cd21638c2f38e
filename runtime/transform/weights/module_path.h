// The TorchScript exporter names a node by the modules that were running, as in
// "/layer1/layer1.0/conv1/Conv", and the tools that rewrite its files keep those names. Internal.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace flatgrad::runtime {

// "layer1", "0" and "conv1".
inline std::vector<std::string> ModulePathOf(absl::string_view node_name) {
  const size_t slash = node_name.rfind('/');
  if (slash == absl::string_view::npos) return {};
  std::vector<std::string> scopes;
  for (const absl::string_view scope :
       absl::StrSplit(node_name.substr(0, slash), '/', absl::SkipEmpty())) {
    if (!scopes.empty() && absl::StartsWith(scope, scopes.back() + ".")) scopes.pop_back();
    scopes.emplace_back(scope);
  }
  return absl::StrSplit(absl::StrJoin(scopes, "."), '.', absl::SkipEmpty());
}

}  // namespace flatgrad::runtime
