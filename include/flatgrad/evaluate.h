// How well a model does on labelled data, which docs/evaluation.md describes.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

struct Scorecard {
  // Of one column of a regression's labels, in its own units.
  struct Errors {
    std::string target;
    double mae = 0;
    double rmse = 0;
    double max_error = 0;
    double r2 = 0;  // NaN if the labels do not vary.
  };

  int64_t samples = 0;
  double loss = 0;
  std::optional<double> perplexity;  // Of a language model.

  // Of a classifier.
  std::optional<double> accuracy;  // From 0 to 1.
  std::vector<std::string> classes;
  // By the true class and then the predicted one. It is empty past 1,000 classes.
  std::vector<std::vector<int64_t>> confusion;

  std::vector<Errors> errors;

  std::string text;  // As `flatgrad eval` prints it, and as it does with --json.
  std::string json;
  std::vector<std::string> warnings;
};

// `data` is as for Train: it has the samples along its first axes, or is empty if the option "data"
// names files or holds a DataFrame.
FLATGRAD_API absl::StatusOr<Scorecard> Evaluate(const Model& model, const Arrays& data,
                                                const Options& options = {});

}  // namespace flatgrad
