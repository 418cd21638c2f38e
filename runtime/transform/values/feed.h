// Holds the arrays that a user gives against what a graph declares. Internal; a misfit is refused
// (refusal.h) under the leaf's name.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

using Warnings = std::vector<std::string>;

// Whether every value of `from` is also one of `to`.
bool AlwaysFits(DType from, DType to);

// `array` in `dtype`. A float takes any other float's width; no other conversion may lose a value.
// `what` starts the message.
Tensor Convert(const Tensor& array, DType dtype, absl::string_view what);

// Refuses a type whose shape is not the declared one. Under metadata::kLooseShapes an input's
// misfit only adds to `warnings`, which may be null.
void CheckDeclaredShape(const Graph& graph, const Leaf& leaf, const TensorType& type,
                        Warnings* warnings);

// Both of the above. It shares the elements if they need no conversion.
Tensor Conform(const Graph& graph, const Leaf& leaf, const Tensor& array, Warnings* warnings);

// The inputs that `values` depend on, in the graph's order.
std::vector<const Leaf*> NeededInputs(const Graph& graph, absl::Span<const ValueId> values);

// Names all the `leaves` that are not in `arrays` and have no value of their own.
void RequireFed(const Graph& graph, absl::Span<const Leaf* const> leaves,
                const NamedTensors& arrays);

// One tensor for each of `leaves`: its array, conformed, or else its default or stored value.
// Spare arrays are ignored.
std::vector<Tensor> Feed(const Graph& graph, absl::Span<const Leaf* const> leaves,
                         const NamedTensors& arrays, Warnings* warnings = nullptr);

// Replaces the parameters and constants that `arrays` names, and ignores its other arrays.
void SetWeights(Graph& graph, const NamedTensors& arrays);

// The parameters that have values.
NamedTensors WeightsOf(const Graph& graph);

std::string DeclaredType(const Leaf& leaf);  // "float32[-1,2]", "int64[...]" or "any".

}  // namespace flatgrad::runtime
