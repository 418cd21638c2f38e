// Gives a loss to a model that has none. Internal; a misfit is refused (refusal.h).
#pragma once

#include <string>

#include "runtime/transform/heads/loss_options.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

struct LossChoice {
  std::string kind;  // One of LossKinds().
  ValueId output = kNoValue;
  std::string labels = "labels";  // The name of the input to add.
  // The graph's losses stay beside it, but for one of the model's own on the same output.
  bool adds = false;
  LossOptions options;
  bool may_share_labels = false;  // With a loss that was attached before.
};

// The value that holds the samples' weights, or kNoValue if `options` name none. If the graph lacks
// it, it is added as an input, so that files can be read for it before the loss is attached.
ValueId DeclareSampleWeights(Graph& graph, const LossOptions& options);

// Appends the mean loss between the output and a new input, stores it as the graph's loss, and
// returns it. A cross-entropy starts from the logits of a last activation (scores.h), or else from
// the logarithms of an output that is probabilities. The signature learns of the labels.
//
// The labels' array in `arrays` decides between class numbers and a probability for each class, and
// the others give the output's shape. Only their first samples are looked at. Where an array is
// missing, the declared shapes and class numbers are assumed.
//
// For kNextToken the labels are not shifted, and may be the model's own input of tokens.
ValueId AttachLoss(Graph& graph, const LossChoice& choice, const NamedTensors& arrays,
                   const Evaluator& evaluator);

// The one value that `name` names or, if that is empty, the graph's only float output.
ValueId ChooseOneOutput(const Graph& graph, const std::string& name, const Evaluator& evaluator);

// The kind that a model which stores no loss gets whatever its data is, or "". Only a language
// model has one, unless it has an input for `labels` already.
std::string UsualLoss(const Graph& graph, const std::string& labels);

}  // namespace flatgrad::runtime
