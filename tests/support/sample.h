// Reads the samples of op records, whose words ops/language/op.h describes.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"
#include "ops/language/op.h"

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

enum class Feed { kPlain, kStrided, kMostlyConstant };

struct Case {
  Graph graph;
  NamedTensors fed;
};

// A graph of one node, which is `op` under one of its names.
Case MakeCase(const ops::Op& op, absl::string_view op_name, const Sample& sample,
              Feed feed = Feed::kPlain);

bool IsFloatTensor(const Tensor& tensor);
// Whether some float input can have a gradient.
bool Differentiable(const ops::Op& op, const Sample& sample, const std::vector<Tensor>& results);

}  // namespace flatgrad::testing
