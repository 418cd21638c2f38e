// Finds ops by name. A const registry may be shared by concurrent callers.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "ops/language/op.h"

namespace flatgrad::ops {

inline constexpr absl::string_view kPartnerSuffix = "_bp";

// What a node's op name means: "relu" is order 0, "relu_bp" order 1, "relu_bp_bp" order 2.
struct OpUse {
  const Op* op = nullptr;
  int order = 0;
};

class OpRegistry {
 public:
  // Names that this registry does not hold are looked up in `parent`, which must outlive it.
  explicit OpRegistry(const OpRegistry* parent = nullptr);
  ~OpRegistry();
  OpRegistry(const OpRegistry&) = delete;
  OpRegistry& operator=(const OpRegistry&) = delete;

  void Add(Op op);

  // By exact name or synonym, internal ops included; null if there is none.
  const Op* Find(absl::string_view name) const;
  // What a graph may call: a public op, or a partner of any order up to kMaxOrder.
  std::optional<OpUse> Resolve(absl::string_view name) const;
  static constexpr int kMaxOrder = 8;

  // This registry's own ops, in the order of adding, and their family's name.
  const std::deque<Op>& ops() const { return ops_; }
  absl::string_view FamilyOf(size_t index) const { return families_[index]; }
  void StartFamily(absl::string_view name) { family_ = name; }

  std::vector<absl::string_view> PublicNames() const;  // The parent's too.

 private:
  const OpRegistry* parent_;
  std::deque<Op> ops_;
  std::vector<absl::string_view> families_;
  absl::string_view family_;
  struct Index;  // Hidden, so that op families need not parse a hash table.
  std::unique_ptr<Index> by_name_;
};

// Built on first use and never changed.
const OpRegistry& BuiltinOps();
// Refuses (refusal.h) an op that the full library has and a trimmed one lacks, or that op's
// partner.
void RefuseIfLeftOut(absl::string_view op);

}  // namespace flatgrad::ops
