#include "runtime/train/data/batch_reader.h"

#include "base/refusal.h"
#include "graph/mirror.h"

namespace flatgrad::runtime {
namespace {

void Fill(const Samples& array, IntSpan samples, const Device* device, Tensor& buffer) {
  if (!buffer || buffer.shape()[0] < std::ssize(samples) ||
      (array.is_ragged() && buffer.type() != array.TypeOf(samples))) {
    buffer = Tensor::Uninitialized(array.TypeOf(samples), device);
  }
  const absl::Status status = Guarded([&] { array.Read(samples, buffer.mutable_data()); });
  if (!status.ok()) RefuseWith(absl::StatusCode::kDataLoss, status.message());
  if (device != nullptr) buffer.mirror()->OnDevice();
}

}  // namespace

BatchReader::BatchReader(const Dataset& data, const Device* device)
    : device_(device), batch_(data.first_sample()) {
  for (const auto& [name, array] : data.samples()) {
    if (array->type().shape.empty()) continue;
    columns_.push_back({array, &batch_[name]});
    reads_ahead_ |= !array->in_memory() || device != nullptr;
  }
}

const NamedTensors& BatchReader::Read(IntSpan samples, IntSpan next) {
  if (reads_ahead_) task_.Wait();
  const bool is_ready = !samples.empty() && samples == IntSpan(ahead_);
  ahead_.clear();
  for (Column& column : columns_) {
    if (is_ready) {
      std::swap(column.present, column.ahead);
    } else {
      Fill(*column.array, samples, device_, column.present);
    }
    *column.shown = column.present.Rows(0, std::ssize(samples));
  }
  if (!reads_ahead_ || next.empty()) return batch_;
  ahead_.assign(next.begin(), next.end());
  task_.Start([this] {
    const absl::Status status = Guarded([&] {
      for (Column& column : columns_) Fill(*column.array, ahead_, device_, column.ahead);
    });
    if (!status.ok()) ahead_.clear();
  });
  return batch_;
}

}  // namespace flatgrad::runtime
