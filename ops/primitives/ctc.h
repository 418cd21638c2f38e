// The loss of connectionist temporal classification, with its gradient.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Log-probabilities [batch, frames, classes]; each sample's int64 states [batch, count], which are
// its labels with a blank before each and after the last; and the int64 numbers of its frames and
// of its states [batch] -> the loss [batch], and its slope by each log-probability.
struct Ctc {
  static constexpr bool kFused = true;
  static constexpr bool kSkipsResults = true;

  const char* name() const { return "ctc"; }
  double Flops(TypeSpan inputs) const {
    return 512 * static_cast<double>(inputs[1].size()) * static_cast<double>(inputs[0].shape[1]);
  }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, {inputs[0].shape[0]}}, inputs[0]};
  }

  void Reference(const Arrays& arrays) const {
    std::vector<double> room(RoomFor(arrays.input_types, arrays.outputs[1] != nullptr));
    VisitFloat(arrays.input_types[0].dtype, [&]<typename T>(T) {
      for (int64_t sample = 0; sample < arrays.input_types[0].shape[0]; ++sample)
        Run<T>(arrays, sample, room.data());
    });
  }

  static int64_t RoomFor(TypeSpan inputs, bool slopes) {
    return (2 + (slopes ? 2 * inputs[0].shape[1] : 0)) * (inputs[1].shape[1] + 2);
  }

  // The way forward keeps, for each frame and state, the shares of its paths that came from one and
  // from two states before. The way back only deals each state's posterior out by those.
  template <typename T>
  static void Run(const Arrays& arrays, int64_t sample, double* room) {
    const Shape& shape = arrays.input_types[0].shape;
    const int64_t classes = shape[2];
    const int64_t frames = arrays.input<int64_t>(2)[sample];
    const int64_t count = arrays.input<int64_t>(3)[sample];
    const T* const scores = arrays.input<T>(0) + sample * shape[1] * classes;
    const int64_t* const states =
        arrays.input<int64_t>(1) + sample * arrays.input_types[1].shape[1];
    T* slopes = arrays.output<T>(1);
    // Before the first frame, all paths are in the first state. Two empty ones lie before that.
    double* const paths = room + 2;
    double* const shares = paths + count;
    std::fill(room, shares, -HUGE_VAL);
    paths[0] = 0;
    const auto first_at = [&](int64_t frame) {  // Those before it cannot reach the end in time.
      return std::max<int64_t>(count - 2 * (frames - frame), 0);
    };
    const auto last_at = [&](int64_t frame) { return std::min(count - 1, 2 * frame + 1); };
    for (int64_t frame = 0; frame < frames; ++frame) {
      double* const kept = shares + (slopes != nullptr ? 2 * frame * count : 0);
      for (int64_t s = last_at(frame); s >= first_at(frame); --s) {
        const bool skips = s >= 2 && states[s] != states[s - 2];
        paths[s] = scores[frame * classes + states[s]] +
                   Join<T>(paths[s], paths[s - 1], skips ? paths[s - 2] : -HUGE_VAL,
                           slopes != nullptr ? kept + 2 * s : shares);
      }
    }
    double end[2];
    const double total = Join<T>(paths[count - 1], paths[count - 2], -HUGE_VAL, end);
    if (arrays.outputs[0] != nullptr) arrays.output<T>(0)[sample] = static_cast<T>(0 - total);
    if (slopes == nullptr) return;
    slopes += sample * shape[1] * classes;
    std::fill_n(slopes, shape[1] * classes, T{0});
    if (total == -HUGE_VAL) return;
    std::fill(room, shares, 0);
    paths[count - 1] = 1 - end[0];
    paths[count - 2] = end[0];
    for (int64_t frame = frames; frame-- > 0;) {
      const double* const kept = shares + 2 * frame * count;
      for (int64_t s = first_at(frame); s <= last_at(frame); ++s) {
        const double posterior = std::abs(paths[s]) < 1e-200 ? 0 : paths[s];  // Never a subnormal.
        slopes[frame * classes + states[s]] -= static_cast<T>(posterior);
        paths[s] = posterior * (1 - kept[2 * s] - kept[2 * s + 1]);
        paths[s - 1] += posterior * kept[2 * s];
        paths[s - 2] += posterior * kept[2 * s + 1];
      }
    }
  }

  // log(exp(a) + exp(b) + exp(c)), and the shares of b and c in that sum. What is small is in T.
  template <typename T>
  static double Join(double a, double b, double c, double* shares) {
    const double top = std::max({a, b, c});
    const auto term = [&](double x) {
      return x == top ? 1 : x - top < -80 ? 0 : std::exp(static_cast<T>(x - top));
    };
    const T terms[] = {term(a), term(b), term(c)};
    const T sum = terms[0] + terms[1] + terms[2];
    shares[0] = terms[1] / static_cast<double>(sum);
    shares[1] = terms[2] / static_cast<double>(sum);
    return top + std::log(sum);
  }
};

}  // namespace flatgrad::primitives
