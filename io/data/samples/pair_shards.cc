// PairShards, of shards.h.
#include <algorithm>
#include <filesystem>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "io/data/samples/shards.h"

namespace flatgrad::runtime {
namespace {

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

int64_t SamplesIn(const Shard& shard) { return shard.array.type().shape[0]; }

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

}  // namespace flatgrad::runtime
