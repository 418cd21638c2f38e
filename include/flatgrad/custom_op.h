// An op that the embedding program computes. Model::WithOp binds it; see docs/custom-ops.md.
#pragma once

#include "flatgrad/options.h"

namespace flatgrad {

struct ArrayType {
  ElementType dtype;
  Sizes shape;
};

// What a kernel gets. Nothing in it outlives the call.
struct OpCall {
  absl::Span<const Array> inputs;
  absl::Span<const Array> outputs;  // Writable, and filled with zeros.
  const Options& attributes;        // Each declared one, in its default's type.
};

// Its functions must be pure and safe to call from many threads: the engine merges equal calls,
// drops unread ones, and computes constant ones only once. An exception becomes an error.
struct CustomOp {
  using Kernel = std::function<absl::Status(const OpCall&)>;

  std::string name;  // For an ONNX node of a custom domain, "domain::Type".
  int inputs = 1;
  int outputs = 1;
  // All floats of one call have one type, which is float32 unless this allows float64 too.
  bool float64 = false;
  Options attributes;  // With their defaults.

  // Corrects the outputs' types, which all start as the first input's. Optional.
  std::function<absl::Status(absl::Span<const ArrayType> inputs, const Options& attributes,
                             absl::Span<ArrayType> outputs)>
      infer;
  Kernel forward;
  // The partner, NAME_bp. It gets the op's inputs and then an upstream gradient for each output,
  // and gives a gradient for each input. Optional.
  Kernel backward;
};

}  // namespace flatgrad
