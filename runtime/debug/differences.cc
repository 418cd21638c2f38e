#include "runtime/debug/differences.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace flatgrad::debug {
namespace {

// What the arithmetic allows. Steps are relative to the operand's size.
struct Precision {
  double step;
  double small_step;  // To stay clear of kinks and poles that lie close by.
  double large_step;  // To rise above the rounding of large outputs.
  double rung;        // The ratio between the steps that confirm a mismatch.
  double usable;      // The largest relative error of a slope that still counts.
  double slack;       // The relative error that a partner may have, as from a rounded constant.
};
constexpr Precision kFine = {1e-5, 1e-7, 1e-3, 7.3, 1e-4, 1e-4};
constexpr Precision kCoarse = {4e-3, 1e-3, 2e-2, 1.9, 1e-2, 1e-3};
constexpr int64_t kMaxPieces = 64;
constexpr int kProbes = 3;
constexpr int kNeighbours = 16;

// How far each element moves: `step` times its own size or, if that is less, `least`.
struct Stride {
  double step;
  double least;
};

enum class Quality : uint8_t { kSmooth, kFlat, kKinked, kUnclear };

// Of every output, along one direction.
struct Slopes {
  Numbers value;
  Numbers error;
  std::vector<Quality> quality;
  double typical = 0;

  bool usable(size_t output) const { return quality[output] <= Quality::kFlat; }
  Numbers Masked(Numbers upstream) const {
    for (size_t j = 0; j < upstream.size(); ++j) {
      if (!usable(j) || !std::isfinite(upstream[j])) upstream[j] = 0;
    }
    return upstream;
  }
  // Of upstream . value. Errors add in squares, but most flat outputs have none at all.
  double ErrorFor(const Numbers& upstream) const {
    double squares = 0;
    double flat = 0;
    for (size_t j = 0; j < upstream.size(); ++j) {
      if (upstream[j] == 0) continue;
      const double term = std::fabs(upstream[j]) * error[j];
      if (quality[j] == Quality::kFlat) flat = std::max(flat, term);
      if (quality[j] == Quality::kSmooth) squares += term * term;
    }
    return std::sqrt(squares) + flat;
  }
};

double NormOfProducts(const Numbers& weights, const Numbers& numbers) {
  double squares = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] != 0) squares += (weights[i] * numbers[i]) * (weights[i] * numbers[i]);
  }
  return std::sqrt(squares);
}

Numbers Moved(const Numbers& x, const Numbers& direction, double distance) {
  Numbers moved = x;
  for (size_t i = 0; i < x.size(); ++i) moved[i] += distance * direction[i];
  return moved;
}

Numbers Restricted(const Numbers& direction, int64_t begin, int64_t end) {
  Numbers part(direction.size());
  std::copy(direction.begin() + begin, direction.begin() + end, part.begin() + begin);
  return part;
}

class Judging {
 public:
  Judging(const Subject& subject, uint64_t key)
      : subject_(subject),
        coarse_(subject.epsilon > EpsilonOf(kFloat64)),
        precision_(coarse_ ? kCoarse : kFine),
        key_(key),
        frozen_(subject.x.size()),
        best_(subject.outputs.size(), Quality::kUnclear) {
    const double typical = TypicalSize(subject.x);
    size_ = typical > 0 ? typical : 1;
  }

  Judgement Run() {
    const Stride strides[] = {
        {precision_.step, size_},
        {precision_.small_step, 0},
        {size_ < 0.1 ? precision_.step : precision_.large_step, std::max(size_, 1.0)}};
    for (const Stride stride : strides) {
      if (Screen(Direction(stride), stride)) return Conviction(stride);
      if (std::ranges::all_of(best_, [](Quality best) { return best <= Quality::kFlat; })) break;
    }
    const int64_t kinked = std::ranges::count(best_, Quality::kKinked);
    const int64_t unseen = kinked + std::ranges::count(best_, Quality::kUnclear);
    if (subject_.thorough &&
        (coarse_ || doubt_ != Verdict::kRight || 2 * unseen > std::ssize(best_))) {
      if (ScreenPieces(strides[0])) return Conviction(strides[0]);
    }
    const bool blind = unseen > 0 || !informed_ || std::ranges::count(frozen_, true) > 0;
    return {std::max(doubt_, kinked > 0 ? Verdict::kAtKink
                             : blind    ? Verdict::kCannotTell
                                        : Verdict::kRight)};
  }

 private:
  // A place where the subject is measured.
  struct Point {
    const Numbers& x;
    const Numbers& outputs;
    uint64_t shake = 0;
  };
  struct Outcome {
    Verdict verdict;
    Mismatch mismatch;
    bool all_usable = false;
  };

