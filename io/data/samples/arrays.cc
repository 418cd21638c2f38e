#include "io/data/samples/arrays.h"

#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "base/wording.h"
#include "io/arrays/array_file.h"

namespace flatgrad::runtime {
namespace {

constexpr char kUnnamedByNumPy[] = "arr_0";  // What numpy.savez calls an array with no keyword.

// The array that the source picks, or the one of its name, or the only one.
StoredArray OpenOne(const Source& source) {
  const std::string& wanted = source.array.empty() ? source.name : source.array;
  std::vector<std::string> held;
  StoredArrays arrays = OpenArrays(source.bytes, [&](absl::string_view name) {
    held.emplace_back(name);
    return name == wanted;
  });
  if (arrays.empty() && held.size() == 1 && source.array.empty()) {
    arrays = OpenArrays(source.bytes, [](absl::string_view) { return true; });
  }
  Require(!arrays.empty(), "it holds no array named ", Quoted(wanted), held.empty() ? "" : ", but ",
          QuotedList(held), ". Choose one as NAME=FILE:ARRAY.");
  return arrays.begin()->second;
}

// The wanted arrays, with a nameless one as "".
StoredArrays OpenWanted(const InputFile& file, const std::set<std::string, std::less<>>& wanted,
                        bool wants_all, std::vector<std::string>& spare) {
  const size_t spare_before = spare.size();
  StoredArrays arrays = OpenArrays(file, [&](absl::string_view name) {
    const bool is_wanted = wanted.contains(name) || (wants_all && name != kUnnamedByNumPy);
    if (!is_wanted && !name.empty()) spare.emplace_back(name);
    return is_wanted;
  });
  if (arrays.empty() && spare.size() == spare_before + 1 && spare.back() == kUnnamedByNumPy) {
    spare.pop_back();
    const auto all = [](absl::string_view) { return true; };
    return {{"", OpenArrays(file, all).begin()->second}};
  }
  return arrays;
}

// Whether `text` holds `word` with no letter on either side.
bool HoldsWord(absl::string_view text, absl::string_view word) {
  for (size_t at = text.find(word); at != absl::string_view::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || !absl::ascii_isalpha(text[at - 1])) &&
        (end == text.size() || !absl::ascii_isalpha(text[end]))) {
      return true;
    }
  }
  return false;
}

// The longest of `names` that the file's name holds, or else its folder's; or "".
std::string NameInPath(const std::filesystem::path& path, absl::Span<const std::string> names) {
  std::string best;
  for (const std::filesystem::path& part : {path.stem(), path.parent_path().filename()}) {
    for (const std::string& name : names) {
      if (name.size() > best.size() && HoldsWord(part.native(), name)) best = name;
    }
    if (!best.empty()) break;
  }
  return best;
}

void PlaceNameless(std::vector<Shard> nameless, const Receivers& receivers, FoundArrays& found) {
  std::vector<std::string> open =
      receivers.required.empty() ? receivers.wanted : receivers.required;
  const auto close_fed = [&] {
    std::erase_if(open, [&](const std::string& name) { return found.shards.contains(name); });
  };
  close_fed();
  const bool has_choice = receivers.goes_by_path && open.size() > 1;
  std::erase_if(nameless, [&](const Shard& shard) {
    const std::string name = has_choice ? NameInPath(shard.path, open) : "";
    if (!name.empty()) found.shards[name].push_back(shard);
    return !name.empty();
  });
  if (nameless.empty()) return;
  close_fed();
  About(nameless.front().path, [&] {
    Require(!open.empty(), "its array has no name, and no ", receivers.noun,
            " is left to take it.");
    Require(open.size() == 1, "its array has no name, and could be for any ", receivers.noun,
            " of ", QuotedList(open), ". Say which, as NAME=FILE.");
  });
  found.shards[open.front()] = std::move(nameless);
}

}  // namespace

FoundArrays FindArrays(absl::Span<const Source> sources, const Receivers& receivers) {
  const std::set<std::string, std::less<>> wanted(receivers.wanted.begin(), receivers.wanted.end());
  FoundArrays found;
  std::vector<Shard> nameless;
  for (const Source& source : sources) {
    About(source.path, [&] {
      if (!source.name.empty()) {
        const Shard shard{source.path, OpenOne(source), /*was_named=*/true};
        if (wanted.contains(source.name)) found.shards[source.name].push_back(shard);
        return;
      }
      for (const auto& [name, array] :
           OpenWanted(source.bytes, wanted, receivers.wants_all, found.spare)) {
        (name.empty() ? nameless : found.shards[name]).push_back({source.path, array});
      }
    });
  }
  if (!wanted.empty()) PlaceNameless(std::move(nameless), receivers, found);
  return found;
}

LoadedArrays KeepLast(const FoundArrays& found) {
  LoadedArrays loaded{.spare = found.spare};
  for (const auto& [name, shards] : found.shards) {
    loaded.arrays[name] = shards.back().Load();
    loaded.paths[name] = shards.back().path;
  }
  return loaded;
}

LoadedArrays LoadSources(absl::Span<const std::string> texts, const Receivers& receivers) {
  const Sources sources = FindSources(texts, receivers.known, receivers.noun);
  if (sources.only_arrays()) return KeepLast(FindArrays(sources.arrays, receivers));
  const Source& other = sources.tables.empty() ? sources.pictures[0] : sources.tables[0];
  About(other.path, [&] { OpenArrays(InputFile::Open(other.path), [](auto) { return false; }); });
  Refuse(other.path, ": it is not named like a file of arrays.");
}

}  // namespace flatgrad::runtime
