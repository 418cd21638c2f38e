#include "runtime/execute/flow/var_patch.h"

#include <algorithm>
#include <cstring>

namespace flatgrad::runtime {
namespace {

// A cache line, so that a column of a matrix is a small part of it too.
constexpr int64_t kBlockBytes = 64;
// Equal stretches are skipped this much at a time, at which memcmp runs at its full speed.
constexpr int64_t kStretchBytes = 2048;
// The tape's own entry for an iteration is not much smaller than a lesser array.
constexpr int64_t kLeastBytes = 2048;

struct Change {
  int64_t offset;
  std::byte bytes[kBlockBytes];
};

}  // namespace

Var ChangesBetween(VarPool& pool, const Var& older, const Var& newer,
                   std::vector<int64_t>& blocks) {
  const int64_t bytes = older.type().byte_count;
  if (bytes < kLeastBytes || &older.type() != &newer.type() || !older.OwnsElements()) return {};
  const auto differs = [&](int64_t start, int64_t count) {
    return std::memcmp(older.data() + start, newer.data() + start,
                       std::min(count, bytes - start)) != 0;
  };
  blocks.clear();
  for (int64_t stretch = 0; stretch < bytes; stretch += kStretchBytes) {
    if (!differs(stretch, kStretchBytes)) continue;
    for (int64_t at = stretch; at < std::min(stretch + kStretchBytes, bytes); at += kBlockBytes) {
      if (differs(at, kBlockBytes)) blocks.push_back(at);
    }
    if (std::ssize(blocks) * kBlockBytes > bytes / 4) return {};
  }
  Var changes = pool.Uninitialized(pool.Intern({kUInt8, {std::ssize(blocks), sizeof(Change)}}));
  auto* change = reinterpret_cast<Change*>(changes.data());
  for (const int64_t offset : blocks) {
    change->offset = offset;
    std::copy_n(older.data() + offset, std::min(kBlockBytes, bytes - offset), change++->bytes);
  }
  return changes;
}

Var Patched(VarPool& pool, Var newer, const Var& changes) {
  const int64_t bytes = newer.type().byte_count;
  if (!newer.IsAlone()) {
    Var copy = pool.Uninitialized(newer.type());
    std::copy_n(newer.data(), bytes, copy.data());
    newer = std::move(copy);
  }
  const auto* first = reinterpret_cast<const Change*>(changes.data());
  for (const Change& change : absl::MakeConstSpan(first, changes.type().shape[0])) {
    std::copy_n(change.bytes, std::min(kBlockBytes, bytes - change.offset),
                newer.data() + change.offset);
  }
  return newer;
}

}  // namespace flatgrad::runtime
