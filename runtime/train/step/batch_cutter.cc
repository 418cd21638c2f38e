#include "runtime/train/step/batch_cutter.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/refusal.h"
#include "runtime/peers/peers.h"

namespace flatgrad::runtime {
namespace {

// Appends `whole` in slices of `most` samples, or for 0 as it is.
void AppendSlices(BatchPart whole, int64_t most, std::vector<BatchPart>& parts) {
  const int64_t size = most > 0 ? most : whole.count;
  for (int64_t done = 0; done < whole.count; done += size) {
    parts.push_back({whole.first + done, std::min(size, whole.count - done)});
  }
}

}  // namespace

void BatchCutter::CheckStep(int64_t samples) const {
  if (!pass_.ties_samples || options_.batch == only_batch() || samples == only_batch()) return;
  Refuse("the model takes exactly ", only_batch(), " samples, and its loss ties them together, ",
         "so it has no value for a batch of ", std::min(options_.batch, samples), ". Give --batch ",
         only_batch(), ", or export the model with a free batch axis.");
}

// How many of these samples may run at once, or 0 for all. Texts go in slices of about equal size.
int64_t BatchCutter::MostAtOnce(const Dataset& data, IntSpan samples) const {
  if (pass_.slice_size > 0 || pass_.tokens.empty() || samples.empty()) return pass_.slice_size;
  const int64_t count = std::ssize(samples);
  const int64_t tokens = data.samples().at(pass_.tokens)->TypeOf(samples).size();
  const int64_t most =
      std::max<int64_t>(pass_.tokens_at_once * count / std::max<int64_t>(tokens, 1), 1);
  return DivideRoundingUp(count, DivideRoundingUp(count, most));
}

void BatchCutter::CutShare(const Dataset& data, IntSpan samples, int rank, bool stands_in,
                           std::vector<BatchPart>& parts) const {
  const int ranks = OrAlone(options_.peers).size();
  parts.clear();
  for (int64_t first = 0; first < std::ssize(samples); first += options_.batch) {
    const int64_t batch = std::min(options_.batch, std::ssize(samples) - first);
    if (pass_.ties_samples) {  // Peers take whole batches in turn.
      if (first / options_.batch % ranks == rank) parts.push_back({first, batch});
      continue;
    }
    const int64_t begin = first + batch * rank / ranks;
    const int64_t count = first + batch * (rank + 1) / ranks - begin;
    AppendSlices({begin, count}, MostAtOnce(data, samples.subspan(begin, count)), parts);
    if (count == 0 && stands_in) parts.push_back({first, 1, /*present=*/false});
  }
}

void BatchCutter::CutBatch(int64_t samples, std::vector<BatchPart>& parts) const {
  parts.clear();
  AppendSlices({0, samples}, pass_.slice_size, parts);
}

// Padding repeats real samples, so that it is finite wherever they are. A loss that ties the
// samples sees the padding, and so gets other samples of the data.
IntSpan BatchCutter::Padded(const Dataset& data, IntSpan samples,
                            std::vector<int64_t>& rows) const {
  if (pass_.slice_size == 0 || samples.empty()) return samples;
  if (data.size() < only_batch()) {
    Refuse("the model takes exactly ", only_batch(), " samples, and its loss ties them together, ",
           "but there are only ", data.size(), ".");
  }
  rows.assign(samples.begin(), samples.end());
  for (uint64_t draw = 0; std::ssize(rows) < only_batch(); ++draw) {
    const auto other = static_cast<int64_t>(RandomBits(samples[0], draw) % data.size());
    if (std::ranges::count(rows, other) == 0) rows.push_back(other);
  }
  while (std::ssize(rows) < pass_.slice_size) rows.push_back(samples[rows.size() % samples.size()]);
  return rows;
}

}  // namespace flatgrad::runtime
