// Gives the arrays in users' files to those whom they are for. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/arrays/stored_array.h"
#include "io/data/samples/sources.h"

namespace flatgrad::runtime {

// What some flag's arrays are for.
struct Receivers {
  const char* noun;                 // "input"
  std::vector<std::string> known;   // What NAME in NAME=FILE may be.
  std::vector<std::string> wanted;  // The arrays to read.
  // A nameless array goes to the only one of these that no named array feeds.
  std::vector<std::string> required;
  // Whether, where several could take it, its file's or folder's name may say which:
  // "labels-003.npy" and "labels/003.npy" are for "labels".
  bool goes_by_path = false;
  bool wants_all = false;  // Whether named arrays are read even if they are not `wanted`.
};

struct Shard {
  std::string path;
  StoredArray array;
  bool was_named = false;  // As NAME=FILE.

  Tensor Load() const {
    return About(path, [&] { return array.Load(); });
  }
};

struct FoundArrays {
  std::map<std::string, std::vector<Shard>> shards;  // In the order of the sources.
  std::vector<std::string> spare;                    // The names of the files' other arrays.
};

FoundArrays FindArrays(absl::Span<const Source> sources, const Receivers& receivers);

struct LoadedArrays {
  NamedTensors arrays;
  std::map<std::string, std::string> paths;  // The file that each came from.
  std::vector<std::string> spare;
};

// Of two arrays for one name, the later counts.
LoadedArrays KeepLast(const FoundArrays& found);

// All the above for `texts` (sources.h) that must name files of arrays.
LoadedArrays LoadSources(absl::Span<const std::string> texts, const Receivers& receivers);

}  // namespace flatgrad::runtime
