#include "runtime/explain/path_integral.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/memory.h"
#include "base/refusal.h"

namespace flatgrad::explaining {
namespace {

constexpr int64_t kMostSteps = 2048;  // Unless more than a quarter of that are asked for.
constexpr int64_t kRound = 8;         // Points come in multiples of this, to fill their runs.
// The terms of any points beyond this are computed again once their weights are known.
constexpr int64_t kMostKeptBytes = int64_t{512} << 20;
constexpr double kMargin = 0.9;  // Of the tolerance; the rest is for a caller's own rounding.
// The errors could cancel by luck, so the root of their squares may be only so many tolerances of
// all the ups and downs of the score.
constexpr double kMostLuck = 3;

struct Point {
  float share;
  double score = 0;
  double slope = 0;              // The sum of its terms.
  const float* terms = nullptr;  // If they are kept.
  bool is_finite = true;         // If not, as for a root at 0, it counts as flat.
};
using Path = std::vector<Point>;  // In order.

class Integration {
 public:
  Integration(const Probe& probe, const Batch& batch, int64_t width, absl::Span<Outcome> outcomes)
      : probe_(probe), batch_(batch), width_(width), outcomes_(outcomes), paths_(outcomes.size()) {}

  Tensor Run(const Probed& ends, double epsilon, const ExplainOptions& options) {
    size_ = ends.weights.shape()[1];
    std::vector<Item> items;
    for (int64_t sample = 0; sample < std::ssize(paths_); ++sample) {
      Note({sample}, ends, sample, /*keeps=*/true);
      for (int64_t step = 0; step < options.steps; ++step) {
        items.push_back(
            ItemAt(sample, static_cast<double>(step) / static_cast<double>(options.steps)));
      }
    }
    while (!items.empty()) {
      std::vector<int64_t> samples;
      for (const Item& item : items) {
        if (samples.empty() || samples.back() != item.sample) samples.push_back(item.sample);
      }
      Measure(std::exchange(items, {}));
      for (const int64_t sample : samples) Refine(sample, epsilon, options, items);
    }
    return Sums();
  }

 private:
  Item ItemAt(int64_t sample, double share) const {
    return {sample, static_cast<float>(share), outcomes_[sample].target};
  }

  const float* TermsIn(const Probed& probed, int64_t row) const {
    return probed.weights.data<float>() + row * size_;
  }

  void Note(const Item& item, const Probed& probed, int64_t row, bool keeps) {
    const float* terms = TermsIn(probed, row);
    const double slope = std::reduce(terms, terms + size_, 0.0);
    const double score = probed.scores.data<double>()[row];
    if (!std::isfinite(score)) {
      Refuse("the score is not finite ", item.share == 0 ? "at" : "on the way from",
             " the baseline. Give another with --baseline.");
    }
    const bool is_finite = std::isfinite(slope);
    paths_[item.sample].push_back(
        {item.share, score, is_finite ? slope : 0, keeps ? terms : nullptr, is_finite});
  }

  void Measure(absl::Span<const Item> items) {
    for (; !items.empty(); items.remove_prefix(std::min<size_t>(width_, items.size()))) {
      const absl::Span<const Item> some = items.subspan(0, width_);
      const Probed probed = probe_.Run(batch_, some);
      const bool keeps = (kept_bytes_ += probed.weights.bytes()) <= kMostKeptBytes;
      if (keeps) kept_.push_back(probed.weights);
      for (int64_t row = 0; row < std::ssize(some); ++row) Note(some[row], probed, row, keeps);
    }
  }

