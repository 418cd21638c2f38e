// How a table's cells, a picture's pixels and text become a model's inputs, and what its prediction
// means.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/basis.h"
#include "graph/framing.h"
#include "graph/tensor.h"

namespace flatgrad {

struct TextInput;  // text_input.h

// What a feature takes from its cell.
enum class CellPart : uint8_t {
  kValue,    // Its number or its word.
  kAbsence,  // 1 if it is empty, and else 0.
  kDays,     // Of a date, since 1970.
  // Where that date lies in its year, its week and its day, each as a point on a circle.
  kYearSine,
  kYearCosine,
  kWeekSine,
  kWeekCosine,
  kDaySine,
  kDayCosine,
};

// How a date such as 01/02/2024 is read.
enum class DateOrder : uint8_t { kUnknown, kDayFirst, kMonthFirst };

// One column, or one part of it. A number becomes (number - mean) / deviation, and a word its place
// among `words`.
struct Feature {
  std::string column;
  double mean = 0;
  double deviation = 1;
  std::vector<std::string> words;
  bool one_hot = false;  // A 0 or 1 for each word, in place of its number.
  std::string unit;      // The currency or percent sign that the numbers had, or "".
  CellPart part = CellPart::kValue;
  DateOrder date_order = DateOrder::kUnknown;  // In the training data.
  // The number, before scaling, for an empty cell or a word that is not among `words`. A one-hot
  // feature is then all zeros. Without it, such cells are refused.
  std::optional<double> stand_in;

  int64_t width() const { return one_hot ? std::ssize(words) : 1; }
  bool is_scaled() const { return mean != 0 || deviation != 1; }
};

struct ColumnInput {
  TensorType sample;  // Its elements are those of the features, in order.
  std::vector<Feature> features;
  Basis basis;  // Of the features' scaling, or of the choice of the labels' column.

  TensorType Batch(int64_t samples) const;
};

// A channel's level, from 0 to 255, becomes (level - mean) / deviation. A 16-bit picture's levels
// have the same range, with fractions.
struct LevelScaling {
  std::vector<double> mean;  // One for each of the 1 or 3 channels.
  std::vector<double> deviation;

  // "imagenet", "unit", "signed" or "none". Nothing for another name, or for ImageNet's in grey.
  static std::optional<LevelScaling> Named(absl::string_view name, int64_t channels);
  // One of those names, or "standard" for any other numbers.
  std::string Name() const;
  int64_t channels() const { return std::ssize(mean); }
};

struct PictureInput {
  std::string name;
  Shape shape;  // Of a sample.
  int64_t height = 0;
  int64_t width = 0;
  bool channels_last = false;
  DType dtype = kFloat32;  // Or uint8 or uint16, whose whole range is the levels, unscaled.
  LevelScaling scaling;
  Framing framing;
  bool blue_first = false;  // The channels are blue, green and red, in the scaling too.
  Basis basis;              // Of the scaling.
};

// What a model's publisher says of its pictures, for whichever input takes them.
struct PublishedPictures {
  Framing framing;
  // After the cut. Both are 0 if there is none, and each picture keeps its proportions.
  int64_t height = 0;
  int64_t width = 0;
  int64_t longest_side = 0;  // A limit for such pictures, or 0.
  LevelScaling scaling;
  bool blue_first = false;
  std::string obstacle;  // Why it cannot be followed, or "". If so, only the basis is valid.
  Basis basis;
};

struct Preparation {
  std::map<std::string, ColumnInput, std::less<>> columns;  // By input, the labels among them.
  std::vector<std::string> header;  // All the training table's columns, for files with no header.
  std::vector<std::string> ids;     // Those that tell rows apart, and that answers repeat.
  std::optional<PictureInput> picture;
  std::optional<PublishedPictures> published;  // Until training settles `picture`.
  std::shared_ptr<const TextInput> text;       // Null for a model that takes no tokens.
  std::string labels;                          // The input that takes them, or "".
  std::string prediction;                      // The value that predicts them, or "".
  bool gives_probabilities = false;            // As opposed to logits.

  // Whether no training has settled anything.
  bool empty() const { return columns.empty() && !picture; }
  // The labels' features; a class is one feature with words. Empty if there are none.
  absl::Span<const Feature> targets() const;
  // For a model that gets a new last layer.
  void ForgetLabels();
};

// "colour pictures of 224 by 224, stretched (bilinear), with ImageNet's scaling".
std::string Describe(const PictureInput& picture);

std::vector<SignatureLine> Lines(const Preparation& preparation);

}  // namespace flatgrad
