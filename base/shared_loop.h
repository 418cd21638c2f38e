// How the parts of a loop are handed out to a team's members, and counted back in. Internal.
//
// No cache line is written by all of them. The owner announces a loop in one line that the others
// only read, and each share of the parts has a line of its own, which nobody need reset: it carries
// the number of the loop that it last served.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/memory.h"
#include "base/team.h"

namespace flatgrad::runtime {

// Between what different threads write. Intel's cores fetch cache lines in pairs.
inline constexpr int kApartBytes = 2 * kAlignmentBytes;

// One member's loops, one after another.
class SharedLoop {
 public:
  struct Work {
    Team::Body body;
    std::byte* scratch;
    int64_t scratch_bytes;
  };

  void Reserve(int members);

  // For the owner: offers a loop to `members` seats from `first_seat` on, and no fewer parts.
  void Open(int first_seat, int members, int64_t parts, const Work& work);
  // Runs whatever part nobody has begun, from the owner's share on.
  void Drain(int seat);
  // Calls `pause` until the parts that others have begun are done, and throws the first failure.
  void Close(absl::FunctionRef<void()> pause);

  // For the others: if this seat's share has parts left, runs those and its neighbours'.
  bool Join(int seat);

 private:
  struct alignas(kApartBytes) Share {
    std::atomic<uint64_t> left = 0;  // A loop's number, and the range of claims that is left.
    std::atomic<uint32_t> done = 0;  // Claims, of all loops so far.
  };
  class View;
  class Division;

  bool Run(const Division& loop, int share, bool from_end, int seat);
  void RunFrom(const Division& loop, int own, int patience, int seat);

  // The announcement.
  alignas(kApartBytes) std::atomic<uint64_t> ticket_ = 0;  // Its number and count of shares.
  std::atomic<int64_t> parts_ = 0;
  std::atomic<int> first_seat_ = 0;
  std::atomic<int> members_ = 0;
  std::optional<Work> work_;  // Read only under a claim.

  alignas(kApartBytes) FirstFailure failure_;
  std::vector<Share> shares_;

  // Only the owner's.
  alignas(kApartBytes) std::vector<uint32_t> due_;  // What each share's `done` must come to.
  bool open_ = false;
};

}  // namespace flatgrad::runtime
