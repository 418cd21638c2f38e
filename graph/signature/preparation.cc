#include "flatgrad/graph/signature/preparation.h"

namespace flatgrad {

TensorType ColumnInput::Batch(int64_t samples) const {
  TensorType type = sample;
  type.shape.insert(type.shape.begin(), samples);
  return type;
}

absl::Span<const Feature> Preparation::targets() const {
  const auto found = columns.find(labels);
  return found == columns.end() ? absl::Span<const Feature>() : found->second.features;
}

std::vector<SignatureLine> Lines(const Preparation& preparation) {
  std::vector<SignatureLine> lines;
  for (const auto& [name, input] : preparation.columns) {
    lines.push_back({name, absl::StrCat(input.features.size(), " of a table's columns")});
  }
  if (const auto& picture = preparation.picture) {
    lines.push_back(
        {picture->name, absl::StrCat("pictures of ", picture->width, " by ", picture->height)});
  }
  return lines;
}

}  // namespace flatgrad
