// Which of a file's constants are the weights and the biases of its layers.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "io/models/tflite/file/file.h"

namespace flatgrad::importers::tflite {

struct Layers {
  // LiteRT adds an integer bias to the sums of products, so its scales are `factor` times theirs.
  struct Bias {
    ArrayT* weights;
    double factor;
  };

  absl::flat_hash_map<const ArrayT*, Bias> integer_biases;
  // The buffers that some operator copies as they are, so that their scales may not change.
  absl::flat_hash_set<uint32_t> fixed_scales;
};

// The converter stores equal constants once, such as the zeros of fresh biases. This gives each
// layer its own bias, and gives biases and weights the scales and signs that LiteRT takes them to
// have.
Layers SettleLayers(File& file);

// Gives the bias the scales that follow from those of its weights.
void FollowWeights(const Layers::Bias& layer, ArrayT& bias);

}  // namespace flatgrad::importers::tflite
