// A trained model's answers for a table or for pictures, in the terms of its training data.
// Internal; bad data is refused (refusal.h). Link flatgrad_data.
#pragma once

#include <string>
#include <vector>

#include "io/data/inputs/opener.h"

namespace flatgrad::runtime {

// One sample's class, or else its numbers in the units of the training data.
struct Answer {
  std::string file;  // Of a picture.
  std::string label;
  double probability = 0;  // Of that class.
  std::vector<double> numbers;
  // For a row between samples, so that each answer has its row's place. Its numbers are NaN.
  bool is_gap = false;
  std::vector<std::string> ids;  // The row's cells in Predictions::id_columns.
};

struct Predictions {
  NamedTensors values;               // As the model computed them, for all samples.
  std::vector<std::string> names;    // Of those, in the order asked for.
  std::vector<std::string> targets;  // The names of the labels' columns.
  std::vector<std::string> classes;
  std::vector<std::string> id_columns;
  std::vector<Answer> answers;  // One for each row or picture, if the model knows its labels.
};

// The model's own, with the classes that its file states if it was never trained here.
Preparation PreparationForAnswers(const Graph& graph);

// Of class `label`, by one sample's scores. A lone score is that of class 1 of two.
double ProbabilityOf(int64_t label, absl::Span<const double> scores, bool are_probabilities);

// Where there are answers. The values may be far larger, with a score for every class.
enum class Keeping : uint8_t { kAnswersOnly, kValuesToo };

// Runs the model on `sources`, a batch at a time. Without `outputs`, which are names or globs, the
// values are the outputs that can be computed without labels, and there are answers.
Predictions Predict(const Graph& graph, const Sources& sources,
                    absl::Span<const std::string> outputs, Keeping keeping,
                    const DataContext& context);

}  // namespace flatgrad::runtime
