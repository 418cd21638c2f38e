// A low-rank adapter (LoRA): some layers compute with W + scale * B A in the place of their weights
// W, which stay as they are. The graph's nodes do that, and this record says which nodes they are.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/tensor.h"

namespace flatgrad {

// The key in Graph::metadata of the "model_type" that lay beside the model's file, such as "llama".
inline constexpr char kModelType[] = "flatgrad.model_type";

// All strings but the modules' keys and `function` name values.
struct Adapter {
  struct Module {
    std::string a;     // [rank, inputs], and then a convolution's kernel.
    std::string b;     // [outputs, rank], and then a 1 for each axis of that kernel.
    double alpha = 0;  // The scale times the rank.
  };

  // One use of a module, or of several whose weights the file has joined.
  struct Layer {
    std::string function;  // That has these three, or "".
    std::string input;
    std::string plain;   // What the layer gives by itself,
    std::string result;  // and with the update.
    // Its modules' A and scaled B, joined so that up times down is what its weights gain.
    std::string down;
    std::string up;
    // The stored floats to which that can be added. "" if they are quantised, or serve elsewhere
    // too.
    std::string weights;
    bool inputs_first = false;  // Those are [inputs, outputs].
    // If it is a product of input [..., inputs] and weights, in that order: the dtype of those.
    std::optional<DType> product_of;
  };

  std::map<std::string, Module, std::less<>> modules;  // By their names in the framework.
  std::vector<Layer> layers;
  std::vector<std::string> frozen;  // The parameters that it has made constants.
};

// An adapter as peft's two files have it.
struct PeftAdapter {
  // A module's arrays have its name between these.
  static constexpr char kPrefix[] = "base_model.model.";
  static constexpr char kA[] = ".lora_A.weight";
  static constexpr char kB[] = ".lora_B.weight";

  struct Module {
    int64_t rank = 0;
    double alpha = 0;  // As above.
  };

  NamedTensors arrays;  // With those of the model's own tensors that trained.
  std::map<std::string, Module, std::less<>> modules;
  std::vector<std::string> whole_modules;  // All of whose tensors are among the arrays.
  bool predicts_tokens = false;
};

// An update that stays beside its layer's weights: `result` gains input x down x up.
struct SideUpdate {
  std::string input;
  std::string result;
  Tensor down;  // [inputs, rank]
  Tensor up;    // [rank, outputs]
};

}  // namespace flatgrad
