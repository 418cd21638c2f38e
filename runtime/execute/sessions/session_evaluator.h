// Lends sessions to the rewrites that try a graph on a few samples (evaluator.h). Internal.
#pragma once

#include <memory>
#include <vector>

#include "runtime/execute/sessions/session.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

class KeptWork;

class SessionEvaluator : public Evaluator {
 public:
  // As in Session::Create and Session::Run. With `kept`, it recalls what is there.
  explicit SessionEvaluator(int64_t memory_limit = 0, const ops::RunControl& control = {},
                            const Backend& backend = HostBackend(), KeptWork* kept = nullptr)
      : memory_limit_(memory_limit), control_(control), backend_(&backend), kept_(kept) {}

  // One with the same bounds on its runs, which keeps to this limit and runs on this back end.
  SessionEvaluator Within(int64_t memory_limit, const Backend& backend = HostBackend()) const {
    return SessionEvaluator(memory_limit, control_, backend);
  }

  Trial Prepare(Graph graph, std::vector<ValueId> values,
                absl::Span<const ValueId> variables = {}) const override;
  void Check(const Graph& graph, std::vector<ValueId> values) const override;
  std::vector<TensorType> TypesOf(const Graph& graph, absl::Span<const ValueId> values,
                                  const NamedTensors& arrays) const override;

 private:
  std::shared_ptr<const void> RecallAny(const Graph& graph, const std::string& question,
                                        Maker make) const override;

  int64_t memory_limit_;
  ops::RunControl control_;
  const Backend* backend_;
  KeptWork* kept_;
};

}  // namespace flatgrad::runtime
