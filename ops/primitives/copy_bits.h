// x -> the same bits as another dtype of the same width.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

struct CopyBits {
  DType dtype;

  const char* name() const { return "copy_bits"; }
  Attrs Parameters() const { return {{"dtype", dtype}}; }
  Types Infer(TypeSpan inputs) const { return {{dtype, inputs[0].shape}}; }

  void Reference(const Arrays& arrays) const {
    std::copy_n(arrays.inputs[0], arrays.input_types[0].bytes(), arrays.outputs[0]);
  }
};

}  // namespace flatgrad::primitives
