#include "backends/cpu/kernels/conv_weights.h"

#include <utility>

namespace flatgrad::kernels {

template <typename T>
WeightPanels<T>::WeightPanels(const ConvShape& shape, ConvPass pass,
                              std::vector<std::vector<int64_t>> phases, int64_t panel_columns)
    : blocks_(FindGemmBlocks<T>()),
      backward_(pass == ConvPass::kInputGradient),
      groups_(shape.groups),
      channels_(backward_ ? shape.out_channels : shape.in_channels),
      columns_(backward_ ? shape.in_channels : shape.out_channels),
      taps_(shape.window.taps()),
      panel_columns_(panel_columns),
      panels_per_group_(DivideRoundingUp(columns_, panel_columns_)),
      phases_(std::move(phases)) {
  int64_t before = 0;
  for (const std::vector<int64_t>& taps : phases_) {
    taps_before_.push_back(before);
    before += std::ssize(taps);
  }
}

template <typename T>
Interval WeightPanels<T>::ColumnsOf(int64_t panel) const {
  const Interval within = Piece(columns_, panel_columns_, panel % panels_per_group_);
  const int64_t first = GroupOf(panel) * columns_;
  return {first + within.begin, first + within.end};
}

template <typename T>
int64_t WeightPanels<T>::Offset(int64_t panel, int64_t phase, int64_t channel) const {
  const int64_t columns_before = GroupOf(panel) * RoundUp(columns_, blocks_.lanes) +
                                 panel % panels_per_group_ * panel_columns_;
  const int64_t row = taps_before_[phase] * channels_ + channel * std::ssize(phases_[phase]);
  return columns_before * channels_ * taps_ + row * WidthOf(panel);
}

template <typename T>
void WeightPanels<T>::PackRows(const T* weights, int64_t panel, int64_t phase, Interval channels,
                               T* to) const {
  const Interval columns = ColumnsOf(panel);
  if (!backward_) {
    const int64_t filter = channels_ * taps_;
    blocks_.pack({weights + columns.begin * filter + channels.begin * taps_, {1, filter}},
                 channels.size() * taps_, columns.size(), to);
    return;
  }
  const std::vector<int64_t>& taps = phases_[phase];
  const int64_t width = WidthOf(panel);
  const int64_t filter = columns_ * taps_;
  const T* first = weights + GroupOf(panel) * channels_ * filter + columns.begin % columns_ * taps_;
  if (taps_ == 1) {
    blocks_.pack({first + channels.begin * filter, {filter, 1}}, channels.size(), columns.size(),
                 to);
    return;
  }
  for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
    const T* from = first + channel * filter;
    if (phases_.size() == 1) {
      blocks_.pack({from, {1, taps_}}, taps_, columns.size(), to);
      to += taps_ * width;
      continue;
    }
    for (const int64_t tap : taps) {
      for (int64_t j = 0; j < columns.size(); ++j) to[j] = from[j * taps_ + tap];
      std::fill(to + columns.size(), to + width, 0);
      to += width;
    }
  }
}

template <typename T>
std::pair<int64_t, Interval> WeightPanels<T>::InOrderOfMemory(int64_t index, int64_t length) const {
  if (backward_) return {index % count(), Piece(channels_, length, index / count())};
  const int64_t pieces = DivideRoundingUp(channels_, length);
  return {index / pieces, Piece(channels_, length, index % pieces)};
}

template <typename T>
void WeightPanels<T>::Pack(const T* weights, T* packed, const Workers& workers) const {
  // A task reads a block of the weights that stays in cache for all of its phases.
  const int64_t length = EvenLength(channels_, (16 << 10) / (taps_ * panel_columns_));
  const int64_t pieces = DivideRoundingUp(channels_, length);
  workers.For(count() * pieces, [&](int64_t task, std::byte* /*scratch*/) {
    const auto [panel, channels] = InOrderOfMemory(task, length);
    for (int64_t phase = 0; phase < std::ssize(phases_); ++phase) {
      PackRows(weights, panel, phase, channels, packed + Offset(panel, phase, channels.begin));
    }
  });
}

template <typename T>
const T* WeightPanels<T>::Rows(const ConvCall<T>& call, int64_t panel, int64_t phase,
                               Interval channels, T* room) const {
  if (call.packed) {
    const int64_t count = channels.size() * std::ssize(phases_[phase]) * WidthOf(panel);
    return PackedRows(call, Offset(panel, phase, channels.begin), 1, count, count, room);
  }
  PackRows(call.second, panel, phase, channels, room);
  return room;
}

template <typename T>
void WeightPanels<T>::Fetch(const ConvCall<T>& call, int64_t panel, Interval channels,
                            Fetching& fetching) const {
  const Interval columns = ColumnsOf(panel);
  if (call.packed) {
    const int64_t channel = WidthOf(panel) * taps_;
    fetching.Add(PackedFootprint(call, Offset(panel, 0, 0), channel, channel), channels);
  } else if (!backward_) {
    fetching.Add(FootprintOf(call.second + channels.begin * taps_, channels.size() * taps_,
                             channels_ * taps_),
                 columns);
  } else {
    const int64_t first = GroupOf(panel) * channels_ * columns_ + columns.begin % columns_;
    fetching.Add(FootprintOf(call.second + first * taps_, columns.size() * taps_, columns_ * taps_),
                 channels);
  }
}

template class WeightPanels<float>;
template class WeightPanels<double>;

}  // namespace flatgrad::kernels
