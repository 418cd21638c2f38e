// What a model's predictions depend on, which docs/explaining.md describes.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

struct FLATGRAD_API Explanation {
  struct Sample {
    std::string file;              // Of a picture.
    std::vector<std::string> ids;  // A row's cells in `id_columns`, as they are written.
    int64_t target_class = 0;      // The place of the score that is explained,
    std::string label;             // and its name, if the model has one.
    double score = 0;
    // For integrated gradients, whose weights add up to `score` less this; otherwise NaN and 0.
    double baseline_score = 0;
    int64_t steps = 0;
    std::vector<std::string> tokens;  // Of a text, without its padding.
    std::vector<double> weights;      // One for each of the `columns`, and then for each token.
  };
  struct Part {
    std::string name;
    double weight = 0;
  };

  // A sample's columns and tokens, by the size of their weights. Empty past the last sample.
  std::vector<Part> Ranked(size_t sample) const;

  std::string method;  // "saliency", "integrated-gradients" or "gradcam".
  // float32. A weight for each element of each input that is explained, under its name. Grad-CAM
  // gives one for each place of a layer, under that value's name.
  Arrays maps;
  std::vector<Sample> samples;
  std::vector<std::string> columns;
  std::vector<std::string> id_columns;
  std::string text;  // As `flatgrad explain` prints it, for up to 20 samples.
  std::vector<std::string> warnings;
};

FLATGRAD_API absl::StatusOr<Explanation> Explain(const Model& model, const Arrays& inputs,
                                                 const Options& options = {});
// These take what Predict takes.
FLATGRAD_API absl::StatusOr<Explanation> ExplainFiles(const Model& model,
                                                      absl::Span<const std::string> paths,
                                                      const Options& options = {});
FLATGRAD_API absl::StatusOr<Explanation> Explain(const Model& model, const DataFrame& frame,
                                                 const Options& options = {});

}  // namespace flatgrad
