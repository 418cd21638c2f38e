// What a model's score for each sample depends on: by saliency, integrated gradients or Grad-CAM.
// docs/explaining.md describes them. Internal; a bad request is refused (refusal.h).
#pragma once

#include <functional>

#include "runtime/explain/path_integral.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::explaining {

struct Question {
  ExplainOptions options;
  ValueId output;
  std::vector<std::string> classes;  // The names of its scores, if they have any.
  bool are_classes = false;          // As opposed to several numbers, of which none is the best.
  bool are_probabilities = false;
  absl::Span<const std::string> wrt;  // Names or globs of inputs.
  // By input: an array that broadcasts to one sample, or one with all samples.
  NamedTensors baselines;
  bool is_of_pictures = false;
  // Such a token only frames a text, and so is its own baseline. It may be null.
  std::function<bool(int64_t token)> is_special;
  int64_t memory_limit = 0;
};

struct Explained {
  std::string method;
  std::string layer;  // Grad-CAM's value.
  // float32, with the samples first: in each input's shape under its name, or else on that value's
  // grid under its own.
  NamedTensors maps;

  std::vector<Outcome> outcomes;
};

// `data` is for the inputs that the output needs.
Explained Explain(const Graph& model, const runtime::Dataset& data, const Question& question,
                  const runtime::Evaluator& evaluator, std::vector<std::string>& warnings);

}  // namespace flatgrad::explaining
