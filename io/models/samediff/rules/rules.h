// The tables that map libnd4j's ops to flatgrad's. Internal.
#pragma once

#include "io/models/kit/rules.h"
#include "io/models/samediff/rules/translation.h"
#include "schema/samediff_generated.h"

namespace flatgrad::importers::samediff {

using schema::OpType;

// Whether libnd4j has a backward op, and where that takes its upstream gradient. It gives the
// gradients of the first operands.
enum class Partner : uint8_t {
  kNone,
  kLast,        // NAME_bp(operands..., upstream).
  kSecond,      // NAME_bp(x, upstream, other operands...).
  kBetween,     // NAME_bp(operands with a gradient..., upstream, other operands...).
  kEachOutput,  // NAME_bp(operands..., upstreams...), with a gradient for every operand.
  kLoss,        // NAME_grad(operands...), whose upstream is all ones.
};
using enum Partner;

// What the reader must know of an op besides its spelling.
enum class Role : uint8_t {
  kPlain,
  kIdentity,
  kLoss,       // Its first operand is a prediction.
  kRandom,     // It gets the graph's random key as a last operand.
  kReadsList,  // A tensor array is two operands, and two results.
  kGivesList,
  // The rest is control flow, which has no spelling.
  kSwitch,
  kMerge,
  kEnter,
  kExit,
  kNext,
  kLoopCond,
};

struct CustomRule {
  // Split by spaces. The backward op extends the first, unless that ends in _bp or Bp itself: then
  // the spelling is only there to be differentiated.
  const char* names;
  Spelling<Translation> spelling;
  Partner partner = kNone;
  Role role = Role::kPlain;
};

struct LegacyRule {
  OpType type;
  int number;  // With -1, it is found by name only.
  const char* names;
  Spelling<Translation> spelling;
};

// The commonest types of legacy ops.
inline constexpr OpType kSame = OpType::TransformSame;
inline constexpr OpType kStrict = OpType::TransformStrict;
inline constexpr OpType kScalar = OpType::Scalar;

struct RuleTable {
  absl::Span<const CustomRule> custom;
  absl::Span<const LegacyRule> legacy;
};

// Each is in the file of its name.
RuleTable ActivationRules();
RuleTable IndexRules();
RuleTable ListRules();
RuleTable LossRules();
RuleTable MathsRules();
RuleTable MatrixRules();
RuleTable NativeRules();
RuleTable NormRules();
RuleTable RandomRules();
RuleTable RecurrentRules();
RuleTable ReductionRules();
RuleTable ShapeRules();
RuleTable WindowRules();

// Spell, where the name of one of our ops may also be a whole call (native_call.h).
Values Follow(const Spelling<Translation>& spelling, Translation& t);

// What libnd4j stores as the number of a custom op.
int64_t HashOfName(absl::string_view name);

class Rules {
 public:
  struct Match {
    std::string name;
    const Spelling<Translation>* spelling = nullptr;  // Null if the op is not supported.
    Partner backward = kNone;                         // Unless this is the forward op.
    Role role = Role::kPlain;
  };

  Rules();
  // By name, or by number if the name is empty.
  Match Find(OpType type, absl::string_view name, int64_t number) const;
  std::vector<std::string> Names() const;

 private:
  void Add(const CustomRule& rule);
  void Add(const LegacyRule& rule);

  Rulebook<Match> by_name_;  // Each OpType is a family.
  absl::flat_hash_map<std::pair<OpType, int64_t>, Match> by_number_;
};

}  // namespace flatgrad::importers::samediff
