#include "io/models/samediff/rules/rules.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "io/models/samediff/reader.h"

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

// The second operand of a formula, wherever the node keeps it.
Value SecondOperand(Translation& t, Value x) {
  const Arguments& arguments = t.arguments();
  if (arguments.scalar && !t.Has(1)) {
    if (arguments.scalar.size() != 1) Unsupported("with a scalar of ", arguments.scalar.size());
    return CastLike(t.Constant(arguments.scalar.Reshaped({})), x);
  }
  return t.Data(1);
}

struct Speller {
  Values operator()(const char* op) const {
    Values inputs = {t.Data(0)};
    if (t.arguments().legacy && (t.arguments().scalar || t.Has(1))) {
      inputs.push_back(SecondOperand(t, inputs[0]));
    }
    while (t.Has(inputs.size())) inputs.push_back(t.Data(inputs.size()));
    return {Apply(op, inputs)};
  }
  Values operator()(Value (*formula)(Value)) const { return {formula(t.Data(0))}; }
  Values operator()(Value (*formula)(Value, Value)) const {
    const Value x = t.Data(0);
    return {formula(x, SecondOperand(t, x))};
  }
  Values operator()(Value (*rule)(Translation&)) const { return {rule(t)}; }
  Values operator()(Values (*rule)(Translation&)) const { return rule(t); }

  Translation& t;
};

}  // namespace

Values Spell(const Spelling& spelling, Translation& translation) {
  const Arguments& arguments = translation.arguments();
  if (arguments.reduces_one && translation.Has(1) && arguments.operands[1].stored &&
      translation.Stored(1).size() == 0) {
    return {translation[0]};  // SameDiff copies x, whichever the reduction.
  }
  return std::visit(Speller{translation}, spelling);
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
  for (const RuleTable& table : {ActivationRules(), IndexRules(), ListRules(), LossRules(),
                                 MathsRules(), MatrixRules(), NormRules(), RandomRules(),
                                 RecurrentRules(), ReductionRules(), ShapeRules(), WindowRules()}) {
    for (const CustomRule& rule : table.custom) Add(rule);
    for (const LegacyRule& rule : table.legacy) Add(rule);
  }
  for (const auto& [number, name, role] : kFlow) {
    const Match match = {.name = name, .role = role};
    by_number_[{OpType::Logic, number}] = match;
    by_name_[{OpType::Logic, KeyOf(OpType::Logic, name)}] = match;
  }
}

void Rules::Add(const CustomRule& rule) {
  const auto add = [&](const std::string& name, Partner backward) {
    const Match match = {name, &rule.spelling, backward,
                         backward == Partner::kNone ? rule.role : Role::kPlain};
    FLATGRAD_CHECK(by_name_.try_emplace({OpType::Custom, name}, match).second);
    by_number_[{OpType::Custom, HashOfName(name)}] = match;
  };
  const std::vector<std::string> names = absl::StrSplit(rule.names, ' ');
  if (rule.partner != Partner::kNone && absl::EndsWith(names.front(), "_bp")) {
    return add(names.front(), rule.partner);
  }
  for (const std::string& name : names) add(name, Partner::kNone);
  if (rule.partner == Partner::kNone) return;
  add(names.front() + (rule.partner == Partner::kLoss ? "_grad" : "_bp"), rule.partner);
}

void Rules::Add(const LegacyRule& rule) {
  for (const absl::string_view name : absl::StrSplit(rule.names, ' ')) {
    const Match match = {std::string(name), &rule.spelling};
    FLATGRAD_CHECK(by_name_.try_emplace({rule.type, KeyOf(rule.type, name)}, match).second);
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
  const auto found = by_name_.find({type, KeyOf(type, name)});
  if (found != by_name_.end()) return found->second;
  // A synonym that the tables lack still carries the hash of the canonical name.
  const auto hashed = by_number_.find({type, number});
  if (type == OpType::Custom && hashed != by_number_.end()) return hashed->second;
  return {std::string(name)};
}

std::vector<std::string> Rules::Names() const {
  std::vector<std::string> names;
  for (const auto& [key, match] : by_name_) {
    names.push_back(key.first == OpType::Custom
                        ? match.name
                        : absl::StrCat(match.name, " (", schema::EnumNameOpType(key.first), ")"));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace flatgrad::importers::samediff

namespace flatgrad {

std::vector<std::string> SupportedSameDiffOps() { return importers::samediff::Rules().Names(); }

}  // namespace flatgrad