  // Adds the points that the sample's path still needs.
  void Refine(int64_t sample, double epsilon, const ExplainOptions& options,
              std::vector<Item>& items) {
    Path& path = paths_[sample];
    std::ranges::sort(path, {}, &Point::share);
    const int64_t steps = std::ssize(path) - 1;
    std::vector<double> errors(steps);  // Of the intervals that can still be cut.
    double sum = 0;
    double squares = 0;
    double travel = 0;
    double rounding = 0;
    for (int64_t at = 0; at < steps; ++at) {
      const auto& [from, to] = std::tie(path[at], path[at + 1]);
      const double length = double{to.share} - from.share;
      const double error = length * (from.slope + to.slope) / 2 - (to.score - from.score);
      sum += error;
      squares += error * error;
      travel += std::fabs(to.score - from.score);
      rounding = std::max(rounding, 4 * epsilon * std::fabs(to.score));
      if (length > 1e-5 * to.share && length > 1e-20) errors[at] = std::fabs(error);
    }
    Outcome& outcome = outcomes_[sample];
    outcome.baseline_score = path[0].score;
    outcome.steps = steps;
    const double change = std::fabs(outcome.score - outcome.baseline_score);
    const double allowed = std::max(kMargin * options.tolerance * change, rounding);
    outcome.adds_up = std::fabs(sum) <= allowed;
    const bool is_sound =
        std::sqrt(squares) <=
        kMostLuck * options.tolerance * travel + rounding * std::sqrt(static_cast<double>(steps));
    const bool only_jumps = std::reduce(errors.begin(), errors.end()) <= allowed / 2;
    const bool is_spent = steps >= std::max(kMostSteps, 4 * options.steps);
    if ((outcome.adds_up && is_sound) || only_jumps || is_spent) return;

    // At a kink the error falls in proportion to the length.
    std::vector<int> pieces(steps, 1);
    for (int64_t left = RoundUp(std::max(steps / 4, kRound), kRound); left > 0; --left) {
      const size_t worst = std::ranges::max_element(errors) - errors.begin();
      errors[worst] *= pieces[worst] / (pieces[worst] + 1.0);
      ++pieces[worst];
    }
    for (int64_t at = 0; at < steps; ++at) {
      for (int piece = 1; piece < pieces[at]; ++piece) {
        const double part = static_cast<double>(piece) / pieces[at];
        items.push_back(
            ItemAt(sample, std::lerp(double{path[at].share}, path[at + 1].share, part)));
      }
    }
  }

  Tensor Sums() const {
    Tensor sums = Tensor::Zeros({kFloat64, {std::ssize(paths_), size_}});
    const auto add = [&](int64_t sample, double weight, const float* terms) {
      double* row = sums.mutable_data<double>() + sample * size_;
      for (int64_t i = 0; i < size_; ++i) row[i] += weight * terms[i];
    };
    std::vector<Item> again;
    std::vector<double> weights;
    for (int64_t sample = 0; sample < std::ssize(paths_); ++sample) {
      const Path& path = paths_[sample];
      for (size_t at = 0; at < path.size(); ++at) {
        if (!path[at].is_finite) continue;
        const double weight = (double{path[std::min(at + 1, path.size() - 1)].share} -
                               path[at > 0 ? at - 1 : 0].share) /
                              2;
        if (path[at].terms != nullptr) {
          add(sample, weight, path[at].terms);
        } else {
          again.push_back(ItemAt(sample, path[at].share));
          weights.push_back(weight);
        }
      }
    }
    for (size_t first = 0; first < again.size(); first += width_) {
      const absl::Span<const Item> some = absl::MakeConstSpan(again).subspan(first, width_);
      const Probed probed = probe_.Run(batch_, some);
      for (int64_t row = 0; row < std::ssize(some); ++row)
        add(some[row].sample, weights[first + row], TermsIn(probed, row));
    }
    return sums.Cast(kFloat32);
  }

  const Probe& probe_;
  const Batch& batch_;
  const int64_t width_;
  const absl::Span<Outcome> outcomes_;
  std::vector<Path> paths_;
  int64_t size_ = 0;  // Of a point's terms.
  std::vector<Tensor> kept_;
  int64_t kept_bytes_ = 0;
};

}  // namespace

Tensor Integrate(const Probe& probe, const Batch& batch, const Probed& ends, int64_t width,
                 double epsilon, const ExplainOptions& options, absl::Span<Outcome> outcomes) {
  return Integration(probe, batch, width, outcomes).Run(ends, epsilon, options);
}

}  // namespace flatgrad::explaining
