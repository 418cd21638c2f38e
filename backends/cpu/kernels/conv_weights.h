// The weights of a forward pass or an input gradient, as right operands of matrix products.
//
// The channels of a group's result are cut into panels. A panel is [phase][channel][tap][column],
// where the channels are those that are summed over, and its columns are padded to whole vectors.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/fetching.h"
#include "backends/cpu/kernels/gemm_block.h"

namespace flatgrad::kernels {

// Rows of the packed weights, in whichever dtype those are held. `offset` counts elements.
template <typename T>
Footprint PackedFootprint(const ConvCall<T>& call, int64_t offset, int64_t columns, int64_t step) {
  const int64_t bytes = call.widen != nullptr ? 2 : sizeof(T);
  return {reinterpret_cast<const std::byte*>(call.second) + offset * bytes, columns * bytes,
          step * bytes};
}

// The same as T, with the same step. If they must be widened, that is in `room`.
template <typename T>
const T* PackedRows(const ConvCall<T>& call, int64_t offset, int64_t rows, int64_t columns,
                    int64_t step, T* room) {
  if (call.widen == nullptr) return call.second + offset;
  const Footprint narrow = PackedFootprint(call, offset, columns, step);
  const Tile from = {const_cast<std::byte*>(narrow.data), narrow.row_bytes};
  call.widen({reinterpret_cast<std::byte*>(room), step * int64_t{sizeof(T)}}, from, from, from,
             rows, columns);
  return room;
}

template <typename T>
class WeightPanels {
 public:
  // `phases` lists the taps of each phase. Together they are all the taps; one phase is in order.
  // `panel_columns` is whole vectors, and at most that of the matrix product.
  WeightPanels(const ConvShape& shape, ConvPass pass, std::vector<std::vector<int64_t>> phases,
               int64_t panel_columns);

  int64_t count() const { return groups_ * panels_per_group_; }
  int64_t channels() const { return channels_; }
  int64_t GroupOf(int64_t panel) const { return panel / panels_per_group_; }
  Interval ColumnsOf(int64_t panel) const;  // Among all the channels of the result.
  Interval ColumnsOf(Interval panels) const {
    return {ColumnsOf(panels.begin).begin, ColumnsOf(panels.end - 1).end};
  }
  int64_t WidthOf(int64_t panel) const { return RoundUp(ColumnsOf(panel).size(), blocks_.lanes); }

  int64_t packed_elements() const { return Offset(count(), 0, 0); }
  void Pack(const T* weights, T* packed, const Workers& workers) const;
  void PackRows(const T* weights, int64_t panel, int64_t phase, Interval channels, T* to) const;
  // Piece `index` of all the panels' pieces of `length` channels, in the order of plain weights.
  std::pair<int64_t, Interval> InOrderOfMemory(int64_t index, int64_t length) const;

  // The rows of some channels in one phase of a panel. Plain or narrow weights go by way of `room`.
  const T* Rows(const ConvCall<T>& call, int64_t panel, int64_t phase, Interval channels,
                T* room) const;
  // Adds the memory that Rows reads, if there is one phase.
  void Fetch(const ConvCall<T>& call, int64_t panel, Interval channels, Fetching& fetching) const;

 private:
  int64_t Offset(int64_t panel, int64_t phase, int64_t channel) const;

  const GemmBlocks<T>& blocks_;
  bool backward_;
  int64_t groups_;
  int64_t channels_;
  int64_t columns_;  // Of one group.
  int64_t taps_;
  int64_t panel_columns_;
  int64_t panels_per_group_;
  std::vector<std::vector<int64_t>> phases_;
  std::vector<int64_t> taps_before_;  // Each phase.
};

extern template class WeightPanels<float>;
extern template class WeightPanels<double>;

}  // namespace flatgrad::kernels
