// A loss as a function of the weights and of a few values that pool the whole batch, which the
// signature lists (Ports::reductions). Internal.
#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "graph/graph.h"
#include "graph/ports.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

struct Pool {
  ValueId value;
  // Unset where the signature does not tell. The node then sums a whole loss.
  std::optional<Reduction> reduction;
  Node node;            // As it reduces in the model.
  bool trains = false;  // It depends on a weight that trains.
  // Of a weighted mean, in float64: what each of its terms counts for, and the sum of that. These
  // need only the labels wherever those decide.
  ValueId counts = kNoValue;
  ValueId count = kNoValue;
};

// All methods append to the graph, which must outlive this.
class PooledLoss {
 public:
  // `sampled` marks the values that depend on the samples. A mean over nothing, as when every label
  // is ignored, becomes 0.
  PooledLoss(Graph& graph, std::vector<ValueId> losses, const std::vector<bool>& sampled,
             absl::Span<const ValueId> weights);

  Graph& graph() const { return graph_; }
  const std::vector<ValueId>& losses() const { return losses_; }
  const std::vector<Pool>& pools() const { return pools_; }
  std::vector<Pool>& pools() { return pools_; }

  // Whether the loss is a sum of multiples of the chosen pools, and of a term that has none of
  // them.
  bool IsAffineIn(absl::FunctionRef<bool(const Pool&)> chosen) const;

  // Whether the loss is a sum over the samples, and no mean. A pool that the signature does not
  // know is a sum unless its operand is a scalar already, as `example` is called to tell.
  bool IsSum(const Evaluator& evaluator, absl::FunctionRef<NamedTensors()> example) const;

  // Computes the losses anew from `values`, one for each pool, which take the pools' places.
  void Substitute(absl::Span<const ValueId> values);

  // Leaves one pool: the whole loss, as a mean over the samples.
  void TreatAsMean();

  // If the loss is one weighted or masked mean, a float64 scalar that is 0 only where that is a
  // mean over nothing. Else kNoValue.
  ValueId AppendCount() const;

  // The sum of all elements of the losses, in float64.
  ValueId AppendSum() const;

 private:
  // The nodes between the pools and the losses, in the graph's order.
  std::vector<Node> Tail() const;
  void FindPools(const std::vector<bool>& sampled);
  void GuardEmptyMeans();
  // As Substitute. `may_be_empty` sees each node of the tail in turn, and picks the quotients that
  // are to give 0 for 0 / 0.
  void Rebuild(absl::Span<const ValueId> values, absl::FunctionRef<bool(const Node&)> may_be_empty);

  Graph& graph_;
  std::vector<ValueId> losses_;
  std::vector<Pool> pools_;
  bool divides_by_data_ = false;
};

// Whether it is a sum that is then divided by the model's own batch size.
bool IsBakedMean(const Pool& pool);

// What a part adds to the pool's sum over the batch, in float64. `share` weighs a plain mean.
ValueId AppendOwnTotal(Graph& graph, const Pool& pool, ValueId share);

ValueId AppendNumber(Graph& graph, double number, DType dtype = kFloat64);  // A constant scalar.
ValueId AppendWide(Graph& graph, ValueId value);                            // As float64.
// x / y, but x where y is 0.
ValueId AppendQuotient(Graph& graph, ValueId x, ValueId y);

}  // namespace flatgrad::runtime
