#include "runtime/transform/batches/sample_layout.h"

#include <cmath>
#include <numeric>

namespace flatgrad::runtime {
namespace {

// Of a tensor's norm. Float32 sums in another order differ by far less.
constexpr double kTolerance = 1e-3;

}  // namespace

double Norm(absl::Span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

bool Agree(absl::Span<const double> got, absl::Span<const double> wanted, double slack) {
  if (got.size() != wanted.size()) return false;
  double squares = 0;
  for (size_t i = 0; i < got.size(); ++i) squares += (got[i] - wanted[i]) * (got[i] - wanted[i]);
  return std::sqrt(squares) <= kTolerance * Norm(wanted) + slack;
}

Ints OutersThatShift(const Tensor& before, const Tensor& after, int64_t batch) {
  if (before.shape() != after.shape() || before.size() == 0) return {};
  Ints candidates;
  int64_t leading = 1;
  for (const int64_t size : before.shape()) {  // An axis may be the samples' joined with another.
    if (size % batch == 0) candidates.push_back(leading);
    if (size % batch == 0 && size > batch) candidates.push_back(leading * size / batch);
    leading *= size;
  }
  const std::vector<double> old = before.ToDoubles();
  const std::vector<double> shifted = after.ToDoubles();
  Ints outers;
  for (const int64_t outer : candidates) {
    const int64_t run = before.size() / outer;
    std::vector<double> got;
    std::vector<double> wanted;
    for (int64_t begin = 0; begin < before.size(); begin += run) {
      got.insert(got.end(), shifted.begin() + begin, shifted.begin() + begin + run - run / batch);
      wanted.insert(wanted.end(), old.begin() + begin + run / batch, old.begin() + begin + run);
    }
    // A number that is not finite tells nothing, and is the first step's to report.
    if (Agree(got, wanted) || !std::isfinite(Norm(got) + Norm(wanted))) outers.push_back(outer);
  }
  return outers;
}

bool IsFirstSample(const Tensor& lone, const Tensor& whole, int64_t outer, int64_t batch) {
  const int64_t rest = whole.size() / outer / batch;
  std::vector<double> wanted(outer * rest);
  for (int64_t i = 0; i < outer * rest; ++i)
    wanted[i] = whole.DoubleAt(i / rest * rest * batch + i % rest);
  return lone.size() == outer * rest &&
         (Agree(lone.ToDoubles(), wanted) || !std::isfinite(Norm(wanted)));
}

}  // namespace flatgrad::runtime
