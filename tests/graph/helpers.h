// What the tests of graphs and files share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "base/refusal.h"

namespace flatgrad {

using ::testing::ElementsAre;

// Expects an error whose message holds each of `words`.
inline void ExpectRefusal(const absl::Status& status, const std::vector<std::string>& words) {
  EXPECT_FALSE(status.ok()) << "expected a refusal with: " << words.front();
  for (const std::string& word : words) {
    EXPECT_THAT(std::string(status.message()), ::testing::HasSubstr(word));
  }
}

template <typename T>
T ValueOrFail(absl::StatusOr<T> result) {
  EXPECT_TRUE(result.ok()) << result.status();
  return OrRefuse(std::move(result));
}

inline std::string ContentsOf(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  EXPECT_TRUE(file.is_open()) << path;
  return {std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()};
}

// A new folder that is removed again.
class ScratchFolder {
 public:
  ScratchFolder() : root_(::testing::TempDir() + "flatgrad é XXXXXX") {
    FLATGRAD_CHECK(mkdtemp(root_.data()) != nullptr);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(root_); }

  std::string Path(const std::string& name) const { return root_ + "/" + name; }
  std::string Write(const std::string& name, const std::string& contents) const {
    std::ofstream(Path(name), std::ios::binary) << contents;
    return Path(name);
  }
  std::vector<std::string> List() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(root_)) {
      names.push_back(entry.path().filename());
    }
    return names;
  }

 private:
  std::string root_;
};

}  // namespace flatgrad
