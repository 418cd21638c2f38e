// The loop of ops/primitives/suppress.h. One thread works on each class of each image.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

struct Suppression {
  TensorType scores;
  int64_t most;

  int64_t ScratchBytes() const;  // For each thread.
  // `least_score` may be null.
  void Run(const std::byte* boxes, const std::byte* all_scores, const std::byte* most_overlap,
           const std::byte* least_score, int64_t* kept, const Workers& workers) const;
};

}  // namespace flatgrad::kernels
