// Linux grants memory that it does not have, and kills the process that touches it. So flatgrad
// asks what is free before it takes much. Internal.
#pragma once

#include <cstdint>
#include <new>
#include <optional>
#include <string>

namespace flatgrad {

struct FreeMemory {
  int64_t bytes;
  const char* where;  // "on this machine", for a message.
};

// The least of what the machine and the process's control groups have left, counting swap and what
// file caches would give up. It reads `root`/proc and `root`/sys, and gives nothing without them.
std::optional<FreeMemory> FindFreeMemory(const std::string& root = "");

// Whether `bytes` more would fit, which the caller is about to take. Most calls only count: the
// system is asked again once this thread has taken a share of what was free.
bool HasRoomFor(int64_t bytes);

// A failure to allocate that knows its size.
struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(int64_t needed) : bytes(needed) {}
  int64_t bytes;
};

// "out of memory: ...", with what is needed, if that is known, and what there is.
std::string DescribeShortage(std::optional<int64_t> bytes);

}  // namespace flatgrad
