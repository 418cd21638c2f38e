#include "io/data/columns/table_samples.h"

#include <algorithm>

namespace flatgrad::runtime {

TableSamples::TableSamples(const ColumnInput& input, int64_t rows)
    : Samples(input.Batch(rows)), one_(Tensor::Scalar(type().dtype, 1)) {
  constexpr int64_t kManyWords = 8;  // Fewer are quicker to copy than to spell out.
  int64_t kept = 0;
  for (const Feature& feature : input.features) {
    if (feature.width() < kManyWords) {
      places_.push_back({&kept_, kept});
      kept += feature.width();
    } else {
      places_.push_back({&words_, std::ssize(gaps_), 0, /*is_number=*/true});
      gaps_.push_back({kept, feature.width()});
    }
  }
  kept_ = Tensor::Zeros({type().dtype, {rows, kept}});
  words_ = Tensor::Zeros({kInt32, {rows, std::ssize(gaps_)}});
  for (Place& place : places_) place.stride = place.array->shape()[1];
}

void TableSamples::Read(IntSpan samples, std::byte* rows) const {
  const int64_t bytes = one_.bytes();
  const int64_t kept = kept_.shape()[1];
  for (const int64_t sample : samples) {
    const std::byte* const own = kept_.data() + sample * kept * bytes;
    const int32_t* word = words_.data<int32_t>() + sample * std::ssize(gaps_);
    int64_t done = 0;
    for (const auto [start, width] : gaps_) {
      std::byte* const gap = std::copy(own + done * bytes, own + start * bytes, rows);
      rows = std::fill_n(gap, width * bytes, std::byte{0});
      if (*word >= 0) std::copy_n(one_.data(), bytes, gap + *word * bytes);
      ++word;
      done = start;
    }
    rows = std::copy(own + done * bytes, own + kept * bytes, rows);
  }
}

}  // namespace flatgrad::runtime
