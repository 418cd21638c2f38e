#include "runtime/train/data/inference.h"

#include <cstring>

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

}  // namespace

std::vector<Tensor> RunAll(const Graph& graph, std::vector<ValueId> values, const Dataset& data,
                           const Evaluator& evaluator, const Digest& digest) {
  Graph recognised = ForSamplesOf(graph, data);
  Recognise(recognised, values);
  const int64_t fixed =
      FixedBatchOf(recognised, NeededInputs(recognised, values), data.first_sample());
  const Evaluator::Trial model = evaluator.Prepare(std::move(recognised), std::move(values));
  auto results = RunInBatches(model, data, fixed == kAnySize ? BatchFor(data) : fixed, digest);
  if (!results && fixed == kAnySize) results = RunInBatches(model, data, data.size(), digest);
  if (results) return *results;
  Refuse("the model takes exactly ", fixed, " samples and there are ", data.size(),
         ", but not every value has a row for each. Choose others with --output.");
}

}  // namespace flatgrad::runtime
