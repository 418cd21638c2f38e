// Updates some of a model's weights from gradients that it is handed. Internal; one thread at a
// time, and a failure is refused (refusal.h) with nothing changed.
#pragma once

#include "runtime/train/step/stepper.h"
#include "runtime/transform/training/step.h"
#include "runtime/transform/training/trained_graph.h"

namespace flatgrad::runtime {

class Updater {
 public:
  // `options` must outlive this. Each call takes a gradient for each of `weights`, in its shape.
  Updater(const Graph& model, absl::Span<const std::string> weights, const StoredTraining& setup,
          const TrainOptions& options);
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  // Gives `sums` plus `scale` times the gradients, or without `sums` the latter alone. The result
  // lasts until the next call, unless KeepSums follows.
  NamedTensors Add(const NamedTensors& sums, const NamedTensors& gradients, double scale);
  // Makes that result the new `sums`, and takes the old tensors to write the next one in.
  void KeepSums(NamedTensors& sums);

  // One step along `scale` times the gradients. It replaces the tensors of `state` and later
  // overwrites the old ones. What `state` lacks starts as the model and the set-up have it.
  void Update(const NamedTensors& gradients, double scale, double rate, TrainedState& state);

 private:
  void Feed(const NamedTensors& gradients, double scale);
  Tensor& PlaceOf(size_t update, TrainedState& state) const;
  [[noreturn]] void RefuseStep(const NamedTensors& gradients, const std::string& result) const;

  const std::vector<std::string> names_;
  const int64_t earlier_steps_;  // Of the stored optimizer.
  const std::shared_ptr<Graph> graph_;
  OutsideStep step_;
  std::vector<TensorType> types_;  // Of the weights.
  // For each update, the names of its state, which is "" for a weight, and of its weight.
  std::vector<std::pair<std::string, std::string>> places_;
  LeafTensors leaves_;
  std::optional<Stepper> add_;
  std::optional<Stepper> update_;
};

}  // namespace flatgrad::runtime
