// What a branch or one iteration of a loop runs: a function of Exprs, with its plans and the
// partners that have been asked of it. Any number of threads may use one at once. Internal.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/brief_mutex.h"
#include "runtime/execute/plans/plan_cache.h"

namespace flatgrad::runtime {

using Types = std::vector<TensorType>;

// Gradients of 16-bit floats are summed over iterations, so they stay float32 inside a loop.
constexpr DType GradientDType(DType dtype) { return IsHalf(dtype) ? kFloat32 : dtype; }

class Routine {
 public:
  using Trace = std::function<ops::Exprs(ProgramBuilder&, ops::Tracer&, ops::ExprSpan operands)>;

  // What a partner is asked for. Its key has a letter for each operand, and then for each result.
  static constexpr char kSkipped = '-';   // No gradient is wanted, or no upstream is given.
  static constexpr char kWanted = 'w';    // The operand's gradient.
  static constexpr char kSummed = 's';    // The same, added to a given sum.
  static constexpr char kUpstream = 'u';  // The result has an upstream gradient.

  // `names` holds the nodes that `trace` sets as origins. An operand that has a tensor in
  // `constants` is always that tensor. Vars lie in the host's memory, so the host stands in for a
  // back end that has a device.
  Routine(Trace trace, std::shared_ptr<const Graph> names, std::vector<Tensor> constants,
          const Backend& backend);

  PlanCache& plans() { return plans_; }

  // The types of the results, unless they depend on the operands' values or those do not fit.
  std::optional<Types> ResultTypes(const Types& operands, const ops::RunControl& control);

  // It takes the operands, the upstreams and the sums, and gives the gradients that `key` asks for.
  // One that is known to be zero has no elements, and leaves out its sum.
  Routine& Partner(const std::string& key, size_t operand_count);

 private:
  std::vector<Id> Expand(ProgramBuilder& builder, ops::Tracer& tracer,
                         absl::Span<const TensorType> types) const;

  const Trace trace_;
  const std::vector<Tensor> constants_;
  PlanCache plans_;
  BriefMutex mutex_;
  std::optional<std::pair<Types, std::optional<Types>>> last_inferred_;
  std::map<std::string, std::unique_ptr<Routine>> partners_;
};

}  // namespace flatgrad::runtime
