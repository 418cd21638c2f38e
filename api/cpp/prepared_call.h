// What a call of a model asks, and the session that answers it. Internal; a bad question is refused
// (refusal.h).
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "api/cpp/boundary.h"
#include "runtime/execute/sessions/session.h"

namespace flatgrad::api {

using Names = std::vector<std::string>;

enum class Verb : uint8_t { kRun, kGrad, kJvp, kHvp };

// All of a call that decides its session.
struct Question {
  Verb verb = Verb::kRun;
  Names outputs;
  Names losses;
  Names wrt;
  Names freeze;
  Names upstreams;
  Names tangents;
  Names into;
  std::vector<ValueId> fed_weights;
  bool return_loss = false;
  int64_t memory_limit = 0;

  bool operator==(const Question&) const = default;
};

// The rest of a call.
struct Arguments {
  const Arrays* inputs = nullptr;
  const Arrays* tangents = nullptr;
  const Arrays* upstreams = nullptr;
  const Arrays* into = nullptr;
  ops::RunControl control;
};

// Where one of a session's inputs is looked for.
struct Source {
  const Arrays* Arguments::*arrays;
  std::string name;
};

struct PreparedCall {
  Question question;
  std::unique_ptr<runtime::Session> session;
  std::vector<Source> sources;  // For each of the session's inputs.
  Names results;                // For each of its outputs.
  std::vector<std::string> warnings;
};

std::shared_ptr<const PreparedCall> Prepare(const Graph& graph, const Question& question,
                                            const Arguments& arguments);

// The graph with the gradients that `question` asks for among its outputs. It can be saved.
Graph WithGradientOutputs(const Graph& graph, const Question& question,
                          std::vector<std::string>& warnings);

}  // namespace flatgrad::api
