#include "flatgrad/graph/signature/ports.h"

#include "absl/strings/str_cat.h"

namespace flatgrad {

std::vector<SignatureLine> Lines(const Ports& ports) {
  std::vector<SignatureLine> lines;
  for (const auto& [name, input] : ports.inputs) {
    if (const auto& axis = input.batch_axis) {
      lines.push_back({name, absl::StrCat("samples on axis ", axis->value), axis->basis});
    }
    if (input.scales_itself) lines.push_back({name, "scaled by the model", *input.scales_itself});
  }
  for (const auto& [name, output] : ports.outputs) {
    constexpr const char* kKinds[] = {"a value", "logits", "probabilities", "a label"};
    if (const auto& kind = output.kind) {
      lines.push_back({name, kKinds[static_cast<int>(kind->value)], kind->basis});
    }
    if (const auto& axis = output.class_axis) {
      lines.push_back({name, absl::StrCat("classes on axis ", axis->value), axis->basis});
    }
    if (const auto& classes = output.classes) {
      lines.push_back({name, absl::StrCat(classes->value.size(), " classes"), classes->basis});
    }
  }
  return lines;
}

}  // namespace flatgrad
