// Where a node came from, in the program that its model was exported from.
#pragma once

#include <string>

namespace flatgrad {

// Any part may be "". All are a user's text.
struct Origin {
  std::string module;  // Such as "encoder.layer.0.attention".
  std::string source;  // "FILE:LINE".
  std::string code;    // What that line says.
};

}  // namespace flatgrad
