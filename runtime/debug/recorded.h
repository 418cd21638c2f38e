// Checks a run that another engine has made, forward and backward. The values and gradients are
// that engine's own, and it runs any node again that a check asks for. Internal; it may refuse
// (refusal.h).
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/origin.h"
#include "runtime/debug/check.h"
#include "runtime/debug/node_runner.h"
#include "runtime/debug/numbers.h"

namespace flatgrad::debug {

// A ValueId here is a place in `arrays`, and a node's number one in `calls`.
struct RecordedRun {
  struct Array {
    std::string name;  // Of a forward value.
    TensorType type;
    Summary summary;
    ValueId gradient_of = kNoValue;  // If it is a gradient, or a term of one.
    ValueId gradient = kNoValue;     // A forward value's whole gradient.
  };

  // What the engine has found itself, by holding an op's gradient against that op's own rule.
  struct Departure {
    int input;
    std::string words;  // They end the message, or are all of it if there is no element.
    std::string pattern;
    std::optional<int64_t> element;
    double got = 0;
    double expected = 0;
  };

  struct Call {
    std::string name;
    std::string op;
    Origin origin;
    ValueIds inputs;
    ValueIds outputs;
    std::vector<bool> carries;  // By input: whether a gradient can flow to it.
    ops::Flat flat = ops::Flat::kUnstated;
    bool writes_infinity = false;
    bool is_judged = false;  // By finite differences.
    std::vector<int> right;  // Otherwise, the inputs whose gradients follow the op's rule,
    std::vector<Departure> departures;  // and those that do not.
  };

  // A call's partner, from its outputs' gradients to its inputs', where they have any. Or else the
  // sum of the terms that meet in one value, of which that call gave the last.
  struct Backward {
    int call;
    bool is_sum;
    ValueIds inputs;
    ValueIds outputs;
  };

  std::vector<Array> arrays;
  std::vector<Call> calls;         // In the order in which they ran,
  std::vector<Backward> backward;  // as are these.
  ValueIds inputs;
  ValueIds ends;
  ValueIds wrt;
  bool is_whole = true;  // Or else the backward pass failed on its way.

  // The elements of an array. Of the gradients, only those are asked for that are not finite, or
  // that a judged call or a step with such a result reads.
  std::function<Tensor(ValueId array)> fetch;
  // Runs a call again, or with `gradients` its partner, as NodeRunner::Run does.
  std::function<Tensors(int call, const std::vector<bool>& gradients, absl::Span<const Tensor>)>
      run;
};

// It calls `fetch` and `run` on the threads of the caller's arena. Findings have no reproduction.
CheckResult CheckRecorded(const RecordedRun& run);

}  // namespace flatgrad::debug
