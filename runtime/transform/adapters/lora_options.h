// What steers a new adapter. See docs/lora.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace flatgrad::runtime {

struct LoraOptions {
  int64_t rank = 0;  // 0 for no adapter.
  std::optional<double> alpha;
  std::vector<std::string> layers;  // Globs.
  bool merges = false;              // The adapter that the model has by then goes into its weights.
};

}  // namespace flatgrad::runtime