  Point Here() const { return {subject_.x, subject_.outputs}; }
  uint64_t NextKey() { return RandomBits(key_, draws_++); }

  Numbers Direction(Stride stride) {
    const uint64_t key = NextKey();
    Numbers direction(subject_.x.size());
    for (int64_t i = 0; i < std::ssize(direction); ++i) {
      const double size = std::max(std::fabs(subject_.x[i]), stride.least);
      // The largest numbers stand for infinity, and have no room to move.
      if (frozen_[i] || !(size < 1e38)) continue;
      direction[i] = RandomWeight(key, i) * (size > 0 ? size : size_);
    }
    return direction;
  }

  // The five-point formula.
  Slopes Measure(Point at, const Numbers& direction, double step) const {
    const Numbers far_below = subject_.forward(Moved(at.x, direction, -2 * step), at.shake);
    const Numbers below = subject_.forward(Moved(at.x, direction, -step), at.shake);
    const Numbers above = subject_.forward(Moved(at.x, direction, step), at.shake);
    const Numbers far_above = subject_.forward(Moved(at.x, direction, 2 * step), at.shake);
    const size_t count = at.outputs.size();
    Slopes slopes{Numbers(count), Numbers(count), std::vector<Quality>(count)};
    const double typical_output = TypicalSize(at.outputs);
    const auto rounding = [&](size_t j) {
      return subject_.epsilon / step *
             (std::fabs(at.outputs[j]) + typical_output + std::fabs(slopes.value[j]));
    };
    Numbers clean(count);
    for (size_t j = 0; j < count; ++j) {
      const double a = far_below[j] - at.outputs[j];
      const double b = below[j] - at.outputs[j];
      const double c = above[j] - at.outputs[j];
      const double d = far_above[j] - at.outputs[j];
      slopes.value[j] = (8 * (c - b) - (d - a)) / (12 * step);
      // No kink or jump between the points can leave both of these differences small.
      const double rough = std::fabs(d - a - 2 * (c - b)) + std::fabs(a + d - 4 * (b + c));
      slopes.error[j] = rough / step + rounding(j);
      if (a == 0 && b == 0 && c == 0 && d == 0) slopes.quality[j] = Quality::kFlat;
      if (slopes.error[j] < 0.01 * std::fabs(slopes.value[j])) clean[j] = slopes.value[j];
    }
    slopes.typical = TypicalSize(clean);
    for (size_t j = 0; j < count; ++j) {
      const double error = slopes.error[j];
      const double size = std::fabs(slopes.value[j]);
      if (!std::isfinite(error)) {
        slopes.quality[j] = Quality::kUnclear;
      } else if (error > precision_.usable * (size + slopes.typical) &&
                 (slopes.typical > 0 || error > 30 * rounding(j))) {
        slopes.quality[j] = error > 1000 * rounding(j) ? Quality::kKinked : Quality::kUnclear;
      }
    }
    return slopes;
  }

  // The derivatives by one element, which moves by `step` times `size`.
  Slopes MeasureAlone(Point at, int64_t element, double size, double step) const {
    Numbers direction(at.x.size());
    direction[element] = size;
    Slopes slopes = Measure(at, direction, step);
    for (double& value : slopes.value) value /= size;
    for (double& error : slopes.error) error /= size;
    return slopes;
  }

  // Steep outputs get small weights, so that they cannot drown the others.
  Numbers RandomUpstream(const Slopes& slopes) {
    const uint64_t key = NextKey();
    Numbers upstream(slopes.value.size());
    for (int64_t j = 0; j < std::ssize(upstream); ++j) {
      if (!slopes.usable(j)) continue;
      const double steepness = slopes.typical > 0 ? std::fabs(slopes.value[j]) / slopes.typical : 0;
      upstream[j] = RandomWeight(key, j) / std::max(1.0, steepness / 8);
    }
    return upstream;
  }

  // Takes the elements whose gradient is not finite out of `direction`, and tells if there are any.
  bool Freeze(const Numbers& gradient, Numbers& direction) {
    bool any = false;
    for (size_t i = 0; i < direction.size(); ++i) {
      if (direction[i] == 0 || std::isfinite(gradient[i])) continue;
      frozen_[i] = any = true;
      direction[i] = 0;
    }
    return any;
  }

