// The gradient debugger, which docs/debugging.md describes.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

struct CheckReport {
  struct Finding {
    std::string kind;  // "wrong_gradient", "non_finite", ...
    std::string node;
    std::string op;
    std::optional<int> input;  // The operand whose gradient is wrong.
    std::string pattern;       // "flipped_sign", "constant_factor", ..., or empty.
    std::string message;
    // Where the node came from. Each is empty unless the model says.
    std::string source;  // "FILE:LINE".
    std::string module;
    std::string code;  // What that line says.
  };

  std::vector<Finding> faults;
  std::vector<Finding> warnings;
  std::string text;  // As `flatgrad check` prints it.
  std::string json;  // As with --json, which has every detail.
};

// Faults are part of the report: an error means that the model or the request is bad.
FLATGRAD_API absl::StatusOr<CheckReport> Check(const Model& model, const Arrays& inputs,
                                               const Options& options = {});

}  // namespace flatgrad
