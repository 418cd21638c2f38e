#include "base/control_groups.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/memory.h"

namespace flatgrad {

std::vector<std::string> ControlGroups(absl::string_view controller, const std::string& root) {
  const std::string mount =
      absl::StrCat(root, "/sys/fs/cgroup", controller.empty() ? "" : "/", controller);
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // As in "4:cpu,cpuacct:/docker/1f".
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 || !absl::StartsWith(fields[2], "/") ||
        !absl::StrContains("," + fields[1] + ",", absl::StrCat(",", controller, ","))) {
      continue;
    }
    for (std::string group = fields[2] + '/'; !group.empty();) {
      group.resize(group.rfind('/'));
      folders.push_back(mount + group);
    }
  }
  return folders;
}

std::optional<int64_t> NumberInFile(const std::string& path, absl::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!absl::StartsWith(line, key)) continue;
    char* end = nullptr;
    const int64_t number = std::strtoll(&line[key.size()], &end, 10);
    if (end != &line[key.size()]) return number;
  }
  return std::nullopt;
}

std::optional<int> FindCpuQuota(const std::string& root) {
  constexpr int64_t kNoLimit = std::numeric_limits<int>::max();
  int64_t cores = kNoLimit;
  // A group may run for `quota` microseconds in each `period`. Version 1 writes -1 for no limit.
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, DivideRoundingUp(quota, period));
  };
  for (const std::string& folder : ControlGroups("", root)) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(folder + "/cpu.max") >> quota >> period) limit(quota, period);
  }
  for (const std::string& folder : ControlGroups("cpu", root)) {
    limit(NumberInFile(folder + "/cpu.cfs_quota_us").value_or(0),
          NumberInFile(folder + "/cpu.cfs_period_us").value_or(0));
  }
  return cores == kNoLimit ? std::nullopt : std::optional<int>(cores);
}

}  // namespace flatgrad
