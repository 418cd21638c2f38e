// The files that flags name: arrays coming in, and results going out.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "flatgrad/graph/graph.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::cli {

// Runs `work`, and puts `path` in front of its refusal.
template <typename Work>
auto About(const std::string& path, Work&& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    throw Refusal{Within(path, refusal.status)};
  }
}

// What some flag's arrays are for.
struct Receivers {
  const char* noun;                 // "input"
  std::vector<std::string> known;   // What NAME in NAME=FILE may be.
  std::vector<std::string> wanted;  // The arrays to read.
  // A nameless array goes to the only one of these that no named array feeds.
  std::vector<std::string> required;
};

struct LoadedArrays {
  NamedTensors arrays;
  std::map<std::string, std::string> paths;  // The file that each came from.
  std::vector<std::string> spare;            // The names of the files' other arrays.
};

// Each of `sources` is FILE, NAME=FILE or NAME=FILE:ARRAY, where the name and the path may hold "="
// and ":" themselves. Of two arrays for one name, the later counts.
LoadedArrays LoadSources(absl::Span<const std::string> sources, const Receivers& receivers);

// Refuses now what writing `path` would refuse later, a full disk aside. It changes nothing.
void CheckWritable(const std::string& path);
// The same for a whole graph, which only .fg and its JSON form can hold.
void CheckGraphWritable(const std::string& path);

// Saves the results, or prints them in the order of `names` if `path` is empty.
void Deliver(const NamedTensors& results, absl::Span<const std::string> names,
             const std::string& path);

}  // namespace flatgrad::cli
