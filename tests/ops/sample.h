// Reads the samples of op records, whose words ops/language/op.h describes.
#pragma once

#include <optional>
#include <vector>

#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad::testing {

// What was left out has no tensor.
struct Sample {
  std::vector<Tensor> inputs;
  Attrs attrs;
  int output_count = 0;  // If stated.
  bool kink = false;
  std::vector<Tensor> results;
  std::vector<Tensor> gradients;
};

// `dtype` goes to the tensors that name none. Gives nothing if it is no float and cannot hold them.
std::optional<Sample> ParseSample(absl::string_view text, DType dtype);

}  // namespace flatgrad::testing
