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
  // The state of a recurrent layer has no axis of tokens. It starts as zeros, and keeps its size.
  static constexpr int kNoTokenAxis = 0;

  std::string input;
  std::string output;
  TensorType empty;  // For one sample, before its first token. kAnySize where nothing tells a size.
  int token_axis = 2;

  bool is_state() const { return token_axis == kNoTokenAxis; }
};

// The label of a token that a language model is not to learn, as in Hugging Face's libraries.
inline constexpr int64_t kNoToken = -100;

// The key of Graph::metadata for the tokenizer.json with which the model was trained. An ONNX file
// has it as the property "flatgrad.tokenizer".
inline constexpr char kHeldTokenizer[] = "onnx.flatgrad.tokenizer";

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

  int64_t first_position = 0;  // RoBERTa and its kin count from 2.
  int64_t position_axes = 0;   // If not 0, positions are [that, batch, length], alike for a text.
  int64_t pad_token = -1;      // Or -1 if only the tokenizer may know.
  double repetition_penalty = 1;  // That its publisher generates with.

  // What training has settled.
  std::vector<std::string> columns;      // That of the texts, or the two of a pair.
  int64_t cut_at = 0;                    // The most tokens that it kept of a text.
  std::vector<std::string> chat_format;  // As io/data/text/chat.h reads it.

  // These are of this process, and never saved.
  std::string tokenizer;                // The path of a tokenizer.json, or "".
  bool tokenizer_is_chosen = false;     // By the user. Otherwise it lies beside the model.
  std::string chat_template;            // Its publisher's, in Jinja, or "".
  std::vector<std::string> unfollowed;  // That publisher's ways to generate that flatgrad lacks.
};

// The array for the input of positions, from those of a text, which are [batch, length].
Tensor AlongPositionAxes(const TextInput& text, const Tensor& positions);

std::vector<SignatureLine> Lines(const TextInput& text);

}  // namespace flatgrad
