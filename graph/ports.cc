#include "graph/ports.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "graph/batch_axis.h"

namespace flatgrad {
namespace {

std::string ClassList(absl::Span<const std::string> classes) {
  constexpr size_t kMostShown = 5;
  std::vector<std::string> shown;
  for (const std::string& name : classes.subspan(0, kMostShown)) shown.push_back(Quoted(name));
  return absl::StrCat(classes.size(), " classes: ", absl::StrJoin(shown, ", "),
                      classes.size() > kMostShown ? ", ..." : "");
}

}  // namespace

int64_t Ports::BatchAxisOf(const std::string& input) const {
  const auto found = inputs.find(input);
  return found != inputs.end() && found->second.batch_axis ? found->second.batch_axis->value : 0;
}

std::vector<SignatureLine> Lines(const Ports& ports) {
  std::vector<SignatureLine> lines;
  for (const auto& [name, input] : ports.inputs) {
    if (const auto& axis = input.batch_axis) {
      lines.push_back({name,
                       axis->value == kNoBatchAxis ? "no batch axis"
                                                   : absl::StrCat("samples on axis ", axis->value),
                       axis->basis});
    }
    if (const auto& scaling = input.scales_itself) {
      lines.push_back({name, "needs no scaling", scaling->basis});
    }
    if (const auto& output = input.labels_of) {
      lines.push_back({name, "the labels of " + Quoted(output->value), output->basis});
    }
  }
  for (const auto& [name, output] : ports.outputs) {
    constexpr const char* kKinds[] = {"a value", "logits", "probabilities", "a label"};
    if (const auto& kind = output.kind) {
      lines.push_back({name, kKinds[static_cast<int>(kind->value)], kind->basis});
    }
    if (const auto& classes = output.classes) {
      lines.push_back({name, ClassList(classes->value), classes->basis});
    }
    const bool has_new_head = output.class_count && !output.class_count->from_nodes;
    if (output.kind && output.kind->value == OutputKind::kValue && !has_new_head) continue;
    if (const auto& count = output.class_count; count && !output.classes) {
      lines.push_back({name, absl::StrCat(count->value, " classes"), count->basis});
    }
    if (const auto& axis = output.class_axis) {
      lines.push_back({name, absl::StrCat("classes on axis ", axis->value), axis->basis});
    }
  }
  for (const auto& [name, reduction] : ports.reductions) {
    constexpr const char* kReductions[] = {"a sum over the batch", "a mean over the batch",
                                           "a mean over what counts in the batch",
                                           "the size of the batch"};
    lines.push_back({name, kReductions[static_cast<int>(reduction.value)], reduction.basis});
  }
  for (const auto& [name, basis] : ports.switched_off) {
    lines.push_back({name, "in training mode only while it trains", basis});
  }
  return lines;
}

}  // namespace flatgrad
