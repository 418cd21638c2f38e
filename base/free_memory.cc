#include "base/free_memory.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/control_groups.h"

namespace flatgrad {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;
// A look takes 0.1 ms, and touching this much new memory a thousand times as long.
constexpr int64_t kMostBetweenLooks = 256 * kMiB;
constexpr int64_t kLeastBetweenLooks = 4 * kMiB;

thread_local int64_t bytes_until_look = 4 * kLeastBetweenLooks;

// Where each version of control groups keeps its figures.
struct GroupFiles {
  const char* controller;
  const char* limit;
  const char* anonymous;  // In memory.stat, as is the next.
  const char* shared;
};
constexpr GroupFiles kGroupFiles[] = {
    {"", "/memory.max", "anon ", "shmem "},
    {"memory", "/memory.limit_in_bytes", "total_rss ", "total_shmem "}};

std::optional<int64_t> LeftInGroup(const GroupFiles& files, const std::string& folder,
                                   int64_t swap) {
  constexpr int64_t kNoLimit = int64_t{1} << 62;  // Version 1 writes a larger number for none.
  const int64_t limit = NumberInFile(folder + files.limit).value_or(kNoLimit);
  if (limit >= kNoLimit) return std::nullopt;
  const std::string stat = folder + "/memory.stat";
  return limit + std::min(swap, NumberInFile(folder + "/memory.swap.max").value_or(swap)) -
         NumberInFile(stat, files.anonymous).value_or(0) -
         NumberInFile(stat, files.shared).value_or(0);
}

std::string InMiB(int64_t bytes) {
  return absl::StrCat(std::max<int64_t>(bytes, 0) / kMiB, " MiB");
}

}  // namespace

std::optional<FreeMemory> FindFreeMemory(const std::string& root) {
  const std::optional<int64_t> available = NumberInFile(root + "/proc/meminfo", "MemAvailable:");
  if (!available) return std::nullopt;
  const int64_t swap = NumberInFile(root + "/proc/meminfo", "SwapFree:").value_or(0) * kKiB;
  FreeMemory least{*available * kKiB + swap, "on this machine"};
  for (const GroupFiles& files : kGroupFiles) {
    for (const std::string& folder : ControlGroups(files.controller, root)) {
      const std::optional<int64_t> left = LeftInGroup(files, folder, swap);
      if (left && *left < least.bytes) least = {*left, "in this process's control group"};
    }
  }
  return least;
}

bool HasRoomFor(int64_t bytes) {
  if (bytes <= bytes_until_look) {
    bytes_until_look -= bytes;
    return true;
  }
  bytes_until_look = kLeastBetweenLooks;  // Looking allocates too, as does a refusal.
  const std::optional<FreeMemory> free = FindFreeMemory();
  const int64_t left = free ? free->bytes - bytes : std::numeric_limits<int64_t>::max();
  // Other threads take their shares meanwhile.
  bytes_until_look = std::clamp(left / 16, kLeastBetweenLooks, kMostBetweenLooks);
  return left >= 2 * kLeastBetweenLooks;
}

std::string DescribeShortage(std::optional<int64_t> bytes) {
  std::string text = "out of memory: more is needed";
  if (bytes) {
    text = absl::StrCat("out of memory: ", *bytes, " more bytes",
                        *bytes < kMiB ? "" : absl::StrCat(" (", InMiB(*bytes), ")"), " are needed");
  }
  // By now the stack is unwound, so only the peaks tell what was held.
  if (const std::optional<int64_t> cap = NumberInFile("/proc/self/limits", "Max address space")) {
    absl::StrAppend(&text, ". The process has mapped up to ",
                    InMiB(NumberInFile("/proc/self/status", "VmPeak:").value_or(0) * kKiB),
                    ", and `ulimit -v` allows ", InMiB(*cap), ".");
  } else if (const std::optional<FreeMemory> free = FindFreeMemory()) {
    absl::StrAppend(&text, ". The process has held up to ",
                    InMiB(NumberInFile("/proc/self/status", "VmHWM:").value_or(0) * kKiB), ", and ",
                    InMiB(free->bytes), " are free ", free->where, ".");
  }
  return text;
}

}  // namespace flatgrad
