// Tries a graph on a few samples, to learn what its nodes alone do not tell. Internal; a failed run
// is refused (refusal.h).
#pragma once

#include <memory>
#include <vector>

#include "runtime/execute/sessions/session.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// See Evaluator::TypesOf.
std::vector<TensorType> TypesOf(Graph graph, absl::Span<const ValueId> values,
                                const NamedTensors& arrays, const ops::RunControl& control = {});

class SessionEvaluator : public Evaluator {
 public:
  // As in Session::Create and Session::Run.
  explicit SessionEvaluator(int64_t memory_limit = 0, const ops::RunControl& control = {})
      : memory_limit_(memory_limit), control_(control) {}

  Trial Prepare(Graph graph, std::vector<ValueId> values,
                absl::Span<const ValueId> variables = {}) const override;
  std::vector<TensorType> TypesOf(Graph graph, absl::Span<const ValueId> values,
                                  const NamedTensors& arrays) const override;

 private:
  int64_t memory_limit_;
  ops::RunControl control_;
};

class Trial {
 public:
  // As Session::Create.
  Trial(Graph graph, std::vector<ValueId> outputs, absl::Span<const ValueId> variables = {},
        int64_t memory_limit = 0);

  const Graph& graph() const { return session_->graph(); }
  std::vector<Tensor> On(const NamedTensors& batch) const;

 private:
  std::unique_ptr<Session> session_;
};

// `count` of a batch's samples. It shares their elements.
NamedTensors PartOf(NamedTensors batch, int64_t begin, int64_t count);

}  // namespace flatgrad::runtime
