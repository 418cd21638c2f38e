#include "runtime/debug/comparison.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "runtime/debug/checks.h"

namespace flatgrad::debug {

double ToleranceOf(DType dtype) { return IsHalf(dtype) ? 5e-2 : 1e-3; }

Problem Jittered(Problem problem, uint64_t key) {
  for (const Leaf& leaf : problem.graph->leaves) {
    if (leaf.kind == LeafKind::kConstant) continue;
    Tensor& tensor = problem.leaves[leaf.value];
    tensor = Jittered(tensor, RandomBits(key, leaf.value));
  }
  return problem;
}

Gap GapBetween(const Tensor& got, const Tensor& expected, double relative, bool strict) {
  if (!got || !expected) return {};
  if (got.size() != expected.size()) return {INFINITY};
  Gap widest;
  for (int64_t start = 0; start < got.size(); start += kPieceElements) {
    const Tensor pieces[] = {PieceAt(got, start), PieceAt(expected, start)};
    const auto* left = pieces[0].data<double>();
    const auto* right = pieces[1].data<double>();
    for (int64_t i = 0, count = pieces[0].size(); i < count; ++i) {
      if (left[i] == right[i] || (std::isnan(left[i]) && std::isnan(right[i]))) continue;
      if (!strict && !std::isfinite(right[i])) continue;
      const double size = std::fabs(left[i] - right[i]) - relative * std::fabs(right[i]);
      if (size <= widest.size) continue;
      widest = {std::isnan(size) ? INFINITY : size, start + i, left[i], right[i]};
    }
  }
  return widest;
}

void Place(Finding& finding, const Gap& gap, const Tensor& expected) {
  if (expected.size() > 0) finding.element = PositionOf(gap.element, expected.shape());
  finding.got = gap.got;
  finding.expected = gap.expected;
}

std::string At(const Finding& finding) {
  return !finding.element || finding.element->empty() ? "" : " at " + ToString(*finding.element);
}

std::vector<Quantity> Computed(const Trace& trace, absl::Span<const ValueId> ids, bool gradient) {
  std::vector<Quantity> quantities;
  for (const ValueId id : ids) {
    if (Quantity{id, gradient}.In(trace) != kNoValue) quantities.push_back({id, gradient});
  }
  std::ranges::sort(quantities, {}, [&](Quantity quantity) {
    const ValueId value = trace.outermost[quantity.id];
    return std::pair(gradient ? -value : value, quantity.id);
  });
  return quantities;
}

Tensors FromTrace(const Trace& trace, absl::Span<const Quantity> quantities) {
  ValueIds values;
  for (const Quantity quantity : quantities) values.push_back(quantity.In(trace));
  return trace.TensorsOf(values);
}

Finding FindingFor(const Trace& trace, ValueId value, const char* kind) {
  const int producer = trace.values[value].producer;
  Finding finding = producer >= 0 ? trace.FindingAt(trace.steps[producer], kind)
                                  : Finding{.kind = kind, .node = trace.NameOf(value)};
  if (producer >= 0) finding.reproduction = Reproduce(trace, trace.steps[producer]);
  finding.values = {trace.NameOf(value)};
  return finding;
}

double CoarsestTolerance(const Trace& trace) {
  const bool any_half = std::ranges::any_of(
      trace.values, [](const Value& value) { return IsHalf(value.tensor.dtype()); });
  return ToleranceOf(any_half ? kFloat16 : kFloat32);
}

}  // namespace flatgrad::debug
