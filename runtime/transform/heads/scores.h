// Finds the scores that a model's last activation starts from, so that a cross-entropy need not
// take the logarithm of a probability that has rounded to 0. Internal.
#pragma once

#include <optional>
#include "runtime/transform/heads/example.h"

namespace flatgrad::runtime {

struct Scores {
  enum Activation : uint8_t { kNone, kSoftmax, kSigmoid };

  ValueId logits = kNoValue;
  Shape shape;
  Activation activation = kNone;
  bool gives_logarithms = false;  // The output is the logarithm of that activation's result.
  std::optional<int> class_axis;  // Of a softmax.
};

// Appends the logits, laid out as the output is for as far as that keeps their classes on one axis.
// Without an activation they are the output itself, which `example` was made for.
Scores AppendScores(Graph& graph, ValueId output, const Example& example);

}  // namespace flatgrad::runtime
