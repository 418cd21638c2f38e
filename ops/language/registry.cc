#include "ops/language/registry.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"

namespace flatgrad::ops {

struct OpRegistry::Index : absl::flat_hash_map<absl::string_view, const Op*> {};

OpRegistry::OpRegistry(const OpRegistry* parent)
    : parent_(parent), by_name_(std::make_unique<Index>()) {}
OpRegistry::~OpRegistry() = default;

void OpRegistry::Add(Op op) {
  const Op& added = ops_.emplace_back(std::move(op));
  families_.push_back(family_);
  FLATGRAD_CHECK(by_name_->emplace(added.name, &added).second);
  for (const char* synonym : added.synonyms)
    FLATGRAD_CHECK(by_name_->emplace(synonym, &added).second);
}

const Op* OpRegistry::Find(absl::string_view name) const {
  for (const OpRegistry* registry = this; registry != nullptr; registry = registry->parent_) {
    const auto found = registry->by_name_->find(name);
    if (found != registry->by_name_->end()) return found->second;
  }
  return nullptr;
}

std::optional<OpUse> OpRegistry::Resolve(absl::string_view name) const {
  for (const OpRegistry* registry = this; registry != nullptr; registry = registry->parent_) {
    // The shortest stem wins: a function `f_bp` is reached through `f`, which checks its results.
    std::optional<OpUse> use;
    absl::string_view stem = name;
    for (int order = 0; order <= kMaxOrder; ++order) {
      const auto found = registry->by_name_->find(stem);
      if (found != registry->by_name_->end()) {
        const Op& op = *found->second;
        if (!op.internal && (order == 0 || !op.no_gradient)) use = {&op, order};
      }
      if (!absl::ConsumeSuffix(&stem, kPartnerSuffix)) break;
    }
    if (use) return use;
  }
  return std::nullopt;
}

std::vector<absl::string_view> OpRegistry::PublicNames() const {
  std::vector<absl::string_view> names;
  for (const OpRegistry* registry = this; registry != nullptr; registry = registry->parent_) {
    for (const Op& op : registry->ops_) {
      if (op.internal) continue;
      names.emplace_back(op.name);
      names.insert(names.end(), op.synonyms.begin(), op.synonyms.end());
    }
  }
  return names;
}

}  // namespace flatgrad::ops
