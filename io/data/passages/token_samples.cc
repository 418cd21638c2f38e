#include "io/data/passages/token_samples.h"

#include <bit>

#include "base/memory.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMostLengths = 8;
// Compiling a plan takes about as long as running a transformer on this many tokens.
constexpr int64_t kTokensOfAPlan = 256;

struct Padded {
  std::vector<Passage> passages;
  Ints lengths;
  text::Token padding;
};

enum class Part : uint8_t { kTokens, kMask, kSegments, kLabels };

class PartSamples final : public Samples {
 public:
  PartSamples(std::shared_ptr<const Padded> all, Part part)
      : Samples({kInt64, {std::ssize(all->passages), all->lengths.back()}}),
        all_(std::move(all)),
        part_(part) {}

  TensorType TypeOf(IntSpan samples) const override {
    int64_t longest = 0;
    for (const int64_t sample : samples) {
      longest = std::max(longest, std::ssize(all_->passages[sample].tokens));
    }
    return {kInt64, {std::ssize(samples), *std::ranges::lower_bound(all_->lengths, longest)}};
  }

  bool is_ragged() const override { return true; }

  void Read(IntSpan samples, std::byte* rows) const override {
    const int64_t length = TypeOf(samples).shape[1];
    const int64_t padding = part_ == Part::kTokens   ? all_->padding
                            : part_ == Part::kLabels ? kNoToken
                                                     : 0;
    auto* next = reinterpret_cast<int64_t*>(rows);
    for (const int64_t sample : samples) {
      const auto& [tokens, marks, cut] = all_->passages[sample];
      for (size_t at = 0; at < tokens.size(); ++at) {
        next[at] = part_ == Part::kMask                       ? 1
                   : part_ == Part::kSegments                 ? marks[at]
                   : part_ == Part::kTokens || marks[at] != 0 ? tokens[at]
                                                              : kNoToken;
      }
      std::fill(next + tokens.size(), next + length, padding);
      next += length;
    }
  }

 private:
  const std::shared_ptr<const Padded> all_;
  const Part part_;
};

}  // namespace

Ints PaddedLengths(absl::Span<const Passage> passages) {
  std::map<int64_t, int64_t>
      counts;  // By multiples of 8, and from 64 on by four steps to a doubling.
  int64_t longest = 1;
  for (const Passage& passage : passages) {
    const int64_t size = std::max<int64_t>(std::ssize(passage.tokens), 1);
    const auto step =
        static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(size) / 4, 8));
    ++counts[DivideRoundingUp(size, step) * step];
    longest = std::max(longest, size);
  }
  while (counts.size() > 1) {
    const auto cost = [](auto entry) {
      return entry->second * (std::next(entry)->first - entry->first);
    };
    auto cheapest = counts.begin();
    for (auto entry = cheapest; std::next(entry) != counts.end(); ++entry) {
      if (cost(entry) < cost(cheapest)) cheapest = entry;
    }
    if (counts.size() <= kMostLengths && cost(cheapest) >= kTokensOfAPlan) break;
    std::next(cheapest)->second += cheapest->second;
    counts.erase(cheapest);
  }
  Ints lengths;
  for (const auto& [length, count] : counts) lengths.push_back(std::min(length, longest));
  return lengths;
}

NamedSamples TokenSamples(std::vector<Passage> passages, Ints lengths, text::Token padding,
                          const TextInput& model, const std::string& labels) {
  const auto all =
      std::make_shared<Padded>(Padded{std::move(passages), std::move(lengths), padding});
  NamedSamples samples;
  const auto add = [&](const std::string& name, Part part) {
    if (!name.empty()) samples.emplace(name, std::make_shared<PartSamples>(all, part));
  };
  add(model.tokens, Part::kTokens);
  add(model.mask, Part::kMask);
  if (model.next_token.empty()) add(model.segments, Part::kSegments);
  add(labels, Part::kLabels);
  return samples;
}

}  // namespace flatgrad::runtime
