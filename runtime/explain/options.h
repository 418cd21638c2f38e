// What a user may choose about an explanation. docs/explaining.md describes each.
#pragma once

#include <cstdint>
#include <string>

namespace flatgrad {

struct ExplainOptions {
  static constexpr char kSaliency[] = "saliency";
  static constexpr char kIntegrated[] = "integrated-gradients";
  static constexpr char kGradCam[] = "gradcam";

  std::string method;        // One of those, or "" for the one that suits the model.
  std::string target_class;  // A name or a place, or "" for the predicted one.
  std::string layer;         // For Grad-CAM: a value or a module.
  // For integrated gradients: the steps to start with, and how far their sum may be from the change
  // in the score, as a share of that.
  int64_t steps = 16;
  double tolerance = 0.01;
  int64_t top = 0;  // How many columns or tokens a list has for each sample, or 0 for the usual.
  std::string saved;
};

}  // namespace flatgrad
