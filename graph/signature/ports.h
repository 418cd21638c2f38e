// What a model's inputs, outputs and loss mean.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flatgrad/graph/signature/basis.h"

namespace flatgrad {

template <typename Value>
struct Stated {
  Value value;
  Basis basis;
};

struct InputMeaning {
  std::optional<Stated<int64_t>> batch_axis;
  // The model scales this input itself, so it takes a file's numbers as they are.
  std::optional<Basis> scales_itself;
};

enum class OutputKind : uint8_t { kValue, kLogits, kProbabilities, kLabel };

struct OutputMeaning {
  std::optional<Stated<OutputKind>> kind;
  std::optional<Stated<int64_t>> class_axis;
  // In the order of the scores. A class that is a number is its decimal text.
  std::optional<Stated<std::vector<std::string>>> classes;
};

struct Ports {
  std::map<std::string, InputMeaning, std::less<>> inputs;
  std::map<std::string, OutputMeaning, std::less<>> outputs;
};

std::vector<SignatureLine> Lines(const Ports& ports);

}  // namespace flatgrad
