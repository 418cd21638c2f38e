#include "io/files/paths.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/strings/match.h"

namespace flatgrad {

namespace fs = std::filesystem;

bool Exists(const std::string& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool IsFile(const std::string& path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

bool IsFolder(const std::string& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

std::string Absolute(const std::string& path) {
  std::error_code error;
  return fs::absolute(path, error);
}

bool HasExtension(absl::string_view path, std::initializer_list<absl::string_view> extensions) {
  return std::ranges::any_of(extensions,
                             [&](auto end) { return absl::EndsWithIgnoreCase(path, end); });
}

std::vector<std::string> NamesInside(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    names.push_back(at->path().filename());
  }
  return names;
}

void SortNaturally(std::vector<std::string>& names) {
  std::ranges::sort(names, [](auto& a, auto& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
}

}  // namespace flatgrad
