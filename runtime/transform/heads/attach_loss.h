// Gives a loss to a model that has none. Internal; a misfit is refused (refusal.h).
#pragma once

#include <string>
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

inline constexpr char kCrossEntropy[] = "cross-entropy";
inline constexpr char kBinaryCrossEntropy[] = "binary-cross-entropy";
inline constexpr char kSquaredError[] = "squared-error";

struct LossChoice {
  std::string kind;  // One of the above.
  ValueId output = kNoValue;
  std::string labels = "labels";  // The name of the input to add.
  // The graph's losses stay beside it, but for one of the model's own on the same output.
  bool adds = false;
};

// Appends the mean loss between the output and a new input, stores it as the graph's loss, and
// returns it. A cross-entropy starts from the logits of a last activation (scores.h), or else from
// the logarithms of an output that is probabilities. The signature learns of the labels.
//
// The labels' array in `arrays` decides between class numbers and a probability for each class, and
// the others give the output's shape. Only their first samples are looked at. Where an array is
// missing, the declared shapes and class numbers are assumed.
ValueId AttachLoss(Graph& graph, const LossChoice& choice, const NamedTensors& arrays,
                   const Evaluator& evaluator);

// The one value that `name` names or, if that is empty, the graph's only float output.
ValueId ChooseOneOutput(const Graph& graph, const std::string& name, const Evaluator& evaluator);

}  // namespace flatgrad::runtime
