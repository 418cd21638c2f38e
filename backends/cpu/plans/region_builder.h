// Turns a group of lines into a region: loads, vector ops and stores over a few registers.
// Internal.
#pragma once

#include <vector>

#include "backends/cpu/lowering/kernel.h"
#include "backends/cpu/plans/region.h"
#include "runtime/compile/fuse.h"

namespace flatgrad::cpu {

using runtime::Access;
using runtime::Group;
using runtime::Member;

struct BuiltRegion {
  struct Binding {
    Id root;
    int64_t offset;  // In elements.
    bool written;
  };

  Region region;
  std::vector<Binding> bindings;  // For each port.
  // Pairs of a written and a read value such that the first may overwrite the second.
  std::vector<std::pair<Id, Id>> in_place;
};

// `stored` says which dense values are read outside their group. For an epilogue, `parts` is the
// kernel's count of them; otherwise it is 0, and the region chooses its own.
BuiltRegion BuildRegion(const Program& program, const Group& group, const std::vector<bool>& stored,
                        int64_t parts);

}  // namespace flatgrad::cpu
