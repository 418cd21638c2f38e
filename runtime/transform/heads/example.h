// A batch on which to learn the shapes of a model's values. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include <optional>
#include <vector>
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

class Example {
 public:
  static constexpr int64_t kSamples = 2;

  // One batch for the inputs that `value` needs, of the size that they declare or else of kSamples.
  // An input with no array and no default gets zeros, at a length that the model takes, unless it
  // follows from the tokens. The graph may grow, and it and the evaluator must outlive this.
  Example(const Graph& graph, ValueId value, const Evaluator& evaluator,
          const NamedTensors& arrays = {});

  const NamedTensors& arrays() const { return arrays_; }
  const TensorType& type() const { return type_; }  // Of the value.

  // The axis along which a value, of the given shape on this batch, has the samples.
  int BatchAxisOf(ValueId value, const Shape& shape) const;

  // `shape`, with kAnySize where it follows a length that the inputs leave free.
  Shape WithFreeLengths(ValueId value, const Shape& shape) const;

  std::vector<TensorType> TypesOf(absl::Span<const ValueId> values) const {
    return evaluator_.TypesOf(graph_, values, arrays_);
  }

 private:
  const Graph& graph_;
  const Evaluator& evaluator_;
  NamedTensors arrays_;
  TensorType type_;
  int64_t fixed_ = kAnySize;  // The batch that the model declares.
  int64_t samples_ = kSamples;
};

// The axis of shape `to` that holds axis `axis` of shape `from` whole, when one is reshaped to the
// other.
std::optional<int> AxisAfterReshape(IntSpan from, int axis, IntSpan to);

}  // namespace flatgrad::runtime