  // Whether a mismatch shows along `direction`, and is confirmed.
  bool Screen(Numbers direction, Stride stride, int retries = 2) {
    const Slopes slopes = Measure(Here(), direction, stride.step);
    const Numbers upstreams[] = {RandomUpstream(slopes), slopes.Masked(subject_.upstream)};
    for (const Numbers& upstream : upstreams) {
      if (std::ranges::all_of(upstream, [](double weight) { return weight == 0; })) continue;
      const Numbers gradient = subject_.partner(subject_.x, upstream);
      if (Freeze(gradient, direction)) {
        return retries > 0 && Screen(std::move(direction), stride, retries - 1);
      }
      const double size = NormOfProducts(direction, gradient);
      const double tolerance = 2 * slopes.ErrorFor(upstream) + 1e-10 * size;
      const double gap = Weighted(direction, gradient) - Weighted(upstream, slopes.value);
      informed_ |= size == 0 || tolerance < 0.1 * size;
      if (!(std::fabs(gap) > tolerance)) continue;
      const int64_t element = Narrow(direction, stride.step, upstream, gradient, gap);
      const Verdict verdict = Confirm(element, std::fabs(direction[element]), stride, upstream);
      if (verdict == Verdict::kWrong) return true;
      doubt_ = std::max(doubt_, verdict);
    }
    for (size_t j = 0; j < best_.size(); ++j) best_[j] = std::min(best_[j], slopes.quality[j]);
    return false;
  }

  // Coarse arithmetic hides a small error among many elements, so they move in groups. A kink in a
  // sum hides all its terms, so there one element of each group moves alone.
  bool ScreenPieces(Stride stride) {
    const auto count = std::ssize(subject_.x);
    const int64_t pieces = std::min(count, kMaxPieces);
    const bool alone = !coarse_ || std::ranges::count(best_, Quality::kKinked) == std::ssize(best_);
    const Numbers direction = Direction(stride);
    for (int64_t piece = 0; piece < pieces && pieces > 1; ++piece) {
      int64_t begin = count * piece / pieces;
      int64_t end = count * (piece + 1) / pieces;
      if (alone) end = (begin += static_cast<int64_t>(NextKey() % (end - begin))) + 1;
      if (Screen(Restricted(direction, begin, end), stride)) return true;
    }
    return false;
  }

  // The gap is a sum over the elements, so one half of them holds at least half of it.
  int64_t Narrow(const Numbers& direction, double step, const Numbers& upstream,
                 const Numbers& gradient, double gap) const {
    std::vector<int64_t> moving;
    for (int64_t i = 0; i < std::ssize(direction); ++i) {
      if (direction[i] != 0) moving.push_back(i);
    }
    absl::Span<const int64_t> suspects = moving;
    while (suspects.size() > 1) {
      const size_t half = suspects.size() / 2;
      const Numbers part = Restricted(direction, suspects[0], suspects[half]);
      const Numbers rise = Moved(subject_.forward(Moved(subject_.x, part, step), 0),
                                 subject_.forward(Moved(subject_.x, part, -step), 0), -1);
      const double first = Weighted(part, gradient) - Weighted(upstream, rise) / (2 * step);
      if (std::fabs(first) > std::fabs(gap - first)) {
        suspects = suspects.first(half);
        gap = first;
      } else {
        suspects.remove_prefix(half);
        gap -= std::isfinite(first) ? first : 0;
      }
    }
    return suspects.empty() ? 0 : suspects[0];
  }

  // Of two neighbouring step sizes, the slopes that hold at both. It picks the pair that sees most.
  static Slopes BestPair(absl::Span<const Slopes> ladder) {
    Slopes best;
    std::pair<int64_t, double> best_score = {-1, 0};
    for (size_t rung = 1; rung < ladder.size(); ++rung) {
      Slopes pair = ladder[rung];
      const Slopes& other = ladder[rung - 1];
      std::pair<int64_t, double> score;
      for (size_t j = 0; j < pair.value.size(); ++j) {
        const double error = std::max(pair.error[j], other.error[j]);
        const double apart = std::fabs(pair.value[j] - other.value[j]);
        if (!pair.usable(j) || !other.usable(j)) {
          pair.quality[j] = std::max(pair.quality[j], other.quality[j]);
        } else if (apart > 10 * error) {  // Steps that leap over many teeth of a saw look smooth.
          pair.quality[j] = Quality::kUnclear;
        } else {
          pair.quality[j] = std::min(pair.quality[j], other.quality[j]);
        }
        if (!pair.usable(j)) continue;
        pair.error[j] = std::max(error, apart);
        score = {score.first + 1, score.second - pair.error[j]};
      }
      if (score > best_score) std::tie(best, best_score) = std::pair(std::move(pair), score);
    }
    return best;
  }

