#include "runtime/transform/values/stored_records.h"

#include "graph/signature.h"

namespace flatgrad::runtime {

void SetRole(Graph& graph, Leaf& leaf, Role role, Basis basis) {
  leaf.kind = role == Role::kTrains ? LeafKind::kParameter : LeafKind::kConstant;
  StoredTensor& record = graph.EditSignature().tensors.by_name[graph.NameOf(leaf.value)];
  record.role = role;
  record.basis = std::move(basis);
}

std::string NameInModule(const StoredTensors& tensors, const std::string& stored) {
  const StoredTensor* record = tensors.Find(stored);
  const auto names = record != nullptr ? record->ModuleNames() : std::vector<std::string>();
  return names.empty() ? stored : names[0];
}

std::vector<std::string> TiedNames(const StoredTensors& tensors, const std::string& stored) {
  const std::string own = NameInModule(tensors, stored);
  std::vector<std::string> names;
  for (const auto& [alias, name] : tensors.tied) {
    if (name == own) names.push_back(alias);
  }
  return names;
}

}  // namespace flatgrad::runtime
