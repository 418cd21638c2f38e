// What a user asks of a graph, values or gradients, from the chosen values to the results.
// Internal; a bad request is refused (refusal.h).
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// Adds an input NAME.upstream for each float among `outputs`, moves the output's array from
// `upstreams` into `inputs` under that name, and returns the seeds. With null for `inputs` no type
// is known, so the outputs that have an array are taken, unchecked.
std::vector<Seed> AppendUpstreams(Graph& graph, absl::Span<const ValueId> outputs,
                                  const NamedTensors& upstreams, NamedTensors* inputs,
                                  const ops::RunControl& control = {});

// The same for the directions of a Jacobian-vector or Hessian-vector product: adds an input
// NAME.tangent for each of `wrt`. With null for `inputs`, no array is needed.
std::vector<Tangent> AppendTangents(Graph& graph, absl::Span<const ValueId> wrt,
                                    const NamedTensors& directions, NamedTensors* inputs,
                                    const ops::RunControl& control = {});

struct Request {
  std::shared_ptr<const Graph> graph;
  std::vector<ValueId> results;
  std::vector<std::string> names;  // The user's name for each result.
  std::vector<ValueId> losses;     // Computed beside the results.
  std::vector<ValueId> variables;  // See Session::Create.
  int64_t memory_limit = 0;        // Likewise.
  const Backend* backend = &HostBackend();
  ops::RunControl control;
};

Request RequestValues(Graph graph, std::vector<ValueId> values);

struct DerivativeOptions {
  // All parameters but these are variables, as in a training step.
  std::vector<ValueId> frozen;
  // Keeps the nodes as they were written, so that the request's graph can be saved (recognise.h).
  bool savable = false;
};

// Recognises or stabilises the graph's patterns, as must be done before it is differentiated.
void JoinPieces(Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
                const DerivativeOptions& options);
// The stored tensors that a request for derivatives is fed on each run.
std::vector<ValueId> VariablesFor(const Graph& graph, absl::Span<const ValueId> wrt,
                                  const DerivativeOptions& options);

// The gradient of each `wrt`, under that value's name. The request's graph lists the gradients
// after its own outputs. `warnings` may be null.
Request RequestGradients(Graph graph, absl::Span<const Seed> seeds, absl::Span<const ValueId> wrt,
                         const DerivativeOptions& options, Warnings* warnings);

// Like that, with the Jacobian-vector product under each output's name.
Request RequestJvp(Graph graph, absl::Span<const ValueId> outputs,
                   absl::Span<const Tangent> tangents, const DerivativeOptions& options,
                   Warnings* warnings);

// Like that, with the Hessian-vector product under the name of each tangent's value.
Request RequestHvp(Graph graph, absl::Span<const Seed> seeds, absl::Span<const Tangent> tangents,
                   const DerivativeOptions& options, Warnings* warnings);

// A request with its inputs, to run once or many times on one thread. Its inputs and results stay
// on its back end's device.
class BoundRequest {
 public:
  BoundRequest(Request request, const NamedTensors& inputs);

  // Overwrites the tensors of earlier results. After the first run it allocates nothing.
  void Run();
  NamedTensors Results() const;
  // The sum of all elements of the losses, if the request has any.
  std::optional<double> Loss() const;

  const Request& request() const { return request_; }
  const Session& session() const { return *session_; }
  absl::Span<const Tensor> inputs() const { return inputs_; }

 private:
  Request request_;
  std::unique_ptr<Session> session_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;  // The results, then the losses.
};

}  // namespace flatgrad::runtime
