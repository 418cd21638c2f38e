// The limits that a container puts on this process. Internal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace flatgrad {

// The folders of the process's group and of all above it, any of which may set a limit. In a
// container only the last is there. `controller` is one of version 1, such as "memory", or empty
// for version 2. It reads `root`/proc, and the folders are under `root`/sys.
std::vector<std::string> ControlGroups(absl::string_view controller, const std::string& root);

// The number after `key` at the start of a line of a file in /proc or /sys. A word there, such as
// "max", is no number.
std::optional<int64_t> NumberInFile(const std::string& path, absl::string_view key = "");

// How many cores' worth of time the process may use, rounded up, if that is limited.
std::optional<int> FindCpuQuota(const std::string& root = "");

}  // namespace flatgrad
