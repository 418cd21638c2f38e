// Holds a use of an op against its record. Each check refuses what does not fit. Internal.
#pragma once

#include "ops/language/op.h"

namespace flatgrad::ops {

// The port that operand `index` fills.
const Port& InputPort(const Op& op, size_t index);

void CheckAttrs(const Op& op, const Attrs& attrs);
void CheckOperandCount(const Op& op, size_t count);
// Returns the dtype that the data operands promote to, if there are any.
std::optional<DType> CheckOperands(const Op& op, ExprSpan operands);

std::string DescribePorts(absl::Span<const Port> ports);  // "x, [bias], rest..."

}  // namespace flatgrad::ops
