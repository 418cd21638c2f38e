// Which of our ops each ONNX op becomes.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

inline constexpr absl::string_view kMlDomain = "ai.onnx.ml";
inline constexpr absl::string_view kTrainingDomain = "ai.onnx.preview.training";

struct Translation {
  absl::string_view onnx_op;
  absl::string_view op;
  void (*adapt)(OnnxNode& node) = nullptr;  // For whatever differs besides the name.
};

// Null if there is none. The standard domain is "".
const Translation* FindTranslation(absl::string_view domain, absl::string_view onnx_op);

// Adds the node to its graph as one of ours. An opset after the newest that the tables follow is
// Unsupported, since any op may mean something else in it.
void Translate(absl::string_view domain, const Translation& translation, OnnxNode& node);

// Each is sorted, and in the file of its name.
absl::Span<const Translation> MlTranslations();
absl::Span<const Translation> RetiredTranslations();
absl::Span<const Translation> TrainingTranslations();

// The labels of a classifier of kMlDomain, whose first output is the label. Strings give way to
// their positions, and leave that output unsupported, so that the scores can still be had.
Ints TakeClassLabels(OnnxNode& node, absl::string_view onnx_op, absl::string_view ints_attr);

}  // namespace flatgrad::importers::onnx_format
