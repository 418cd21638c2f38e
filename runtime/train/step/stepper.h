// Runs a graph again and again on batches of samples. Internal; one thread at a time, and a failed
// run is refused (refusal.h).
#pragma once

#include <memory>
#include <vector>

#include "runtime/execute/sessions/session.h"
#include "runtime/train/data/batch_reader.h"
#include "runtime/train/options.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {

// The present tensor of each leaf of a graph, which several steppers of that graph share. An
// updated variable has two buffers, one here and one in its stepper, and they change places at
// Commit.
using LeafTensors = std::vector<Tensor>;

class Stepper {
 public:
  // Inputs and `variables` are read from `leaves` at each run. The tensor of a variable that is
  // updated must be writable, and held nowhere else.
  Stepper(std::shared_ptr<const Graph> graph, std::vector<ValueId> results,
          std::vector<Update> updates, absl::Span<const ValueId> variables, LeafTensors& leaves,
          const TrainOptions& options);

  // Changes no variable. Once warm it allocates nothing.
  absl::Span<const Tensor> Run();
  // Whether Run may execute a node twice, or in another order, as it may when data decides a shape.
  bool MayRepeat();
  // The last run's updates, before Commit.
  absl::Span<const Tensor> pending() const {
    return absl::MakeConstSpan(outputs_).last(updates_.size());
  }
  // Applies the last run's updates.
  void Commit();

 private:
  void Bind();

  LeafTensors& leaves_;
  ops::RunControl control_;
  std::vector<Update> updates_;
  std::unique_ptr<Session> session_;
  std::vector<ValueId> placed_;  // The variables, if they are to stay on a device.
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;  // The results, then the updates.
};

// Puts batches of one dataset into the tensors of a graph's inputs.
class BatchFeeder {
 public:
  // An input with no array gets its default.
  BatchFeeder(const Graph& graph, Dataset data, LeafTensors& leaves, const Device* device);

  const Dataset& data() const { return data_; }
  // `next` is prepared meanwhile, for the next call; see BatchReader.
  void Feed(IntSpan samples, IntSpan next = {});

 private:
  const Dataset data_;
  LeafTensors& leaves_;
  BatchReader reader_;
  std::vector<std::pair<ValueId, const Tensor*>> fed_;  // From the reader's batch.
  std::vector<std::pair<ValueId, Tensor>> defaults_;    // And the arrays with no batch axis.
};

}  // namespace flatgrad::runtime
