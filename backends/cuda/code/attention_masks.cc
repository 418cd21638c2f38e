#include "backends/cuda/code/attention_masks.h"

#include "absl/strings/substitute.h"

namespace flatgrad::cuda {

MaskText::MaskText(const primitives::Attention& rules, const Emission& emission, size_t first,
                   PieceWriter& writer) {
  const DType dtype = emission.output(0).dtype;
  score = "x * " + writer.Number(rules.scale, dtype);
  std::string bias;
  for (size_t index = first; index < emission.input_count(); ++index) {
    const ops::Layout& mask = emission.input(index);
    absl::SubstituteAndAppend(&declarations, "const auto mask$0 = $1 + $2;\n", index,
                              emission.Reads(writer, index),
                              Offset(writer, IntSpan(mask.strides).first(mask.strides.size() - 2)));
    const std::string element =
        absl::Substitute("mask$0[query * $1 + key * $2]", index,
                         writer.Size(mask.strides.end()[-2]), writer.Size(mask.strides.back()));
    if (mask.dtype != kBool) {
      bias = " + " + element;
    } else if (rules.fill) {
      fills = "!" + element;
      score = absl::Substitute("($0 ? $1 : $2)", element, score, writer.Number(*rules.fill, dtype));
    } else {
      hides = "!" + element;
    }
  }
  score += bias;
}

}  // namespace flatgrad::cuda