  Outcome Examine(Point at, int64_t element, double size, double step,
                  const Numbers& random) const {
    std::vector<Slopes> ladder;
    for (const int power : {2, 1, 0, -1}) {
      ladder.push_back(MeasureAlone(at, element, size, step * std::pow(precision_.rung, power)));
    }
    const Slopes slopes = BestPair(ladder);
    const bool kinked = std::ranges::count(slopes.quality, Quality::kKinked) > 0;
    const bool all_usable = !kinked && std::ranges::count(slopes.quality, Quality::kUnclear) == 0;
    const bool flat = std::ranges::count(slopes.quality, Quality::kSmooth) == 0;
    Outcome outcome{kinked       ? Verdict::kAtKink
                    : all_usable ? Verdict::kRight
                                 : Verdict::kCannotTell};
    for (const Numbers* whole : {&subject_.upstream, &random}) {
      Numbers upstream = slopes.Masked(*whole);
      const Numbers gradient = subject_.partner(at.x, upstream);
      const double got = gradient[element];
      const double expected = Weighted(upstream, slopes.value);
      const double gap = std::fabs(got - expected);
      const double tolerance =
          2 * slopes.ErrorFor(upstream) +
          precision_.slack *
              (std::max(std::fabs(got), std::fabs(expected)) +
               0.01 * (TypicalSize(gradient) + NormOfProducts(upstream, slopes.value)));
      if (gap <= tolerance) continue;
      // Rounding inside the op, as in log(1 + exp(x)) far below zero, can flatten a true slope.
      const bool hidden =
          flat && gap * size * step < 16 * subject_.epsilon * Summarise(upstream).largest();
      const bool disputed = std::ranges::any_of(ladder, [&](const Slopes& rung) {
        return std::fabs(got - Weighted(upstream, rung.value)) < 0.1 * gap;
      });
      if (std::isfinite(gap) && !hidden && !disputed) {
        return {Verdict::kWrong,
                {element, got, expected, std::move(upstream), whole == &subject_.upstream},
                all_usable};
      }
      outcome.verdict = std::max(outcome.verdict, Verdict::kCannotTell);
    }
    return outcome;
  }

  // At a tie of three, each element alone can look smooth though no gradient exists. So a mismatch
  // must also show close by, or else the true slope must be the same all around.
  Verdict Confirm(int64_t element, double size, Stride stride, const Numbers& random) {
    if (size == 0) return Verdict::kCannotTell;
    Outcome here = Examine(Here(), element, size, stride.step, random);
    if (here.verdict != Verdict::kWrong) return here.verdict;
    mismatch_ = std::move(here.mismatch);
    const auto nearby = [&] {
      return Moved(subject_.x, Direction(stride), std::min(300 * stride.step, 0.03));
    };
    for (const Numbers& x : {nearby(), nearby()}) {
      const Outcome there =
          Examine({x, subject_.forward(x, 0)}, element, size, stride.step, random);
      if (there.verdict == Verdict::kWrong) return Verdict::kWrong;
    }
    // What a built-in op gives at one exact point is its documented choice.
    if (!here.all_usable || !subject_.thorough) return Verdict::kAtKink;
    for (uint64_t shake = 1; shake <= kNeighbours; ++shake) {
      const Numbers x = nearby();
      const Slopes slopes =
          MeasureAlone({x, subject_.forward(x, shake), shake}, element, size, stride.step);
      const double change = Weighted(mismatch_.upstream, slopes.value) - mismatch_.expected;
      if (!(std::fabs(change) < 0.3 * std::fabs(mismatch_.got - mismatch_.expected)))
        return Verdict::kAtKink;
    }
    return Verdict::kWrong;
  }

  Judgement Conviction(Stride stride) {
    Judgement judgement{Verdict::kWrong, mismatch_};
    for (int probe = 0; probe < kProbes; ++probe) {
      Numbers direction = Direction(stride);
      if (direction.size() > 1) direction[mismatch_.element] = 0;
      Slopes slopes = Measure(Here(), direction, stride.step);
      Numbers upstream = RandomUpstream(slopes);
      const double tolerance =
          2 * slopes.ErrorFor(upstream) + 1e-6 * NormOfProducts(upstream, slopes.value);
      judgement.probes.push_back(
          {std::move(direction), std::move(slopes.value), std::move(upstream), tolerance});
    }
    return judgement;
  }

  const Subject& subject_;
  const bool coarse_;
  const Precision precision_;
  const uint64_t key_;
  uint64_t draws_ = 0;
  double size_;                      // Of a typical element.
  std::vector<bool> frozen_;         // The elements that no longer move.
  std::vector<Quality> best_;        // For each output, the best look that any direction had at it.
  bool informed_ = false;            // Whether some test could have failed.
  Verdict doubt_ = Verdict::kRight;  // The gravest end of a mismatch that was not confirmed.
  Mismatch mismatch_;
};

}  // namespace

double Weighted(const Numbers& weights, const Numbers& numbers) {
  double sum = 0;
  for (size_t i = 0; i < weights.size(); ++i) sum += weights[i] == 0 ? 0 : weights[i] * numbers[i];
  return sum;
}

Judgement Judge(const Subject& subject, uint64_t key) { return Judging(subject, key).Run(); }

}  // namespace flatgrad::debug
