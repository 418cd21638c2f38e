#include "io/data/samples/shards.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace flatgrad::runtime {
namespace {

int64_t SamplesIn(const Shard& shard) { return shard.array.type().shape[0]; }

TensorType SampleType(const Shard& shard) {
  const TensorType& type = shard.array.type();
  return {type.dtype, Shape(type.shape.begin() + 1, type.shape.end())};
}

class Shards : public Samples {
 public:
  Shards(TensorType type, std::vector<Shard> shards, bool resident)
      : Samples(std::move(type)),
        shards_(std::move(shards)),
        sample_bytes_(SampleType(shards_[0]).bytes()),
        resident_(resident) {
    for (const Shard& shard : shards_) starts_.push_back(starts_.back() + SamplesIn(shard));
  }

  void Read(IntSpan samples, std::byte* rows) const override {
    // All are asked for first, so that the disk fetches them side by side and nothing around them.
    if (!resident_) {
      ForEachRun(samples, [](const StoredArray& array, int64_t first, int64_t count) {
        array.PrefetchRows(first, count);
      });
    }
    ForEachRun(samples, [&](const StoredArray& array, int64_t first, int64_t count) {
      array.ReadRows(first, count, rows);
      rows += count * sample_bytes_;
    });
  }
  bool in_memory() const override { return resident_; }
  bool is_joined() const override { return shards_.size() > 1; }

 private:
  // Visits, in order, each stretch of samples that lie side by side in one shard.
  void ForEachRun(IntSpan samples,
                  absl::FunctionRef<void(const StoredArray&, int64_t, int64_t)> visit) const {
    for (int64_t begin = 0, end = 0; begin < std::ssize(samples); begin = end) {
      const size_t index = std::ranges::upper_bound(starts_, samples[begin]) - starts_.begin() - 1;
      do {
        ++end;
      } while (end < std::ssize(samples) && samples[end] == samples[end - 1] + 1 &&
               samples[end] < starts_[index + 1]);
      About(shards_[index].path,
            [&] { visit(shards_[index].array, samples[begin] - starts_[index], end - begin); });
    }
  }

