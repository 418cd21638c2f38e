#include "runtime/execute/flow/routine.h"

#include "ops/language/tracer.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

Exprs TracePartner(const Routine::Trace& trace, absl::string_view key, size_t operand_count,
                   ProgramBuilder& builder, ops::Tracer& tracer, ExprSpan given) {
  size_t next = operand_count;
  Exprs upstreams;
  for (const char letter : key.substr(operand_count)) {
    upstreams.push_back(letter == Routine::kUpstream ? given[next++] : Expr());
  }
  const Exprs gradients =
      tracer.Gradients([&](ExprSpan operands) { return trace(builder, tracer, operands); },
                       given.first(operand_count), upstreams);
  Exprs results;
  for (size_t index = 0; index < operand_count; ++index) {
    if (key[index] == Routine::kSkipped) continue;
    const Expr sum = key[index] == Routine::kSummed ? given[next++] : Expr();
    if (!gradients[index]) {
      results.push_back(tracer.Constant(Tensor::Zeros({kFloat32, {0}})));
      continue;
    }
    const Expr gradient = Cast(gradients[index], GradientDType(gradients[index].dtype()));
    results.push_back(sum ? gradient + sum : gradient);
  }
  return results;
}

}  // namespace

Routine::Routine(Trace trace, std::shared_ptr<const Graph> names, std::vector<Tensor> constants,
                 const Backend& backend)
    : trace_(std::move(trace)),
      constants_(std::move(constants)),
      plans_({std::move(names), std::bind_front(&Routine::Expand, this),
              backend.device() == nullptr ? &backend : &HostBackend()}) {}

std::vector<Id> Routine::Expand(ProgramBuilder& builder, ops::Tracer& tracer,
                                absl::Span<const TensorType> types) const {
  Exprs operands;
  for (size_t index = 0; index < types.size(); ++index) {
    operands.push_back(index < constants_.size() && constants_[index]
                           ? tracer.Constant(constants_[index])
                           : tracer.Wrap(builder.Input(static_cast<int>(index), types[index])));
  }
  std::vector<Id> results;
  for (const Expr result : trace_(builder, tracer, operands)) results.push_back(result.value());
  return results;
}

std::optional<Types> Routine::ResultTypes(const Types& operands, const ops::RunControl& control) {
  {
    const std::lock_guard lock(mutex_);
    if (last_inferred_ && last_inferred_->first == operands) return last_inferred_->second;
  }
  struct NeedsValues {};  // Not a refusal, so that no op takes it for its own.
  const auto no_values = []() -> absl::Span<const Tensor> { throw NeedsValues(); };
  std::optional<Types> results;
  try {
    results = InferTypes(plans_.recipe(), operands, no_values, control);
  } catch (const NeedsValues&) {
    results.reset();
  } catch (const Refusal&) {
    control.RefuseIfCancelled();
  }
  const std::lock_guard lock(mutex_);
  last_inferred_ = {operands, results};
  return results;
}

Routine& Routine::Partner(const std::string& key, size_t operand_count) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Routine>& partner = partners_[key];
  if (!partner) {
    partner = std::make_unique<Routine>(
        std::bind_front(TracePartner, std::cref(trace_), key, operand_count), plans_.recipe().graph,
        constants_, *plans_.recipe().backend);
  }
  return *partner;
}

}  // namespace flatgrad::runtime
