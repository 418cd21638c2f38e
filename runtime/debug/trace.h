// One run of a graph, forward and backward, as a flat list of steps and their values. Calls
// are inlined, branches taken and loops unrolled, so each check sees the nodes in their bodies. A
// function with a partner of its own stays one step. Internal; it may refuse (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "runtime/debug/check.h"
#include "runtime/debug/node_runner.h"
#include "runtime/debug/numbers.h"

namespace flatgrad::debug {

// Loops are unrolled until this many steps were taken. A step holds about a kilobyte.
inline constexpr int64_t kMaxUnrolledSteps = 200'000;

// What to run.
struct Problem {
  const Graph* graph;
  Tensors leaves;  // By ValueId; only leaves that are needed have a tensor.
  std::vector<ValueId> ends;
  Tensors upstreams;  // One for each end, or none for all ones.
  std::vector<ValueId> wrt;
  // Its trace need only keep the ends and the gradients of `wrt` (thrift.h).
  bool is_thrifty = false;
};

// A node of the graph, or of a body as one caller reaches it. All iterations share it.
struct Site {
  const Node* node;
  int caller = -1;  // A site.
};

// One run of a body.
struct Frame {
  int site;    // Of the caller.
  int parent;  // -1 for the outermost graph.
  const Graph* function;
  std::optional<int64_t> iteration;
};

struct Step {
  enum Role : uint8_t {
    kNode,  // The site's own node, or its partner.
    kGlue,  // Carries values into or out of a body, or the partner of that.
    kSum,   // Adds the gradients that meet in one value.
  };
  Use use;
  Role role;
  int site;
  int frame;
  ValueIds inputs;  // Among the trace's values, as are the outputs.
  ValueIds outputs;
  int partner = -1;  // For a forward step, its backward one.

  bool backward() const { return role == kSum || !use.gradients.empty(); }
};

struct Value {
  Tensor tensor;
  Summary summary;
  int producer = -1;  // A step.
  // What the user calls it or, for a gradient, its forward value.
  const Graph* scope = nullptr;
  ValueId id = kNoValue;
  bool is_gradient = false;
  bool varies = false;  // With some `wrt`.
  ValueId gradient = kNoValue;

  // For thrift.h. A value that is cheap to make again takes so many steps from values that stay, of
  // which the largest has so many bytes.
  int steps_again = 0;
  int64_t source_bytes = 0;
  bool is_dropped = false;
};

struct Trace {
  const Problem* problem;
  const NodeRunner* runner;
  std::vector<Site> sites;
  std::vector<Frame> frames;
  std::vector<Step> steps;  // Forward ones first.
  int forward_steps = 0;
  std::vector<Value> values;
  std::vector<ValueId> outermost;  // For each value of the graph, that of the trace, if it ran.
  std::vector<int> long_loops;     // The steps that are whole loops, for want of room.
  int64_t stored_bytes = 0;        // Of all values so far.
  struct Whole;
  std::shared_ptr<Whole> whole;  // See thrift.h.

  Tensors TensorsOf(const ValueIds& ids) const;
  Tensors Run(const Step& step, absl::Span<const Tensor> operands) const;
  void Store(ValueId value, Tensor tensor);

  const Node& NodeOf(const Step& step) const { return *sites[step.site].node; }
  std::string NameOf(ValueId value) const;                 // "h", or "h.grad".
  std::string PathOf(int site) const;                      // "loop/inner".
  std::shared_ptr<const Origin> OriginOf(int site) const;  // Its node's, or else its caller's.
  ValueId GradientOf(ValueId graph_value) const;
  // A finding with its kind, its place and the step's pass.
  Finding FindingAt(const Step& step, const char* kind) const;
};

// Whether a gradient can flow from the outputs of a forward step to one of its inputs.
bool Carries(const Trace& trace, const Step& step, size_t input);

// `problem` and `runner` must outlive the result.
Trace RecordForward(const Problem& problem, const NodeRunner& runner);

// And backward. `inspect` gets each step once, some at a time, while its tensors are at hand. A
// forward step's partner is then known.
using Inspect = absl::FunctionRef<void(const Trace&, absl::Span<const int> steps)>;
Trace Record(
    const Problem& problem, const NodeRunner& runner,
    Inspect inspect = [](const Trace&, absl::Span<const int>) {});

}  // namespace flatgrad::debug
