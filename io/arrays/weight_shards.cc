#include "io/arrays/weight_shards.h"

#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/about.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/paths.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

std::set<std::string> NamesInIndex(const std::string& path) {
  const Json index = ParseBoundedJson(ReadJsonText(path).view);
  const Json& shards = FieldOf(index, "weight_map");
  Require(shards.is_object(), "it is no index of shards, which is JSON with a \"weight_map\".");
  std::set<std::string> names;
  for (const Json& name : shards) {
    Require(name.is_string() && !absl::StrContains(name.get<std::string>(), '/'),
            "it lists a shard that is not a file beside it.");
    names.insert(name);
  }
  return names;
}

// Empty unless the name ends in two numbers of five digits.
std::set<std::string> NamesLike(const fs::path& shard) {
  constexpr size_t kSuffix = std::string_view("-00001-of-00003").size();
  const std::string stem = shard.stem();
  if (stem.size() < kSuffix) return {};
  const std::vector<std::string> words = absl::StrSplit(stem.substr(stem.size() - kSuffix), '-');
  int number = 0;
  int count = 0;
  if (words.size() != 4 || words[2] != "of" || !absl::SimpleAtoi(words[1], &number) ||
      !absl::SimpleAtoi(words[3], &count) || number < 1 || number > count) {
    return {};
  }
  std::set<std::string> names;
  for (number = 1; number <= count; ++number) {
    names.insert(absl::StrFormat("%s-%05d-of-%05d%s", stem.substr(0, stem.size() - kSuffix), number,
                                 count, shard.extension().native()));
  }
  return names;
}

}  // namespace

std::vector<std::string> WeightShards(const std::string& path) {
  if (!IsFile(path)) return {path};
  return About(path, [&] {
    std::vector<std::string> paths;
    for (const std::string& name :
         absl::EndsWith(path, ".index.json") ? NamesInIndex(path) : NamesLike(path)) {
      paths.push_back(fs::path(path).replace_filename(name));
      Require(Exists(paths.back()), "the weights are in shards, and ", Quoted(name),
              " is missing.");
    }
    return paths.empty() ? std::vector{path} : paths;
  });
}

}  // namespace flatgrad
