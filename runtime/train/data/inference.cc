#include "runtime/train/data/inference.h"

#include <cstring>

#include "absl/strings/str_join.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "runtime/train/data/batch_reader.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/recognise/recognise.h"

namespace flatgrad::runtime {
namespace {

// A batch's inputs take about this much: 3 pictures for ImageNet, whose activations are 100 times
// larger, or up to kMaxBatch rows.
constexpr int64_t kBatchBytes = int64_t{2} << 20;
constexpr int64_t kMaxBatch = 1024;

// Whether `result` has a row for each sample, which is what lets batches be joined.
bool HasRows(const Tensor& result, int64_t samples) {
  return result.rank() > 0 && result.shape()[0] == samples;
}

int64_t BatchFor(const Dataset& data) {
  int64_t bytes = 1;
  for (const auto& [name, sample] : data.first_sample()) bytes += sample.bytes();
  return std::min(std::clamp<int64_t>(kBatchBytes / bytes, 1, kMaxBatch), data.size());
}

// Nothing if it takes several batches, and a result has no row for each sample.
std::optional<std::vector<Tensor>> RunInBatches(const Evaluator::Trial& model, const Dataset& data,
                                                int64_t batch, const Digest& digest) {
  // The last batch is filled up with its last sample, so that one plan serves all.
  std::vector<int64_t> order(DivideRoundingUp(data.size(), batch) * batch);
  for (int64_t at = 0; at < std::ssize(order); ++at) order[at] = std::min(at, data.size() - 1);
  BatchReader reader(data);
  std::vector<Tensor> joined;
  for (int64_t begin = 0; begin < data.size(); begin += batch) {
    const IntSpan rest = IntSpan(order).subspan(begin);
    std::vector<Tensor> results = model(reader.Read(rest.first(batch), rest.subspan(batch, batch)));
    if (digest) digest(results);
    if (batch == data.size()) return results;
    joined.resize(results.size());
    for (size_t index = 0; index < results.size(); ++index) {
      if (!HasRows(results[index], batch)) return std::nullopt;
      const Tensor rows = results[index].Rows(0, std::min(batch, data.size() - begin));
      const TensorType all = BatchType(rows.type(), data.size());
      if (begin == 0) joined[index] = Tensor::Uninitialized(all);
      if (joined[index].type() != all) return std::nullopt;
      std::memcpy(joined[index].Rows(begin, rows.shape()[0]).mutable_data(), rows.data(),
                  rows.bytes());
    }
  }
  return joined;
}

// Into the start of each of the axes of `to`, which are no shorter.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the rank.
void CopyInto(const std::byte* from, IntSpan shape, std::byte* to, IntSpan room, int64_t width) {
  if (shape.size() <= 1 || shape.subspan(1) == room.subspan(1)) {
    std::memcpy(to, from, ElementCount(shape) * width);
    return;
  }
  const int64_t from_bytes = ElementCount(shape.subspan(1)) * width;
  const int64_t to_bytes = ElementCount(room.subspan(1)) * width;
  for (int64_t at = 0; at < shape[0]; ++at) {
    CopyInto(from + at * from_bytes, shape.subspan(1), to + at * to_bytes, room.subspan(1), width);
  }
}

// The first of `batches` has the longest texts, and the others' results are padded to its with
// zeros. Nothing if a result has no row for each sample.
std::optional<std::vector<Tensor>> RunByLength(const Evaluator::Trial& model, const Dataset& data,
                                               absl::Span<const Ints> batches,
                                               const Digest& digest) {
  std::vector<Tensor> joined;
  for (const Ints& samples : batches) {
    std::vector<Tensor> results = model(data.Take(samples));
    if (digest) digest(results);
    if (batches.size() == 1) return results;
    joined.resize(results.size());
    for (size_t index = 0; index < results.size(); ++index) {
      const Tensor& result = results[index];
      Tensor& all = joined[index];
      if (!HasRows(result, std::ssize(samples))) return std::nullopt;
      if (!all) all = Tensor::Zeros(BatchType(result.type(), data.size()));
      const IntSpan shape = IntSpan(result.shape()).subspan(1);
      const IntSpan room = IntSpan(all.shape()).subspan(1);
      if (!std::ranges::equal(shape, room, std::less_equal())) return std::nullopt;
      const int64_t width = SizeOf(all.dtype());
      for (int64_t row = 0; row < std::ssize(samples); ++row) {
        CopyInto(result.data() + row * ElementCount(shape) * width, shape,
                 all.mutable_data() + samples[row] * ElementCount(room) * width, room, width);
      }
    }
  }
  return joined;
}

}  // namespace

Evaluator::Trial PrepareRecognised(const Graph& graph, const std::vector<ValueId>& values,
                                   const Evaluator& evaluator) {
  return *evaluator.Recall<Evaluator::Trial>(
      graph, "values " + absl::StrJoin(values, " "), [&](const std::shared_ptr<const Graph>& same) {
        Graph recognised = *same;
        Recognise(recognised, values);
        return std::make_shared<Evaluator::Trial>(evaluator.Prepare(std::move(recognised), values));
      });
}

std::vector<Tensor> RunAll(const Graph& graph, const std::vector<ValueId>& values,
                           const Dataset& data, const Evaluator& evaluator, const Digest& digest) {
  const Graph fed = ForSamplesOf(graph, data);
  const int64_t fixed = FixedBatchOf(fed, NeededInputs(fed, values), data.first_sample());
  const Evaluator::Trial model = PrepareRecognised(fed, values, evaluator);
  std::vector<Ints> batches = data.BatchesByLength();
  if (fixed == 1 && !batches.empty()) {
    for (const Ints& batch : std::exchange(batches, {})) {
      for (const int64_t sample : batch) batches.push_back({sample});
    }
  }
  auto results =
      !batches.empty() && fixed <= 1
          ? RunByLength(model, data, batches, digest)
          : RunInBatches(model, data, fixed == kAnySize ? BatchFor(data) : fixed, digest);
  if (!results && fixed == kAnySize) results = RunInBatches(model, data, data.size(), digest);
  if (results) return *results;
  Refuse("the model takes exactly ", fixed, " samples and there are ", data.size(),
         ", but not every value has a row for each. Choose others with --output.");
}

}  // namespace flatgrad::runtime
