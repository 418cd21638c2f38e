// The flags that ask for values or gradients, shared by the verbs that compute them.
#pragma once

#include <string>
#include <vector>

#include "flatgrad/cli/data_flags.h"
#include "flatgrad/cli/tuning_flags.h"
#include "flatgrad/runtime/request.h"

namespace flatgrad::cli {

struct FedRequest {
  runtime::Request request;
  NamedTensors inputs;
};

// What a verb will do with the gradients.
struct GradientUse {
  bool runs = true;  // Otherwise it needs no inputs.
  bool saves_graph = false;
  std::string results_path;
};

// The arrays that go with some values, each of which is a `noun`.
NamedTensors LoadFor(const Graph& graph, absl::Span<const ValueId> values, const char* noun,
                     absl::Span<const std::string> sources);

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
  int64_t max_iterations = 0;

  void Declare(Flags& flags);
  void DeclareGradients(Flags& flags);
  void DeclareProducts(Flags& flags);  // After DeclareGradients.

  // Refuses results that would replace the model, or a file that a flag other than -i names.
  void CheckSpares(const std::string& output) const;

  // Each reads the model and its inputs, and prints any warning.
  FedRequest Values() const;
  FedRequest Values(Graph graph, const runtime::Sources& sources) const;
  FedRequest Gradients(const GradientUse& use = {}) const;

  // Binds the request and runs it once.
  runtime::BoundRequest Run(FedRequest fed) const;
};

}  // namespace flatgrad::cli
