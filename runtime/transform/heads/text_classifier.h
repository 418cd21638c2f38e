// Makes a classifier of a text encoder. Internal; a model that does not suit is refused
// (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// A model that fills in masked words also has a score for each token. Where only that made it a
// language model, it is one no longer if its scores depend on a later token.
void RecheckLanguageModel(Graph& graph, const Evaluator& evaluator);

// What a text's class is to come from: the value `name`, or else the likeliest output.
struct TextOutput {
  ValueId value = kNoValue;
  bool is_head = false;  // It has the model's own scores. Otherwise it has features.
};

// Nothing unless the graph takes tokens and is no language model.
std::optional<TextOutput> FindTextOutput(const Graph& graph, const std::string& name,
                                         const Evaluator& evaluator);

// Adds a linear layer, which starts from zeros, on `features`. If there are some for each token, it
// takes their mean over the tokens that are no padding. The scores, "logits", become the only
// output. Returns the layer's parameters, "classifier.weight" and "classifier.bias".
std::vector<ValueId> AppendClassifier(Graph& graph, ValueId features, int64_t classes,
                                      const Evaluator& evaluator);

}  // namespace flatgrad::runtime
