#include "runtime/debug/corner.h"

#include <algorithm>
#include <set>

#include "ops/primitives/interpret.h"

namespace flatgrad::debug {
namespace {

// A step of a recurrence that is written out takes some 100 KB of plans.
constexpr int64_t kLongestRecurrence = 256;
// Longer than any kernel's tile, and a multiple of none.
constexpr int64_t kCornerLength = 131;
constexpr int64_t kShortest = 3;

int64_t ElementsOf(const Example& example) {
  int64_t elements = 0;
  for (const Tensors* tensors : {&example.operands, &example.results}) {
    for (const Tensor& tensor : *tensors) elements += tensor ? tensor.size() : 0;
  }
  return elements;
}

bool ShrinkEach(const Tensors& smaller, const Tensors& larger) {
  return std::ranges::equal(smaller, larger, [](const Tensor& a, const Tensor& b) {
    return !b || std::ranges::equal(a.shape(), b.shape(), std::less_equal());
  });
}

// float64 writes out each step of such a node, where float32 has one kernel.
bool IsLongRecurrence(const Node& node, absl::Span<const Tensor> operands) {
  const ops::Op* op = ops::BuiltinOps().Find(node.op);
  if (op == nullptr || op->kind != ops::OpKind::kRecurrence || operands.empty()) return false;
  return std::ranges::any_of(operands[0].shape(),
                             [](int64_t size) { return size > kLongestRecurrence; });
}

}  // namespace

Example CornerOf(const NodeRunner& runner, const Use& use, Example whole, int64_t most_elements) {
  const auto is_large = [&] { return ElementsOf(whole) > most_elements; };
  const auto is_too_large = [&] {
    return is_large() || IsLongRecurrence(*use.node, whole.operands);
  };
  if (!is_too_large() || runner.IsUserWritten(*use.node)) return whole;
  const std::vector<bool> settings = runner.FactsOf(use, whole.operands).settings;
  std::set<int64_t> fixed;  // The sizes that the node depends on.
  while (is_too_large()) {
    int64_t longest = 0;
    for (const Tensor& operand : whole.operands) {
      for (const int64_t size : operand.shape()) {
        if (!fixed.contains(size)) longest = std::max(longest, size);
      }
    }
    if (longest <= (is_large() ? kShortest : kLongestRecurrence)) break;
    const int64_t length = std::clamp(longest / 2, kShortest, kCornerLength);
    Tensors operands = whole.operands;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (!operands[index] || settings[index]) continue;
      Shape shape = operands[index].shape();
      std::ranges::replace(shape, longest, length);
      operands[index] = Corner(operands[index], shape);
    }
    absl::StatusOr<Tensors> results = Guarded([&] { return runner.Run(use, operands); });
    fixed.insert(longest);
    if (!results.ok() || !ShrinkEach(*results, whole.results)) continue;
    whole = {std::move(operands), *std::move(results)};
  }
  return whole;
}

Tensor Corner(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() == shape) return tensor;
  if (!std::ranges::equal(shape, tensor.shape(), std::less_equal())) return {};
  return ops::GatherStrided(tensor, shape, DenseStrides(tensor.shape()), 0);
}

}  // namespace flatgrad::debug
