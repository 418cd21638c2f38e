// How text becomes a model's inputs, and what a language model's outputs mean.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/basis.h"
#include "graph/tensor.h"

namespace flatgrad {

// An input that takes what an output gave for the tokens so far, such as a layer's keys.
struct Cache {
  std::string input;
  std::string output;
  TensorType empty;  // For one sample, before its first token.
  int token_axis = 2;
};

struct TextInput {
  // The inputs, each [batch, length]. All but the first are "" if the model has none.
  std::string tokens;
  std::string mask;  // 1 for a token and 0 for padding, over the caches' tokens and the new ones.
  std::string positions;
  std::string segments;

  std::vector<Cache> caches;
  std::string has_past;    // An input [1] that says whether the caches hold tokens, or "".
  std::string next_token;  // The output with the logits of each next token, or "" for an encoder.

  int64_t longest = 0;  // The most tokens that the model takes, or 0 if nothing says.
  Ints stop_tokens;
  Basis basis;
};

}  // namespace flatgrad
