#include "ops/language/signature.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/spelling.h"

namespace flatgrad::ops {
namespace {

[[noreturn]] void RefuseUnknownAttr(const Op& op, absl::string_view name) {
  std::vector<absl::string_view> known;
  known.reserve(op.attrs.size());
  for (const AttrSpec& spec : op.attrs) known.emplace_back(spec.name);
  Refuse("unknown attribute ", Quoted(name), ".", DidYouMean(name, known), " The op takes ",
         known.empty() ? "none" : absl::StrJoin(known, ", "), ".");
}

}  // namespace

const Port& InputPort(const Op& op, size_t index) {
  return op.inputs[std::min(index, op.inputs.size() - 1)];
}

void CheckAttrs(const Op& op, const Attrs& attrs) {
  for (const Attrs::Entry& given : attrs) {
    const auto spec = std::ranges::find_if(
        op.attrs, [&](const AttrSpec& candidate) { return given.name == candidate.name; });
    if (spec == op.attrs.end()) RefuseUnknownAttr(op, given.name);
    if (!given.value.ConvertsTo(spec->type)) {
      Refuse("attribute ", Quoted(given.name), " must be ", NameOf(spec->type), ", but is ",
             given.value.ToString());
    }
  }
  for (const AttrSpec& spec : op.attrs) {
    if (spec.required && attrs.Find(spec.name) == nullptr) {
      Refuse("attribute ", Quoted(spec.name), " is missing; it must be ", NameOf(spec.type));
    }
  }
}

void CheckOperandCount(const Op& op, size_t count) {
  size_t least = op.inputs.size();
  while (least > 0 && op.inputs[least - 1].optional) --least;
  const bool many = !op.inputs.empty() && op.inputs.back().many;
  if (count >= least && (many || count <= op.inputs.size())) return;
  const std::string wanted = many ? absl::StrCat("at least ", least)
                             : least < op.inputs.size()
                                 ? absl::StrCat(least, " to ", op.inputs.size())
                                 : absl::StrCat(least);
  Refuse("the op takes ", wanted, " inputs (", DescribePorts(op.inputs), "), but has ", count);
}

std::optional<DType> CheckOperands(const Op& op, ExprSpan operands) {
  CheckOperandCount(op, operands.size());
  std::optional<DType> common;
  size_t decider = 0;
  for (size_t index = 0; index < operands.size(); ++index) {
    const Port& port = InputPort(op, index);
    const Expr operand = operands[index];
    if (!operand) {
      if (!port.optional) Refuse("input ", index, " (", port.name, ") may not be left out");
    } else if (port.role == Port::kIndex && !IsInteger(operand.dtype())) {
      Refuse(port.name, " must be integers, but is ", ToString(operand));
    } else if (port.role == Port::kNumber && operand.dtype() == kBool) {
      Refuse(port.name, " must be numbers, but is ", ToString(operand), ". Cast it first.");
    } else if (port.role == Port::kData || port.role == Port::kNumber) {
      common = Promote(common.value_or(operand.dtype()), operand.dtype());
      if (common == operand.dtype()) decider = index;
    }
  }
  if (common && (op.dtypes & Only(*common)) == 0) {
    Refuse(op.name, " takes ", DescribeDTypes(op.dtypes), ", but ", InputPort(op, decider).name,
           " is ", operands[decider] ? ToString(operands[decider]) : NameOf(*common).data(),
           ". Cast it first.");
  }
  return common;
}

std::string DescribePorts(absl::Span<const Port> ports) {
  return absl::StrJoin(ports, ", ", [](std::string* out, const Port& port) {
    absl::StrAppend(out, port.optional ? "[" : "", port.name, port.many ? "..." : "",
                    port.optional ? "]" : "");
  });
}

}  // namespace flatgrad::ops
