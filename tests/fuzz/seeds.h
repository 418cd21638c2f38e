// Lets the tests hand the files that they make to the fuzzers, as their first inputs.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace flatgrad::testing {

// Null, except under `./dev fuzz`.
inline const char* SeedFolder() { return std::getenv("FLATGRAD_FUZZ_SEEDS"); }

// Of the files with one `likeness`, which by default is their content, only the last is kept.
inline void KeepSeed(const char* target, absl::string_view bytes, absl::string_view likeness = "") {
  if (SeedFolder() == nullptr) return;
  if (likeness.empty()) likeness = bytes;
  const std::filesystem::path folder = std::filesystem::path(SeedFolder()) / target;
  std::filesystem::create_directories(folder);
  const size_t name = std::hash<std::string_view>()({likeness.data(), likeness.size()});
  std::ofstream(folder / absl::StrCat(absl::Hex(name)), std::ios::binary) << bytes;
}

}  // namespace flatgrad::testing
