// The real samples on which a rewrite may try its graph (evaluator.h). Internal.
#pragma once

#include <algorithm>

#include "graph/graph.h"

namespace flatgrad::runtime {

// `count` places among `size`, which repeat only if there are too few.
inline Ints AtEvenSteps(int64_t count, int64_t size) {
  Ints places = Iota(count);
  for (int64_t& place : places) place = place * std::max<int64_t>(size / count, 1) % size;
  return places;
}

// Its arrays go by the inputs' names, and have their samples first. A scalar is the same for all.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t size() const = 0;

  // Sample 0 of every array, which shows their names, dtypes and shapes.
  virtual const NamedTensors& first_sample() const = 0;

  // The further arrays that have no batch axis, and so go into every batch as they are.
  virtual const NamedTensors& whole() const = 0;

  // The given samples of every array.
  virtual NamedTensors Take(IntSpan samples) const = 0;

  // `count` samples from all over the data, repeating only if there are too few.
  NamedTensors Spread(int64_t count) const { return Take(AtEvenSteps(count, size())); }
};

// SamplesFirst(model), with the whole arrays as its inputs' defaults, so that samples alone feed
// it.
Graph ForSamplesOf(const Graph& model, const SampleSource& data);

}  // namespace flatgrad::runtime
