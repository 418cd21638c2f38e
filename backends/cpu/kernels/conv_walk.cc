#include "backends/cpu/kernels/conv_walk.h"

#include <algorithm>
#include <map>

namespace flatgrad::kernels {

Walk::Walk(const ConvShape& shape, ConvPass pass) {
  std::array<std::vector<int64_t>, kAxes> remainders;
  int64_t missing_phases = 1;
  for (int i = 0; i < kAxes; ++i) {
    const WindowAxis window =
        i == 0 ? WindowAxis{shape.batch, shape.batch} : shape.window.axes[i - 1];
    const bool backward = pass == ConvPass::kInputGradient;
    Axis& axis = axes_[i] = backward ? Axis{window.output, window.input, 1, window.stride}
                                     : Axis{window.input, window.output, window.stride, 1};
    axis.positions = DivideRoundingUp(axis.result, axis.period);
    positions_ *= axis.positions;
    missing_phases *= std::min(axis.period, axis.result);
    for (int64_t tap = 0; tap < window.kernel; ++tap) {
      const int64_t shift = window.InputAt(0, tap);
      const int64_t remainder = (shift % axis.period + axis.period) % axis.period;
      axis.offsets.push_back(backward ? (remainder - shift) / axis.period : shift);
      remainders[i].push_back(remainder);
    }
  }
  std::map<Index, size_t> numbers;
  for (int64_t number = 0; number < shape.window.taps(); ++number) {
    Tap tap = {number};
    Index remainder;
    bool exists = true;
    int64_t rest = number;
    for (int i = kAxes - 1; i >= 0; --i) {
      tap.index[i] = rest % std::ssize(remainders[i]);
      rest /= std::ssize(remainders[i]);
      remainder[i] = remainders[i][tap.index[i]];
      exists = exists && remainder[i] < axes_[i].result;
    }
    const auto [entry, is_new] = numbers.emplace(remainder, phases_.size());
    if (is_new) phases_.push_back({remainder});
    if (is_new && exists) --missing_phases;
    phases_[entry->second].taps.push_back(tap);
  }
  leaves_gaps_ = missing_phases > 0;
}

int64_t Walk::pixels() const {
  int64_t pixels = 1;
  for (const Axis& axis : axes_) pixels *= axis.result;
  return pixels;
}

bool Walk::IsPointwise() const {
  return std::ranges::all_of(axes_, [](const Axis& axis) {
    return axis.offsets == std::vector<int64_t>{0} && axis.source == axis.result &&
           axis.step * axis.period == 1;
  });
}

Walk::Index Walk::IndexOf(int64_t position) const {
  Index index = {};
  for (int i = kAxes - 1; i > 0; --i) {
    index[i] = position % axes_[i].positions;
    position /= axes_[i].positions;
  }
  index[0] = position;
  return index;
}

int64_t Walk::PixelsBefore(int64_t position) const {
  const Index index = IndexOf(position);
  int64_t pixel = 0;
  for (int i = 0; i < kAxes; ++i) pixel = pixel * axes_[i].result + index[i] * axes_[i].period;
  return pixel;
}

int64_t Walk::SourcesBefore(int64_t position) const {
  if (position == 0) return 0;
  const Index index = IndexOf(position - 1);
  int64_t pixel = 0;
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = axes_[i];
    const int64_t last = index[i] * axis.step + std::max(axis.offsets.front(), axis.offsets.back());
    pixel = pixel * axis.source + std::clamp<int64_t>(last, 0, axis.source - 1);
  }
  return pixel + 1;
}

void Walk::ForEachLine(Interval positions, absl::FunctionRef<void(const Line&)> visit) const {
  Line line = {IndexOf(positions.begin)};
  for (int64_t left = positions.size(); left > 0; left -= line.count) {
    line.count = std::min(left, width().positions - line.first.back());
    visit(line);
    line.first.back() = 0;
    for (int i = kAxes - 2; i >= 0 && ++line.first[i] == axes_[i].positions; --i) line.first[i] = 0;
  }
}

void Walk::ForEachRun(Interval positions, absl::FunctionRef<void(Interval)> visit) const {
  if (positions_ == pixels()) return visit(positions);
  Interval run;
  ForEachLine(positions, [&](const Line& line) {
    const auto covered = [&](int i, int64_t count) {
      const int64_t begin = line.first[i] * axes_[i].period;
      return Interval{begin, std::min(axes_[i].result, begin + count * axes_[i].period)};
    };
    const Interval planes = covered(1, 1);
    const Interval rows = covered(2, 1);
    const Interval columns = covered(3, line.count);
    for (int64_t z = planes.begin; z < planes.end; ++z) {
      for (int64_t y = rows.begin; y < rows.end; ++y) {
        const int64_t row = (line.first[0] * axes_[1].result + z) * axes_[2].result + y;
        const int64_t begin = row * width().result + columns.begin;
        if (begin != run.end) {
          if (run.size() > 0) visit(run);
          run.begin = begin;
        }
        run.end = begin + columns.size();
      }
    }
  });
  if (run.size() > 0) visit(run);
}

}  // namespace flatgrad::kernels
