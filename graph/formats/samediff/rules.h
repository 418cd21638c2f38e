// The tables that map libnd4j's ops to flatgrad's. Internal.
#pragma once

#include <string>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "flatgrad/graph/formats/samediff/translation.h"
#include "flatgrad/schema/samediff_generated.h"

namespace flatgrad::samediff {

using schema::OpType;

// Whether libnd4j has a backward op, and where that takes its upstream gradient. It gives the
// gradients of the first operands.
enum class Partner : uint8_t {
  kNone,
  kLast,        // NAME_bp(operands..., upstream).
  kSecond,      // NAME_bp(x, upstream, other operands...).
  kEachOutput,  // NAME_bp(operands..., upstreams...), with a gradient for every operand.
  kLoss,        // NAME_grad(operands...), whose upstream is all ones.
};

// How an op is spelt: as one of ours, on all the inputs; as a formula of one operand or of two, the
// second of which a legacy op may hold as its scalar; or by a function of the whole node.
using Spelling = std::variant<const char*, Value (*)(Value), Value (*)(Value, Value),
                              Value (*)(Translation&), Values (*)(Translation&)>;

struct CustomRule {
  const char* names;  // Split by spaces. The first is the one that the backward op extends.
  Spelling spelling;
  Partner partner = Partner::kNone;
};

struct LegacyRule {
  OpType type;
  int number;
  const char* names;
  Spelling spelling;
};

absl::Span<const CustomRule> MathsRules();
absl::Span<const CustomRule> ReductionRules();
absl::Span<const CustomRule> ShapeRules();
absl::Span<const CustomRule> LayerRules();
absl::Span<const LegacyRule> LegacyMathsRules();
absl::Span<const LegacyRule> LegacyReductionRules();

Values Spell(const Spelling& spelling, Translation& translation);

// What libnd4j stores as the number of a custom op.
int64_t HashOfName(absl::string_view name);

class Rules {
 public:
  struct Match {
    std::string name;
    const Spelling* spelling = nullptr;  // Null if the op is not supported.
    Partner backward = Partner::kNone;   // Unless this is the forward op.
  };

  Rules();
  // By name, or by number if the name is empty.
  Match Find(OpType type, absl::string_view name, int64_t number) const;
  std::vector<std::string> Names() const;

 private:
  void Add(const CustomRule& rule);
  void Add(const LegacyRule& rule);

  absl::flat_hash_map<std::pair<OpType, std::string>, Match> by_name_;
  absl::flat_hash_map<std::pair<OpType, int64_t>, Match> by_number_;
};

}  // namespace flatgrad::samediff
