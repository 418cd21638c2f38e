// The flags that say how tables and pictures are read.
#pragma once

#include <string>

#include "cli/command_line.h"
#include "io/data/samples/options.h"

namespace flatgrad::cli {

class DataFlags {
 public:
  void Declare(Flags& flags);
  DataOptions Options() const;

 private:
  DataOptions options_;
  std::string separator_;
  std::string decimal_;
  int64_t header_row_ = -1;
};

}  // namespace flatgrad::cli
