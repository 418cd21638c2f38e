// Runs one graph for one set of outputs, again and again. Internal.
//
// A session compiles a plan for each set of fed shapes that it meets, and keeps the most recent
// ones. Any number of threads may call Run at once.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "runtime/compile/plan.h"

namespace flatgrad::runtime {

class Session {
 public:
  // `variables` are parameters or constants that are fed on every run, like inputs. All others keep
  // their stored values, and whatever follows from those alone is computed once. Refuses unknown
  // ops and attributes among the nodes that the outputs need. `memory_limit`, if not 0, bounds the
  // bytes of all of one run's tensors. With `spares_memory`, a backward pass computes cheap values
  // again even where there is no limit. See compile/memory_limit.h for both.
  static absl::StatusOr<std::unique_ptr<Session>> Create(std::shared_ptr<const Graph> graph,
                                                         std::vector<ValueId> outputs,
                                                         absl::Span<const ValueId> variables = {},
                                                         int64_t memory_limit = 0,
                                                         const Backend& backend = HostBackend(),
                                                         bool spares_memory = false);
  ~Session();

  const Graph& graph() const;
  const Device* device() const;  // Null for the host.
  // What Run takes: the inputs and variables that the outputs need, in the graph's order.
  absl::Span<const Leaf* const> inputs() const;

  // Inputs are used in place, and are not held against their declarations: feed.h does that.
  // A tensor in `outputs` that has the right type is overwritten; others are replaced. So a second
  // run with the same shapes allocates nothing. An output may share memory with an input only if
  // `shared` lists the two, and then it is the very same. It is updated in place if the plan can.
  // Inputs that do not lie on the session's device are copied there in each run. A result lies
  // where the tensor that it replaces did: on the host, unless that came from StandInOn.
  absl::Status Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
                   const ops::RunControl& control = {},
                   absl::Span<const Donation> shared = {}) const;

  // The types of what Run would give. Only what decides a shape is run.
  absl::StatusOr<std::vector<TensorType>> TypesFor(absl::Span<const Tensor> inputs,
                                                   const ops::RunControl& control = {}) const;

  // The plan that Run would use. It may be run only while the session lives.
  absl::StatusOr<std::shared_ptr<const Plan>> PlanFor(absl::Span<const Tensor> inputs) const;
  // Its program as text, and the times of its steps in runs of about `seconds`. Both may refuse.
  std::string Listing(absl::Span<const Tensor> inputs) const;
  Profile Measure(absl::Span<const Tensor> inputs, double seconds) const;

 private:
  struct State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Holds the place of a result that is to lie on a device, or with null on the host.
inline Tensor StandInOn(const Device* device) {
  return device == nullptr ? Tensor() : Tensor::Uninitialized({kUInt8, {0}}, device);
}

}  // namespace flatgrad::runtime
