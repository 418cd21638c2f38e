// Tensor arrays. SameDiff changes one in place through its handle, and orders the changes by
// passing a token from each to the next. Here the token carries the list, and the handle is
// ignored.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// The handle is operands 0 and 1, so the op's own operands start here.
constexpr size_t kFirst = 2;

// The list in the last two operands, and then the op's own, of which there must be `count`.
Values ListAnd(Translation& t, size_t count) {
  const std::vector<Operand>& operands = t.arguments().operands;
  if (operands.empty() || !operands[0].in_list) Unsupported("without a handle");
  if (operands.size() != kFirst + count + 2 || !operands.back().in_list)
    Unsupported("without a flow token");
  t.IgnoreOtherInputs();
  Values values = {t[kFirst + count], t[kFirst + count + 1]};
  for (size_t index = 0; index < count; ++index) values.push_back(t[kFirst + index]);
  return values;
}

// SameDiff's own stack and unstack give -1 as the indices.
bool IsEveryIndex(const Translation& t) {
  const Tensor& indices = t.arguments().operands[kFirst].stored;
  return indices && indices.size() == 1 && indices.IntAt(0) == -1;
}

// Both the handle and the token stand for the new list.
Values Create(Translation& t) {
  const Value size = t.Has(0) ? t[0] : t.IntConstant(0);
  const Values list = t.ApplyAll("create_list", {size}, {}, 2);
  return {list[0], list[1], list[0], list[1]};
}

Values Scatter(Translation& t) {
  const Values operands = ListAnd(t, 2);
  if (IsEveryIndex(t)) return t.ApplyAll("unstack_list", {operands[3]}, {}, 2);
  return t.ApplyAll("scatter_list", operands, {}, 2);
}

Values Split(Translation& t) {
  const Values operands = ListAnd(t, 2);
  return t.ApplyAll("split_list", {operands[2], operands[3]}, {}, 2);
}

Value Gather(Translation& t) {
  const Values operands = ListAnd(t, 1);
  return IsEveryIndex(t) ? Apply("stack_list", {operands[0], operands[1]})
                         : Apply("gather_list", operands);
}

// Also gives each item's length, which is in the second column of the list's shapes.
Values Join(Translation& t) {
  const Values list = ListAnd(t, 0);
  return {Apply("concat_list", list), Apply("gather", {list[1], t.IntConstant(1)}, {{"axis", 1}})};
}

constexpr CustomRule kCustom[] = {
    {"create_list tensorarrayv3", Create, kNone, Role::kGivesList},
    {"write_list tensorarraywritev3",
     +[](Translation& t) { return t.ApplyAll("write_list", ListAnd(t, 2), {}, 2); }, kNone,
     Role::kGivesList},
    {"scatter_list tensorarrayscatterv3", Scatter, kNone, Role::kGivesList},
    {"split_list tensorarraysplitv3", Split, kNone, Role::kGivesList},
    {"read_list tensorarrayreadv3",
     +[](Translation& t) { return Apply("read_list", ListAnd(t, 1)); }, kNone, Role::kReadsList},
    {"gather_list pick_list tensorarraygatherv3", Gather, kNone, Role::kReadsList},
    {"tensorarrayconcatv3", Join, kNone, Role::kReadsList},
    {"size_list tensorarraysizev3",
     +[](Translation& t) { return Apply("size_list", ListAnd(t, 0)); }, kNone, Role::kReadsList},
};

}  // namespace

RuleTable ListRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
