#include "cli/tuning_flags.h"

#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/values/choose_values.h"

namespace flatgrad::cli {

void TuningFlags::Declare(Flags& flags) {
  flags.Group("Loss and parameters");
  flags.List("--loss", "NAME", losses, "The loss, summed (default: the stored one or only output)");
  flags.Choice("--attach",
               {runtime::kCrossEntropy, runtime::kBinaryCrossEntropy, runtime::kSquaredError},
               attach, "Add this loss between an output and the labels");
  flags.Text("--labels", "NAME", labels, "The name of the labels' array (default: labels)");
  flags.List("--train", "GLOB", train, "Only these parameters (default: all)");
  flags.List("--freeze", "GLOB", freeze, "Not these parameters");
  flags.Excludes("--loss", "--attach");
  flags.Needs("--labels", "--attach");
}

std::vector<ValueId> TuningFlags::Ends(const ModelFlags& model, const Graph& graph) const {
  if (attach.empty()) return runtime::ChooseLosses(graph, losses);
  return {runtime::ChooseOneOutput(graph, model.head, runtime::SessionEvaluator())};
}

std::vector<ValueId> TuningFlags::Losses(Graph& graph, std::vector<ValueId> ends,
                                         const NamedTensors& arrays) const {
  if (attach.empty()) return ends;
  return {runtime::AttachLoss(graph, {attach, ends.front(), labels}, arrays,
                              runtime::SessionEvaluator())};
}

}  // namespace flatgrad::cli
