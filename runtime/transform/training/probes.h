// The graphs on which the settings for a pretrained model are measured. Each comes from a pass in
// inference mode. Internal.
#pragma once

#include "runtime/transform/training/forward_pass.h"

namespace flatgrad::runtime {

// Adam's first step moves each weight by the rate, against its gradient. To first order the loss
// then falls by the rate times the slope, which is the sum of the gradients' magnitudes.
struct FirstStep {
  explicit FirstStep(const ForwardPass& pass);

  Graph graph;
  ValueId rate;                  // An input: a float64 scalar.
  std::vector<ValueId> slopes;   // Each weight's share of the slope.
  std::vector<ValueId> stepped;  // The weights after the step.
};

// A model's last product or convolution.
struct Head {
  ValueId features = kNoValue;
  std::vector<ValueId> weights;
  ValueId matrix = kNoValue;  // The largest of those.
  bool is_conv = false;
};

// Walks back from the losses as far as that layer's input. Nothing unless its weights train.
std::optional<Head> FindHead(const ForwardPass& pass, const SampleSource& data);

// The model with the head's `features` as an input, and no other but the data's.
Graph CutAt(const ForwardPass& pass, const Head& head, const TensorType& features);

}  // namespace flatgrad::runtime
