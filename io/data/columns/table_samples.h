// The samples that tables give one input. Internal.
#pragma once

#include <vector>

#include "graph/preparation.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// A feature with a 0 or 1 for each of many words is kept as the word's number, and spelt out a
// batch at a time. So memory follows the table's cells, and not its rows times its words.
class TableSamples final : public Samples {
 public:
  // Where a feature of each sample is written.
  struct Place {
    Tensor* array;
    int64_t offset;  // In a sample.
    int64_t stride;
    bool is_number;  // An int32: the word's or -1 for none, though the feature is one-hot.
  };

  // All start as zeros.
  TableSamples(const ColumnInput& input, int64_t rows);
  TableSamples(const TableSamples&) = delete;
  TableSamples& operator=(const TableSamples&) = delete;

  const std::vector<Place>& places() const { return places_; }  // By feature.

  void Read(IntSpan samples, std::byte* rows) const override;
  bool in_memory() const override { return true; }

 private:
  struct Gap {
    int64_t start;  // Among the elements that are kept.
    int64_t width;
  };

  Tensor kept_;   // [rows, elements].
  Tensor words_;  // int32 [rows, gaps].
  Tensor one_;
  std::vector<Gap> gaps_;
  std::vector<Place> places_;
};

}  // namespace flatgrad::runtime
