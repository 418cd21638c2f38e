// The flags that ask for values or gradients, shared by the verbs that compute them.
#pragma once

#include <string>
#include <vector>

#include "cli/data_flags.h"
#include "cli/tuning_flags.h"
#include "runtime/execute/sessions/request.h"

namespace flatgrad::cli {

struct FedRequest {
  runtime::Request request;
  NamedTensors inputs;
};

// Declares --max-iterations, and gives `limit` its default.
void DeclareLoopLimit(Flags& flags, int64_t& limit);

struct RequestFlags {
  ModelFlags model;
  TuningFlags tuning;
  DataFlags data;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> upstreams;
  std::vector<std::string> wrt;
  std::vector<std::string> jvp;
  std::vector<std::string> hvp;
  std::vector<std::string> against;
  int64_t max_iterations = 0;
  std::string written;  // The verb's file of results, its report or its trace.
  std::string emit;     // Where the graph is saved.

  void Declare(Flags& flags);
  void DeclareGradients(Flags& flags);
  void DeclareProducts(Flags& flags);  // After DeclareGradients.

  // The files of `inputs`. Refuses a `written` or `emit` that cannot be written, or would replace a
  // file that the verb reads, before or after. Only `emit` may replace the model.
  runtime::Sources FindInputs(const Graph& graph, const std::vector<std::string>& more = {}) const;
  // The arrays that go with some values, each of which is a `noun`.
  NamedTensors LoadFor(const Graph& graph, absl::Span<const ValueId> values, const char* noun,
                       absl::Span<const std::string> sources) const;

  // Each reads the model and its inputs, and prints any warning.
  FedRequest Values() const;
  FedRequest Values(Graph graph, const runtime::Sources& sources) const;
  FedRequest Gradients() const;

  // Otherwise it only saves the graph, and needs no inputs.
  bool runs() const { return emit.empty() || !written.empty(); }

  // Binds the request and runs it once.
  runtime::BoundRequest Run(FedRequest fed) const;
};

}  // namespace flatgrad::cli
