// A batch on which to learn the shapes of a model's values. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include <optional>
#include <vector>

#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// The first two samples of each array; all of them if the model has samples on another axis.
NamedTensors FirstSamples(const Graph& graph, const NamedSamples& arrays);

struct Example {
  // One batch for the inputs that `values` need, of the size that they declare or else of two
  // samples. An input with no array and no default gets zeros, at a length that the model takes.
  static Example Of(const Graph& graph, absl::Span<const ValueId> values,
                    const NamedTensors& arrays = {});

  // The axis along which the value, of the given shape on this batch, has the samples.
  int BatchAxisOf(const Graph& graph, ValueId value, const Shape& shape) const;

  // `shape`, with kAnySize where it follows a length that the inputs leave free.
  Shape WithFreeLengths(const Graph& graph, ValueId value, const Shape& shape) const;

  NamedTensors arrays;
  std::vector<TensorType> types;  // Of the values.
  int64_t fixed = kAnySize;       // The batch that the model declares.
};

// The axis of shape `to` that holds axis `axis` of shape `from` whole, when one is reshaped to the
// other.
std::optional<int> AxisAfterReshape(IntSpan from, int axis, IntSpan to);

}  // namespace flatgrad::runtime
