#include "runtime/train/tuning/learnt_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace flatgrad::runtime {
namespace {

constexpr int64_t kMostElementsRead = int64_t{1} << 17;  // Of each matrix, in whole rows.

double VarianceOf(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double sum = 0;
  for (const double value : values) sum += (value - mean) * (value - mean);
  return sum / (count - 1);
}

// Whether these sums vary more than chance allows, which gives them the variance `by_chance`. The
// ratio is then 1, with a deviation of about sqrt(2 / count). Half of the matrices of pretrained
// ResNets, DINOv2 and MiniLM have more than 5.
bool VaryBeyondChance(const std::vector<double>& sums, double by_chance) {
  if (sums.size() < 2) return false;
  const double deviation = std::sqrt(2 / static_cast<double>(sums.size() - 1));
  return VarianceOf(sums) > by_chance * (1 + std::max(1.0, 5 * deviation));
}

bool IsMatrix(const Tensor& tensor) {
  return tensor && IsFloat(tensor.dtype()) && tensor.rank() >= 2 && tensor.shape()[0] > 1 &&
         tensor.size() > tensor.shape()[0];
}

}  // namespace

bool LooksLearnt(const Tensor& weights) {
  if (!IsMatrix(weights)) return false;
  const int64_t width = weights.size() / weights.shape()[0];
  const int64_t height = std::clamp<int64_t>(kMostElementsRead / width, 2, weights.shape()[0]);
  std::vector<double> squares = weights.Rows(0, height).ToDoubles();
  std::vector<double> rows(height);
  std::vector<double> columns(width);
  for (int64_t index = 0; index < height * width; ++index) {
    squares[index] *= squares[index];
    rows[index / width] += squares[index];
    columns[index % width] += squares[index];
  }
  const double variance = VarianceOf(squares);
  return VaryBeyondChance(rows, variance * static_cast<double>(width)) ||
         VaryBeyondChance(columns, variance * static_cast<double>(height));
}

bool MostLookLearnt(const Graph& graph, absl::Span<const ValueId> values) {
  const std::vector<bool> needed = graph.Ancestors(values);
  int learnt = 0;
  int others = 0;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter || !needed[leaf.value] || !IsMatrix(leaf.data)) continue;
    ++(LooksLearnt(leaf.data) ? learnt : others);
  }
  return learnt > 0 && learnt >= others;
}

}  // namespace flatgrad::runtime
