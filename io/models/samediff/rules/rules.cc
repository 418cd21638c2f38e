#include "io/models/samediff/rules/rules.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "io/models/samediff/rules/native_call.h"

namespace flatgrad::importers::samediff {
namespace {

constexpr std::array<uint64_t, 256> kHashTable = [] {
  std::array<uint64_t, 256> table{};
  uint64_t state = 0x544B2FBACAAF1684;
  for (uint64_t& entry : table) {
    for (int round = 0; round < 31; ++round) {
      state ^= state >> 7;
      state ^= state << 11;
      state ^= state >> 10;
    }
    entry = state;
  }
  return table;
}();

struct FlowRule {
  int number;
  const char* name;
  Role role;
};
constexpr FlowRule kFlow[] = {
    {30, "switch", Role::kSwitch},      {60, "merge", Role::kMerge},
    {70, "loop_cond", Role::kLoopCond}, {80, "next_iteration", Role::kNext},
    {90, "exit", Role::kExit},          {100, "enter", Role::kEnter}};

// A legacy op's name is only a label, whose case and affixes vary from one Java class to the next.
std::string KeyOf(OpType type, absl::string_view name) {
  if (type == OpType::Custom) return std::string(name);
  return absl::StrReplaceAll(absl::AsciiStrToLower(name),
                             {{"_", ""}, {"scalar", ""}, {"broadcast", ""}, {"reduce", ""}});
}

}  // namespace

Values Follow(const Spelling<Translation>& spelling, Translation& t) {
  const auto* const line = std::get_if<const char*>(&spelling);
  return line != nullptr && absl::StrContains(*line, '(') ? SpellCall(*line, t)
                                                          : Spell(spelling, t);
}

int64_t HashOfName(absl::string_view name) {
  constexpr uint64_t kMultiplier = 7664345821815920749;
  uint64_t hash = 0xBB40E64DA205B064;
  for (const char letter : name) {
    hash = (hash * kMultiplier) ^ kHashTable[static_cast<uint8_t>(letter)];
    hash = (hash * kMultiplier) ^ kHashTable[0];
  }
  return static_cast<int64_t>(hash);
}

Rules::Rules() {
  for (const RuleTable& table :
       {ActivationRules(), IndexRules(), ListRules(), LossRules(), MathsRules(), MatrixRules(),
        NativeRules(), NormRules(), RandomRules(), RecurrentRules(), ReductionRules(), ShapeRules(),
        WindowRules()}) {
    for (const CustomRule& rule : table.custom) Add(rule);
    for (const LegacyRule& rule : table.legacy) Add(rule);
  }
  for (const auto& [number, name, role] : kFlow) {
    const Match match = {.name = name, .role = role};
    by_number_[{OpType::Logic, number}] = match;
    by_name_.Add(EnumNameOpType(OpType::Logic), KeyOf(OpType::Logic, name), match);
  }
}

void Rules::Add(const CustomRule& rule) {
  const auto add = [&](const std::string& name, Partner backward) {
    const Match match = {name, &rule.spelling, backward,
                         backward == kNone ? rule.role : Role::kPlain};
    by_name_.Add(EnumNameOpType(OpType::Custom), name, match);
    by_number_[{OpType::Custom, HashOfName(name)}] = match;
  };
  const std::vector<std::string> names = absl::StrSplit(rule.names, ' ');
  if (rule.partner != kNone && (names.front().ends_with("_bp") || names.front().ends_with("Bp"))) {
    return add(names.front(), rule.partner);
  }
  for (const std::string& name : names) add(name, kNone);
  if (rule.partner == kNone) return;
  add(names.front() + (rule.partner == kLoss ? "_grad" : "_bp"), rule.partner);
}

void Rules::Add(const LegacyRule& rule) {
  for (const absl::string_view name : absl::StrSplit(rule.names, ' ')) {
    const Match match = {std::string(name), &rule.spelling};
    by_name_.Add(EnumNameOpType(rule.type), KeyOf(rule.type, name), match);
    if (rule.number >= 0) by_number_.try_emplace({rule.type, rule.number}, match);
  }
}

Rules::Match Rules::Find(OpType type, absl::string_view name, int64_t number) const {
  if (name.empty()) {
    const auto found = by_number_.find({type, number});
    return found != by_number_.end()
               ? found->second
               : Match{absl::StrCat(schema::EnumNameOpType(type), "#", number)};
  }
  if (const Match* named = by_name_.Find(EnumNameOpType(type), KeyOf(type, name))) return *named;
  // A synonym that the tables lack still carries the hash of the canonical name.
  const auto hashed = by_number_.find({type, number});
  if (type == OpType::Custom && hashed != by_number_.end()) return hashed->second;
  return {std::string(name)};
}

std::vector<std::string> Rules::Names() const {
  return by_name_.Names([](absl::string_view type, auto& /*key*/, const Match& match) {
    return type == EnumNameOpType(OpType::Custom) ? match.name
                                                  : absl::StrCat(match.name, " (", type, ")");
  });
}

}  // namespace flatgrad::importers::samediff
