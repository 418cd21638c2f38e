// Explains a model's answers in the terms of its data: by class, column and token, and in the units
// of its labels. Internal; bad data is refused (refusal.h).
#pragma once

#include "io/data/inputs/opener.h"
#include "runtime/explain/explain.h"

namespace flatgrad::runtime {

// The value whose scores are explained: the one that `patterns` name, or else the prediction.
ValueId ChooseScores(const Graph& graph, absl::Span<const std::string> patterns,
                     const Evaluator& evaluator);

// A sample's columns and tokens.
struct WeightedParts {
  std::vector<std::string> tokens;
  std::vector<double> weights;  // Those of the columns first.
};

struct DataExplanation : explaining::Explained {
  std::vector<std::string> classes;  // The names of the scores, if they have any.
  std::vector<std::string> columns;
  std::vector<WeightedParts> parts;  // For each sample.
};

// `data` holds the samples of `opened`. This fills in all that `question` says about the data.
DataExplanation ExplainData(const Graph& graph, const Opened& opened, const Dataset& data,
                            explaining::Question question, const DataContext& context);

}  // namespace flatgrad::runtime
