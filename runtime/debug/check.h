// The gradient debugger: runs a graph forward and backward node by node, and names the node that is
// wrong. docs/debugging.md describes what it finds and how.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "graph/origin.h"
#include "runtime/compile/backend.h"

namespace flatgrad {

struct CheckOptions {
  // If not empty, the gradients that the ends start with, by their names. Otherwise they are
  // summed.
  NamedTensors upstreams;
  // Refuses ends that have no float among them. Otherwise only their forward pass is checked.
  bool needs_floats = false;
  // Names or globs. By default the float parameters or, if there are none, the float inputs.
  std::vector<std::string> wrt;
  // Makes it a fault, and not a warning, if plain IEEE rules would give a NaN gradient.
  bool ieee = false;
  // Another engine's values under their names, and its gradients as NAME.grad.
  NamedTensors against;
  // How far those may be from ours, relative to their size. By default it goes with the dtype.
  std::optional<double> tolerance;
  // Whose kernels and plans are checked.
  const runtime::Backend* backend = &runtime::HostBackend();
  // It is an error if any one loop runs longer; 0 is no limit.
  int64_t max_iterations = 0;
};

// A fault or a warning. Fields that do not apply to its kind are empty.
struct Finding {
  // A node that runs a function: a call, a branch or a loop.
  struct Caller {
    std::string node;
    std::string op;
    std::string function;
    std::optional<int64_t> iteration;  // From 0.
    Origin origin;
  };

  std::string kind;  // "wrong_gradient", "non_finite", ...
  std::string node;
  std::string op;
  std::vector<Caller> within;  // If the node is in a body; the outermost first.
  std::string message;
  Origin origin;  // The node's or, if it has none, that of its nearest caller.

  std::string pass;             // "forward" or "backward".
  std::optional<int> input;     // The operand's index.
  std::optional<Ints> element;  // Its position in the operand, or else in the node's result.
  std::optional<double> got;    // What the partner or the other engine gives there.
  std::optional<double> expected;
  std::string pattern;              // "flipped_sign", "constant_factor", ...
  std::vector<std::string> values;  // The names of the operands, parameters or arrays concerned.
  std::vector<std::string> path;    // The nodes from this one to the result.

  // The node alone with its real operands, which shows the fault to a Check with no inputs.
  std::shared_ptr<const Graph> reproduction;
  int picture_node = -1;  // Internal.
};

// How many gradients, one for each operand of each node, met each verdict.
struct Verdicts {
  int64_t right = 0;
  int64_t wrong = 0;
  int64_t at_kink = 0;
  int64_t cannot_tell = 0;
};

namespace debug {
struct Picture;
}

struct CheckResult {
  std::vector<Finding> faults;
  std::vector<Finding> warnings;
  Verdicts verdicts;
  std::shared_ptr<const debug::Picture> picture;  // Internal.

  std::string Text() const;  // A short summary.
  std::string Json() const;
  std::string Html(absl::string_view title = "") const;  // One self-contained page.
};

// Checks the values `ends` and their gradients. Faults are part of the result; an error means that
// the graph or the request is bad. It uses the caller's oneTBB arena, and gives the same result for
// any number of threads.
absl::StatusOr<CheckResult> Check(const Graph& graph, const std::vector<ValueId>& ends,
                                  const NamedTensors& inputs, const CheckOptions& options = {});

}  // namespace flatgrad