  std::vector<Shard> shards_;
  std::vector<int64_t> starts_ = {0};  // Each shard's first sample, and then the count of all.
  int64_t sample_bytes_;
  bool resident_;
};

// Without leading zeros.
using Numbers = std::vector<std::string>;

struct NumberedInput {
  const std::string* name;
  std::vector<Shard>* shards;
  std::vector<Numbers> numbers;  // For each shard.
};

Numbers NumbersIn(std::string path) {
  std::ranges::replace_if(
      path, [](char letter) { return !absl::ascii_isdigit(letter); }, ' ');
  Numbers numbers = absl::StrSplit(path, ' ', absl::SkipEmpty());
  for (std::string& number : numbers) number.erase(0, number.find_first_not_of('0'));
  return numbers;
}

std::string NameWithoutDigits(const std::string& path) {
  std::string name = std::filesystem::path(path).stem();
  std::erase_if(name, absl::ascii_isdigit);
  return name;
}

// The numbers that tell the shards' paths apart: 3 in "v2/x-003-of-128.npy". Nothing unless the
// files' names differ in digits alone.
std::vector<Numbers> NumberShards(absl::Span<const Shard> shards) {
  const std::string name = NameWithoutDigits(shards[0].path);
  std::vector<Numbers> all;
  for (const Shard& shard : shards) {
    all.push_back(NumbersIn(shard.path));
    if (shard.array.type().shape.empty() || all.back().size() != all[0].size() ||
        NameWithoutDigits(shard.path) != name) {
      return {};
    }
  }
  for (auto at = std::ssize(all[0]); at-- > 0;) {
    if (std::ranges::any_of(all, [&](const Numbers& each) { return each[at] != all[0][at]; })) {
      continue;
    }
    for (Numbers& each : all) each.erase(each.begin() + at);
  }
  return all[0].empty() ? std::vector<Numbers>() : all;
}

int64_t SamplesIn(const NumberedInput& input) {
  return std::transform_reduce(input.shards->begin(), input.shards->end(), int64_t{0}, std::plus(),
                               [](const Shard& shard) { return SamplesIn(shard); });
}

// Whether the two are split in ways that have nothing to do with each other.
bool AreCutDifferently(const NumberedInput& first, const NumberedInput& other) {
  const std::set<Numbers> known(first.numbers.begin(), first.numbers.end());
  if (std::ranges::any_of(other.numbers, [&](auto& each) { return known.contains(each); })) {
    return first.shards->size() != other.shards->size() && SamplesIn(first) == SamplesIn(other);
  }
  const auto size = [](const Shard& shard) { return SamplesIn(shard); };
  return !std::ranges::equal(*first.shards, *other.shards, {}, size, size);
}

// Puts the shards of `other` in the order of those of `first`.
void Pair(const NumberedInput& first, const NumberedInput& other) {
  if (AreCutDifferently(first, other)) return;
  const auto refuse_single = [](const Shard& shard, const NumberedInput& lacking) {
    Refuse(shard.path, ": no shard of ", Quoted(*lacking.name),
           " has its number, so its samples would be paired with others. Add the one that is "
           "missing, leave this one out, or number both inputs' shards alike.");
  };
  std::multimap<Numbers, const Shard*> unpaired;
  for (size_t index = 0; index < other.numbers.size(); ++index) {
    unpaired.emplace(other.numbers[index], &(*other.shards)[index]);
  }
  std::vector<Shard> ordered;
  for (size_t index = 0; index < first.numbers.size(); ++index) {
    const auto [found, end] = unpaired.equal_range(first.numbers[index]);
    if (found == end) refuse_single((*first.shards)[index], other);
    ordered.push_back(*found->second);
    unpaired.erase(found);
  }
  if (!unpaired.empty()) refuse_single(*unpaired.begin()->second, first);
  for (size_t index = 0; index < ordered.size(); ++index) {
    const Shard& shard = (*first.shards)[index];
    if (SamplesIn(shard) == SamplesIn(ordered[index])) continue;
    Refuse(shard.path, " has ", SamplesIn(shard), " samples, but ", ordered[index].path, " has ",
           SamplesIn(ordered[index]), ". Shards of one number must hold the same samples.");
  }
  *other.shards = std::move(ordered);
}

}  // namespace

void PairShards(std::map<std::string, std::vector<Shard>>& inputs) {
  std::vector<NumberedInput> numbered;
  for (auto& [name, shards] : inputs) {
    if (std::ranges::any_of(shards, &Shard::was_named)) {
      std::erase_if(shards, std::not_fn(&Shard::was_named));
    }
    NumberedInput input{&name, &shards, NumberShards(shards)};
    if (!input.numbers.empty()) numbered.push_back(std::move(input));
  }
  // An input with as many shards as an earlier one follows that one, and any other the first.
  for (auto input = numbered.begin(); input != numbered.end(); ++input) {
    const auto like = std::ranges::find(numbered.begin(), input, input->numbers.size(),
                                        [](const auto& each) { return each.numbers.size(); });
    if (input != numbered.begin()) Pair(like == input ? numbered[0] : *like, *input);
  }
}

std::shared_ptr<const Samples> JoinShards(std::vector<Shard> shards, int64_t resident_bytes) {
  const Shard& last = shards.back();
  TensorType type = last.array.type();
  if (type.shape.empty()) return SamplesOf(last.Load());
  type.shape[0] = 0;
  for (const Shard& shard : shards) {
    if (shard.array.type().shape.empty() || SampleType(shard) != SampleType(last)) {
      Refuse(shard.path, " holds ", ToString(shard.array.type()), ", but ", last.path, " holds ",
             ToString(last.array.type()),
             ". Shards of one input may differ only in their first axis.");
    }
    type.shape[0] += SamplesIn(shard);
  }
  const bool resident = type.bytes() <= resident_bytes;
  if (resident && shards.size() == 1) return SamplesOf(last.Load());
  for (Shard& shard : shards) {
    if (resident) shard.array = shard.Load();
  }
  return std::make_shared<Shards>(type, std::move(shards), resident);
}

}  // namespace flatgrad::runtime
