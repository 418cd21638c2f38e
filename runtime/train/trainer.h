// Trains a graph's parameters, one step at a time. Internal; one thread at a time.
//
// One plan does the forward pass, the backward pass and the update. It writes the new weights
// beside the old, so a step that fails changes nothing. A warm step allocates nothing, and the
// weights have the same bits for any number of threads.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "flatgrad/runtime/train/dataset.h"

namespace flatgrad::runtime {

struct TrainingSetup {
  std::vector<ValueId> losses;   // Their elements are summed.
  std::vector<ValueId> trained;  // Float parameters. All others are constants to the plan.
  std::string optimizer = "adam";
  Attrs settings;  // The attributes of the optimizer's op.
};

struct Evaluation {
  double loss = 0;                 // The mean of the batches' losses, weighted by their sizes.
  std::optional<double> accuracy;  // From 0 to 1, where the loss is a cross-entropy.
};

class Trainer {
 public:
  // Every parameter must have values. `data` is used only here, to try out a model that declares a
  // fixed batch (fixed_batch.h).
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(Graph graph, TrainingSetup setup,
                                                         const Dataset& data,
                                                         Warnings* warnings = nullptr);
  ~Trainer();

  // Updates the weights from the given samples, and returns the loss from before the update. A loss
  // that is not finite is an error. `data` is recognised by its address, and so must outlive this.
  absl::StatusOr<double> Step(const Dataset& data, IntSpan samples, double rate);

  absl::StatusOr<Evaluation> Evaluate(const Dataset& data, int64_t batch);

  // The graph as it was given, with a copy of the present weights in their own dtypes. Weights that
  // are not finite are an error.
  absl::StatusOr<Graph> Trained() const;

  int64_t steps() const;
  absl::Span<const ValueId> trained() const;  // Those of the setup that the loss depends on.
  // The size of the slices that a batch runs in, or 0 if it runs whole.
  int64_t slice_size() const;

 private:
  class State;
  explicit Trainer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace flatgrad::runtime
