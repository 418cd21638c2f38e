#include "graph/stored_tensors.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace flatgrad {
namespace {

std::string Statement(const std::string& name, const StoredTensor& tensor) {
  constexpr const char* kRoles[] = {"trains", "frozen", "running statistic"};
  std::string text = kRoles[static_cast<int>(tensor.role)];
  const std::string sources = absl::StrJoin(tensor.ModuleNames(), ", ");
  if (!tensor.folded_from.empty()) {
    absl::StrAppend(&text, ", folded from ", sources);
  } else if (!sources.empty() && sources != name) {
    absl::StrAppend(&text, tensor.blocks[0].count > 1 ? ", made of rows of " : ", was ", sources,
                    tensor.transposed ? ", transposed" : "");
  }
  if (tensor.folded_norm)
    absl::StrAppend(&text, ", with norm ", tensor.folded_norm->norm, " folded in");
  if (tensor.can_be_fed) text += ", can be fed";
  return text;
}

}  // namespace

std::vector<std::string> StoredTensor::ModuleNames() const {
  std::vector<std::string> names = folded_from;
  for (const ModuleBlock& block : blocks) {
    if (std::ranges::count(names, block.tensor) == 0) names.push_back(block.tensor);
  }
  return names;
}

const StoredTensor* StoredTensors::Find(const std::string& name) const {
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : &found->second;
}

std::vector<SignatureLine> Lines(const StoredTensors& tensors) {
  std::vector<SignatureLine> lines;
  for (const auto& [name, tensor] : tensors.by_name) {
    if (tensor.role != Role::kConstant)
      lines.push_back({name, Statement(name, tensor), tensor.basis});
  }
  const Authority authority = tensors.absent ? Authority::kFile : Authority::kGuess;
  for (const auto& [alias, name] : tensors.tied) {
    lines.push_back({alias, "tied to " + name, {authority, "two layers use one tensor"}});
  }
  return lines;
}

}  // namespace flatgrad
