#include "ops/primitives/program.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ops/primitives/strides.h"

namespace flatgrad::ops {
namespace {

// In the order of ElementOp.
constexpr char kElementNames[] =
    "neg abs sign floor ceil round sqrt exp expm1 log log1p tanh sigmoid erf erfc gelu gelu_slope "
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh add subtract multiply divide "
    "floor_divide floor_mod truncate_mod maximum minimum pow squared_difference atan2 chain "
    "chain_tanh chain_sigmoid equal not_equal less less_equal and or xor shift_left shift_right "
    "select pass_if_greater share_of_winner mul_add moving_average";
static_assert(std::ranges::count(kElementNames, ' ') + 1 == kElementOpCount);

// The name of a line's work, and its parameters.
std::pair<std::string, std::string> WorkOf(const Instruction& instruction) {
  constexpr const char* kReductions[] = {"sum", "product", "max", "min"};
  const std::vector<std::string> elements = absl::StrSplit(kElementNames, ' ');
  switch (instruction.form) {
    case Form::kElement:
      return {elements[instruction.code], ""};
    case Form::kCast:
      return {"copy", ""};
    case Form::kReduce:
      return {kReductions[instruction.code], "axes=" + flatgrad::ToString(instruction.ints)};
    case Form::kConcat:
      return {"concat", absl::StrCat("axis=", instruction.ints[0])};
    default:
      return {instruction.primitive->name(), instruction.primitive->Parameters().ToString()};
  }
}

}  // namespace

bool Instruction::operator==(const Instruction& other) const {
  if (form != other.form || code != other.code || inputs != other.inputs || ints != other.ints) {
    return false;
  }
  return primitive == nullptr || (primitive->kind() == other.primitive->kind() &&
                                  absl::string_view(primitive->name()) == other.primitive->name() &&
                                  primitive->Parameters() == other.primitive->Parameters());
}

bool Layout::IsDense() const {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != stride) return size() == 0;
    stride *= shape[axis];
  }
  return true;
}

Ids Program::Line::results() const {
  Ids ids(result_count);
  std::iota(ids.begin(), ids.end(), first_result);
  return ids;
}

bool Program::ShowsWholeRoot(Id value) const {
  const Value& view = values[value];
  return view.root == value ||
         (view.offset == 0 && view.type.size() == values[view.root].type.size() &&
          view.strides == CanonicalDenseStrides(view.type.shape));
}

Types Program::TypesOf(absl::Span<const Id> ids) const {
  Types types;
  for (const Id id : ids) types.push_back(values[id].type);
  return types;
}

std::string ToString(const Program& program, absl::Span<const int> lines,
                     absl::Span<const Id> outputs) {
  absl::flat_hash_map<Id, std::string> names;  // Of the results so far, which are numbered afresh.
  const auto show = [&](std::string* text, Id id) {
    const Program::Value& value = program.values[id];
    const Instruction& source = program.LineOf(id).instruction;
    if (source.form == Form::kInput) {
      absl::StrAppend(text, "input", source.ints[0]);
    } else if (source.form != Form::kConstant) {
      absl::StrAppend(text, names.at(value.root));
    } else if (const Tensor& stored = program.constants[source.ints[0]]; stored.size() == 1) {
      return absl::StrAppend(text, stored.DoubleAt(0));
    } else {
      absl::StrAppend(text, "constant", source.ints[0]);
    }
    if (value.root == id) return;
    if (value.offset != 0) absl::StrAppend(text, "+", value.offset);
    absl::StrAppend(text, flatgrad::ToString(value.type.shape), ":",
                    flatgrad::ToString(value.strides));
  };
  std::string text;
  for (const int index : lines) {
    const Program::Line& line = program.lines[index];
    for (const Id id : line.results()) {
      const std::string& name = names.emplace(id, absl::StrCat("%", names.size())).first->second;
      absl::StrAppend(&text, id > line.first_result ? ", " : "", name, ": ",
                      flatgrad::ToString(program.values[id].type));
    }
    const auto [work, parameters] = WorkOf(line.instruction);
    absl::StrAppend(&text, " = ", work, "(", absl::StrJoin(line.instruction.inputs, ", ", show),
                    ")", parameters.empty() ? "" : " ", parameters, "\n");
  }
  return absl::StrCat(text, "return ", absl::StrJoin(outputs, ", ", show), "\n");
}

}  // namespace flatgrad::ops
