// How a text is to be continued. Internal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace flatgrad::runtime {

struct GenerateOptions {
  // The command's. A program passes its prompt as an argument.
  std::string prompt;
  std::string prompt_file;

  std::optional<bool> chat;
  std::string system;

  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  int64_t top_k = 0;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;

  int64_t MaxTokens() const { return max_tokens.value_or(4096); }
  // 0 takes the likeliest token.
  double Temperature() const { return temperature.value_or(top_k > 0 || top_p ? 1 : 0); }
};

}  // namespace flatgrad::runtime
