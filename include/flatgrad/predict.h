// A model's answers for CSV tables and pictures, which docs/data.md describes.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

struct Predictions {
  // One sample's class, or else its numbers in the units of the training data.
  struct Answer {
    std::string file;  // Of a picture.
    std::string label;
    double probability = 0;
    std::vector<double> numbers;
    std::vector<std::string> ids;  // The row's cells in `id_columns`, as they are written.
  };

  Arrays outputs;  // For all samples.
  // If the model knows its labels: one for each picture or row. A row of empty cells between two
  // samples has no label, and NaN for its numbers.
  std::vector<Answer> answers;
  std::vector<std::string> warnings;
  std::vector<std::string> id_columns;
  std::vector<std::string> targets;  // The names of the labels' columns.
  std::vector<std::string> classes;  // In the order of the model's scores.
};

// `paths` name files, folders or globs, which are prepared as the training data was.
FLATGRAD_API absl::StatusOr<Predictions> Predict(const Model& model,
                                                 absl::Span<const std::string> paths,
                                                 const Options& options = {});
// The same for a table in memory, each of whose rows gets an answer.
FLATGRAD_API absl::StatusOr<Predictions> Predict(const Model& model, const DataFrame& frame,
                                                 const Options& options = {});

}  // namespace flatgrad
