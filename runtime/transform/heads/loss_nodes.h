// The nodes of an attached loss, once its operands are laid out as rows or as flat lists. Internal;
// a misfit is refused (refusal.h).
#pragma once

#include "graph/graph.h"
#include "runtime/transform/heads/loss_options.h"

namespace flatgrad::runtime {

struct LossOperands {
  ValueId predictions;
  ValueId labels;
  ValueId weights = kNoValue;  // A list, with one for each row or element.
};

// Each method appends a weighted mean, in `dtype`. The first three arguments must outlive this.
class LossNodes {
 public:
  LossNodes(Graph& graph, const std::string& kind, const LossOptions& options, DType dtype)
      : graph_(graph), kind_(kind), options_(options), dtype_(dtype) {}

  // Rows of logits, and a class number for each.
  ValueId OfClassNumbers(LossOperands x, int64_t classes, std::optional<int64_t> ignored);
  // Rows of logits, and of probabilities.
  ValueId OfDistributions(LossOperands x, int64_t classes);
  // Rows of both.
  ValueId OfDirections(LossOperands x);
  // Lists of both. A binary cross-entropy's predictions are logits or else `are_probabilities`.
  ValueId OfElements(LossOperands x, bool are_probabilities = false);

 private:
  ValueId Number(double number);
  ValueId Apply(const char* op, ValueIds operands, Attrs attrs = {});
  ValueId ClassWeights(int64_t classes);
  ValueId Smoothed(ValueId labels, int64_t classes);
  ValueId Weighted(const char* op, const LossOperands& x, Attrs attrs = {});
  ValueId Finish(const char* op, ValueIds operands, Attrs attrs = {});

  Graph& graph_;
  const std::string& kind_;
  const LossOptions& options_;
  const DType dtype_;
};

}  // namespace flatgrad::runtime
