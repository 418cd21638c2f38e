// Gathers lines into the groups that become steps. Internal.
//
// Element-wise lines and reductions meet in a region when they walk the same number of elements and
// pass values in the same order, whatever reshapes lie between them. A region whose last operand to
// arrive is a kernel's result becomes that kernel's epilogue.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "ops/primitives/strides.h"
#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// A line in a region. A concatenation is one member for each piece, which stores it in its place.
struct Member {
  int line;
  int piece = -1;
  int64_t piece_start = 0;  // Along the joined axis.

  auto operator<=>(const Member&) const = default;
};

struct Group {
  int kernel_line = -1;
  std::vector<Member> members;  // In order.
  int64_t size = 0;             // Elements in the iteration space.
  Ints cuts;  // Ascending, each dividing the next: the sizes of inner blocks that some walk needs.
};

// How a member walks over memory.
struct Access {
  Id root;
  int64_t offset;
  ops::Traversal walk;

  bool IsInOrder() const { return offset == 0 && (walk.sizes.empty() || walk.strides == Ints{1}); }
};
absl::Span<const Id> OperandsOf(const Program& program, const Member& member);
Access ReadAccess(const Program& program, Id operand);
Access WriteAccess(const Program& program, const Member& member);

inline constexpr int64_t kTakesAnyRegion = -1;

// `epilogue_parts` is 0 for a primitive that takes no epilogue, kTakesAnyRegion, or else the number
// of rectangles in which it hands its result to one. Groups come in an order in which they can run.
std::vector<Group> Fuse(const Program& program, const Liveness& live,
                        absl::FunctionRef<int64_t(int line)> epilogue_parts);

// The dense values that some group reads and does not make itself. A value may come more than once.
std::vector<Id> ReadOutsideTheirGroups(const Program& program, absl::Span<const Group> groups);

}  // namespace flatgrad::runtime
