// The flags that are the command's alone. A program passes the like as a call's arguments, and
// does what it wants with the results. Internal.
#pragma once

#include <string>

namespace flatgrad::api {

struct CommandOptions {
  std::string model;
  std::string written;  // The file of results, or a trace.
  std::string emit;
  std::string op;
  double seconds = 1;
  bool gradients = false;
  bool program = false;
  bool profile = false;
  bool json = false;
  bool markdown = false;
  bool nodes = false;
  bool avx512 = true;
};

}  // namespace flatgrad::api
