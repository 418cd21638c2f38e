// How a table's cells and a picture's pixels become a model's inputs, and what its prediction
// means.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flatgrad/graph/signature/basis.h"
#include "flatgrad/graph/tensor.h"

namespace flatgrad {

// One column. A number becomes (number - mean) / deviation, and a word its place among `words`.
struct Feature {
  std::string column;
  double mean = 0;
  double deviation = 1;
  std::vector<std::string> words;
  bool one_hot = false;  // A 0 or 1 for each word, in place of its number.

  int64_t width() const { return one_hot ? std::ssize(words) : 1; }
};

struct ColumnInput {
  TensorType sample;  // Its elements are those of the features, in order.
  std::vector<Feature> features;

  TensorType Batch(int64_t samples) const;
};

// A pixel's channel, from 0 to 255, becomes (channel - mean) / deviation.
struct PictureInput {
  std::string name;
  Shape shape;  // Of a sample.
  int64_t height = 0;
  int64_t width = 0;
  bool channels_last = false;
  DType dtype = kFloat32;    // Or uint8, which is not scaled.
  std::vector<double> mean;  // One for each of the 1 or 3 channels.
  std::vector<double> deviation;
};

struct Preparation {
  std::map<std::string, ColumnInput, std::less<>> columns;  // By input, the labels among them.
  std::vector<std::string> header;  // All the training table's columns, for files with no header.
  std::optional<PictureInput> picture;
  std::string labels;                // The input that takes them, or "".
  std::string prediction;            // The value that predicts them, or "".
  bool gives_probabilities = false;  // As opposed to logits.

  bool empty() const { return columns.empty() && !picture; }
  // The labels' features; a class is one feature with words. Empty if there are none.
  absl::Span<const Feature> targets() const;
};

std::vector<SignatureLine> Lines(const Preparation& preparation);

}  // namespace flatgrad
