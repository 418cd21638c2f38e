// What a graph wants of its data: which inputs take features, which the labels, and what predicts
// them. Internal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/signature.h"
#include "io/data/samples/options.h"
#include "runtime/transform/values/evaluator.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// What the caller lends for the opening of data.
struct DataContext {
  const DataOptions& options;
  const Evaluator& evaluator;
  Warnings& warnings;
};

// A graph's input, as it is declared for one sample.
struct Slot {
  std::string name;
  std::optional<DType> dtype;
  std::optional<Shape> shape;  // Without the axis of samples.
  std::optional<Stated<OwnScaling>> scales_itself;

  // The elements of a sample, or 0 if the shape leaves that open.
  int64_t width() const;
  bool takes_floats() const { return IsFloat(dtype.value_or(kFloat32)); }
};

struct Task {
  std::vector<Slot> features;
  std::optional<Slot> labels;  // Of a loss that is yet to be attached, only the name is known.
  bool attaches = false;
  bool builds = false;              // There is no model yet. It will be made to fit the data.
  bool keeps_head = false;          // The model will not train, so the data must fit its classes.
  std::optional<bool> has_classes;  // Unset if the labels decide.
  ValueId prediction = kNoValue;
  int64_t prediction_width = 0;  // For one sample; 0 if it is unknown.
  bool ends_in_probabilities = false;
  // The prediction is unbounded, the loss a squared error and the model not made for the data's own
  // units, so the labels may be scaled.
  bool is_linear_regression = false;
  // The names that the prediction's classes go by: in the last training, and in the model's file.
  std::vector<std::vector<std::string>> known_classes;
};

// Whether the value is a stored loss or a scalar, as far as the declared shapes tell.
bool IsLoss(const Graph& graph, ValueId value, const DataContext& context);

// For `values` that may be losses. The labels are what a loss needs and a prediction does not.
Task TaskOfValues(const Graph& graph, absl::Span<const ValueId> values, const DataContext& context);

// For a loss of the kind `attach`, or of any if that is empty, between `output` and a new input.
Task TaskOfOutput(const Graph& graph, ValueId output, const std::string& attach,
                  const std::string& labels, const DataContext& context);

}  // namespace flatgrad::runtime
