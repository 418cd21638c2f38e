#include "runtime/train/data/batch_reader.h"

#include "base/refusal.h"
#include "base/threads.h"

namespace flatgrad::runtime {

struct BatchReader::State {
  struct Column {
    std::shared_ptr<const Samples> array;
    Tensor* shown;
    Tensor present;  // These two grow to the largest batch, and change places.
    Tensor ahead;

    void Fill(IntSpan samples, Tensor& buffer) const {
      if (!buffer || buffer.shape()[0] < std::ssize(samples)) {
        buffer = Tensor::Uninitialized(BatchType(array->type(), std::ssize(samples)));
      }
      const absl::Status status = Guarded([&] { array->Read(samples, buffer.mutable_data()); });
      if (!status.ok()) RefuseWith(absl::StatusCode::kDataLoss, status.message());
    }
  };

  NamedTensors batch;
  std::vector<Column> columns;
  bool reads_ahead = false;
  std::vector<int64_t> ahead;  // The samples that `task` reads; emptied if that fails.
  BackgroundTask task;         // Last, so that it ends before what it reads.
};

BatchReader::BatchReader(const Dataset& data) : state_(std::make_unique<State>()) {
  state_->batch = data.first_sample();
  for (const auto& [name, array] : data.samples()) {
    if (array->type().shape.empty()) continue;
    state_->columns.push_back({array, &state_->batch[name]});
    state_->reads_ahead |= !array->in_memory();
  }
}

BatchReader::~BatchReader() = default;

const NamedTensors& BatchReader::Read(IntSpan samples, IntSpan next) {
  State& state = *state_;
  if (state.reads_ahead) state.task.Wait();
  const bool is_ready = !samples.empty() && samples == IntSpan(state.ahead);
  state.ahead.clear();
  for (State::Column& column : state.columns) {
    if (is_ready) {
      std::swap(column.present, column.ahead);
    } else {
      column.Fill(samples, column.present);
    }
    *column.shown = column.present.Rows(0, std::ssize(samples));
  }
  if (!state.reads_ahead || next.empty()) return state.batch;
  state.ahead.assign(next.begin(), next.end());
  state.task.Start([&state] {
    const absl::Status status = Guarded([&] {
      for (State::Column& column : state.columns) column.Fill(state.ahead, column.ahead);
    });
    if (!status.ok()) state.ahead.clear();
  });
  return state.batch;
}

}  // namespace flatgrad::runtime
