// How tables, pictures and text are read, where the file and the model do not tell. See
// docs/data.md.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/data/samples/text_options.h"
#include "io/data/tables/table.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/data/order.h"

namespace flatgrad {

inline constexpr int64_t kMaxPictureSize = 1 << 13;

struct DataOptions {
  // Columns, by name or by number from 1.
  std::vector<std::string> targets;  // Those that hold the labels.
  std::vector<std::string> ignored;
  std::vector<std::string> ids;         // No features either, but answers repeat them.
  std::vector<std::string> categories;  // Their numbers are codes, and measure nothing.
  CsvOptions csv;
  TextOptions text;

  // "standard" or "none", and for pictures also "unit", "signed" or "imagenet".
  std::string scaling;
  int64_t picture_size = 0;  // The height and width, where the model leaves them open; or 0.

  runtime::ValidationSplit split;  // The samples that it holds out have no say in the scaling.
};

}  // namespace flatgrad
