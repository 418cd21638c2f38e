// What a model's inputs, outputs and loss mean. What its nodes show is filled in by
// runtime/transform/signature/from_nodes.h.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/basis.h"
#include "graph/shape.h"

namespace flatgrad {

template <typename Value>
struct Stated {
  Value value;
  Basis basis;
  // The nodes show it, so no file repeats it, and it cannot outlive an edit of them.
  bool from_nodes = false;
};

// The model starts with (x - centre) / spread. These are means over the channels or columns.
struct OwnScaling {
  double centre = 0;
  double spread = 1;
};

struct InputMeaning {
  std::optional<Stated<int64_t>> batch_axis;
  // The model was made for a file's numbers as they are.
  std::optional<Stated<OwnScaling>> scales_itself;
  // It takes the labels of a loss that was attached to the value of this name.
  std::optional<Stated<std::string>> labels_of;
  // Those labels name each class by its entry here, and not by its place among the scores.
  std::optional<Stated<Ints>> class_numbers;
};

// The logarithms of probabilities count as logits.
enum class OutputKind : uint8_t { kValue, kLogits, kProbabilities, kLabel };

struct OutputMeaning {
  std::optional<Stated<OutputKind>> kind;
  std::optional<Stated<int64_t>> class_axis;   // Counted from the end if it is negative.
  std::optional<Stated<int64_t>> class_count;  // The size of that axis.
  // In the order of the scores. A class that is a number is its decimal text.
  std::optional<Stated<std::vector<std::string>>> classes;
  // The model's own labels, as a scikit-learn classifier lists them, unless those are 0, 1, 2, ...
  std::optional<Stated<Ints>> class_numbers;
};

// How a value that the loss is made of follows from its values on parts of the batch.
enum class Reduction : uint8_t {
  kSum,
  kMean,          // Each part weighs as much as it has samples.
  kWeightedMean,  // The data decides a part's weight, as when labels are ignored.
  kShape,         // Its first entry adds up, and the others are the same for each part.
};

struct Ports {
  template <typename Entry>
  using ByName = std::map<std::string, Entry, std::less<>>;

  ByName<InputMeaning> inputs;
  ByName<OutputMeaning> outputs;  // Any value that predicts may have an entry.
  // The loss is a function of these values and of the weights, and sees the samples in no other
  // way.
  ByName<Stated<Reduction>> reductions;
  // The dropouts and batch norms that the model's author had in training mode, and that were
  // switched off once it had trained. Each goes by its first output, after "FUNCTION/" in a
  // function.
  ByName<Basis> switched_off;

  int64_t BatchAxisOf(const std::string& input) const;  // 0 unless another is stated.
};

std::vector<SignatureLine> Lines(const Ports& ports);

}  // namespace flatgrad
