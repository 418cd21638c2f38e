// Random bits, of which element i is a function of i, a key and the parameters.
#pragma once

#include "base/random.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// An int64 key -> int32 numbers below 2^24. Both float types hold those, so a float64 run draws the
// same. A key of three integers also has the first sample's place in the whole batch, and the
// number of samples. Parts of a batch so draw what the whole would.
struct RandomUnits {
  int64_t seed;
  int64_t stream;
  Shape shape;

  const char* name() const { return "random_units"; }
  Attrs Parameters() const { return {{"seed", seed}, {"stream", stream}, {"shape", shape}}; }
  double Flops(TypeSpan /*inputs*/) const { return 32 * static_cast<double>(ElementCount(shape)); }
  Types Infer(TypeSpan /*inputs*/) const { return {{kInt32, shape}}; }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, ElementCount(shape)); }
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    const uint64_t* given = arrays.input<uint64_t>(0);
    const uint64_t count = ElementCount(shape);
    uint64_t first = 0;
    if (arrays.input_types[0].size() == 3) {
      first = given[1] * (given[2] > 0 && count % given[2] == 0 ? count / given[2] : count);
    }
    const uint64_t key = RandomBits(RandomBits(given[0], seed), stream);
    int32_t* units = arrays.output<int32_t>(0);
    for (int64_t index = begin; index < end; ++index) {
      units[index] = static_cast<int32_t>(RandomBits(key, first + index) >> 40);
    }
  }
};

}  // namespace flatgrad::primitives
