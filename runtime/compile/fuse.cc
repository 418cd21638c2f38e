#include "runtime/compile/fuse.h"

#include <algorithm>

#include "base/joined.h"

namespace flatgrad::runtime {
namespace {

// Regions up to this size run as early as they can, so that the arithmetic on a layer's small
// vectors and scalars never stands between a kernel and its epilogue.
constexpr int64_t kMaxEarlyElements = 4096;
// Neighbours that only share an operand are merged from this size, where it has left the L1 cache.
constexpr int64_t kMinSharedElements = 16384;
// Element operations, some 10 us of them. More would wait for a kernel that stays on one thread,
// and keep it from running beside its siblings.
constexpr int64_t kMaxSerialEpilogue = 128 << 10;
// Of each sum. With fewer, a pass of its own costs no more than the sums of each part do, and
// leaves the kernel free to cut its work for many threads.
constexpr int64_t kMinEpilogueTerms = 64;
// A running sum of this size takes each kernel's result as that comes, and does not keep them all.
constexpr int64_t kMinRunningSumElements = int64_t{1} << 20;

void AddCuts(const ops::Traversal& walk, Ints& cuts) {
  int64_t inner = 1;
  for (size_t axis = walk.sizes.size(); axis-- > 1;) cuts.push_back(inner *= walk.sizes[axis]);
}

// The cuts of both, if one iteration space has them all.
std::optional<Ints> JoinCuts(Ints cuts, IntSpan more) {
  cuts.insert(cuts.end(), more.begin(), more.end());
  SortDistinct(cuts);
  for (size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i] % cuts[i - 1] != 0) return std::nullopt;
  }
  return cuts;
}

class Fusion {
 public:
  Fusion(const Program& program, const Liveness& live,
         absl::FunctionRef<int64_t(int)> epilogue_parts)
      : program_(program),
        live_(live),
        epilogue_parts_(epilogue_parts),
        first_node_(program.lines.size()) {}

  std::vector<Group> Run() {
    for (const int line : live_.lines) AddLine(line);
    std::vector<int> order;
    for (int node = 0; node < std::ssize(nodes_); ++node) {
      nodes_[Find(node)].group.members.push_back(nodes_[node].member);
      if (Find(node) == node) order.push_back(node);
    }
    int previous = -1;
    for (const int node : order) {
      Settle(node, previous);
      if (nodes_[node].group.size > kMaxEarlyElements) previous = Find(node);
    }
    std::erase_if(order, [&](int node) { return Find(node) != node; });
    std::ranges::sort(order, {}, [&](int node) { return Position(node); });
    std::vector<Group> groups;
    groups.reserve(order.size());
    for (const int node : order) {
      Group& group = groups.emplace_back(std::move(nodes_[node].group));
      std::erase(group.members, Member{group.kernel_line});
      std::ranges::sort(group.members);
    }
    return groups;
  }

 private:
  // One for each member or kernel, in a union-find forest whose roots stand for groups.
  struct Node {
    Member member;
    int parent;
    int anchor;        // The group runs right after this node, or in its own place.
    bool open = true;  // Nothing outside has read its results, so it may still wait for anything.
    Group group;
  };

  int Find(int node) {
    while (nodes_[node].parent != node)
      node = nodes_[node].parent = nodes_[nodes_[node].parent].parent;
    return node;
  }

  std::pair<int, int> Position(int node) const { return {nodes_[node].anchor, node}; }

  // Calls visit(group, passes) for each group that writes what `member` reads. `passes` says that
  // the value arrives whole and in order, as a register or an epilogue's block does.
  template <typename Visit>
  void ForEachSource(const Member& member, Visit visit) {
    for (const Id operand : OperandsOf(program_, member)) {
      const Program::Value& value = program_.values[operand];
      if (!live_.computed[value.root]) continue;
      const Program::Line& source = program_.lines[value.line];
      const Form form = source.instruction.form;
      const bool passes = form != Form::kReduce && form != Form::kConcat &&
                          value.root == source.first_result && program_.ShowsWholeRoot(operand);
      const size_t writers = form == Form::kConcat ? source.instruction.inputs.size() : 1;
      for (size_t i = 0; i < writers; ++i)
        visit(Find(first_node_[value.line] + static_cast<int>(i)), passes);
    }
  }

  int AddNode(const Member& member) {
    const int node = static_cast<int>(nodes_.size());
    nodes_.push_back({member, node, node});
    return node;
  }

  void AddLine(int line) {
    first_node_[line] = static_cast<int>(nodes_.size());
    const ops::Instruction& instruction = program_.lines[line].instruction;
    if (instruction.form == Form::kPrimitive) {
      ForEachSource({line}, [&](int source, bool) { nodes_[source].open = false; });
      Node& node = nodes_[AddNode({line})];
      node.open = false;
      node.group.kernel_line = line;
      node.group.size = program_.values[program_.lines[line].first_result].type.size();
    } else if (instruction.form == Form::kConcat) {
      Member member{line, 0};
      for (const Id piece : instruction.inputs) {
        AddMember(member);
        ++member.piece;
        member.piece_start += program_.values[piece].type.shape[instruction.ints[0]];
      }
    } else {
      AddMember({line});
    }
  }

  // For members that fit one region. A single one does: its walks cut one shape between its axes.
  Ints CutsOf(absl::Span<const Member> members) const {
    Ints cuts;
    for (const Member& member : members) {
      for (const Id operand : OperandsOf(program_, member))
        AddCuts(ReadAccess(program_, operand).walk, cuts);
      AddCuts(WriteAccess(program_, member).walk, cuts);
    }
    return JoinCuts({}, cuts).value();
  }

  bool Reduces(const Member& member) const {
    return program_.lines[member.line].instruction.form == Form::kReduce;
  }

  bool Adds(const Member& member) const {
    const ops::Instruction& instruction = program_.lines[member.line].instruction;
    return instruction.form == Form::kElement && instruction.element_op() == ops::ElementOp::kAdd;
  }

  // Whether `member` adds the result of a kernel to a large sum, `source`, from before that kernel.
  bool ContinuesSum(const Member& member, int source) {
    bool waits = false;
    if (nodes_[source].group.size < kMinRunningSumElements || !Adds(member) ||
        !Adds(nodes_[source].member)) {
      return waits;
    }
    ForEachSource(member, [&](int other, bool) {
      waits |= other > source && nodes_[other].group.kernel_line >= 0;
    });
    return waits;
  }

  // A member takes in the open regions that feed it. That cannot make a cycle, since nothing else
  // depends on an open region.
  void AddMember(const Member& member) {
    const int node = AddNode(member);
    Group& group = nodes_[node].group;
    group.size = program_.values[OperandsOf(program_, member).front()].type.size();
    group.cuts = CutsOf({member});

    ForEachSource(member, [&](int source, bool passes) {
      nodes_[source].open &= passes && !ContinuesSum(member, source);
    });
    ForEachSource(member, [&](int source, bool) {
      if (source == node || !nodes_[source].open) return;
      if (std::optional<Ints> joined = JoinCuts(group.cuts, nodes_[source].group.cuts)) {
        group.cuts = *std::move(joined);
        nodes_[source].parent = node;
      } else {
        nodes_[source].open = false;
      }
    });
  }

  // Moves a finished region up into the last group that it waits for, if it fits there. So the
  // backward pass of element-wise work joins its forward pass, but a slope that is only used later
  // is never stored.
  void Settle(int node, int previous) {
    const Group& group = nodes_[node].group;
    if (group.kernel_line >= 0) return;
    int last = -1;
    bool all_pass = true;
    for (const Member& member : group.members) {
      ForEachSource(member, [&](int source, bool passes) {
        if (source == node) return;
        if (source != last && (last < 0 || Position(source) > Position(last))) {
          last = source;
          all_pass = true;
        }
        if (source == last) all_pass &= passes;
      });
    }
    if (Recomputes(node) && (last < 0 || !Recomputes(last))) return;
    if (last >= 0 && all_pass && (MergeInto(last, node) || MergeAllButSum(last, node))) return;
    if (group.size <= kMaxEarlyElements) {
      nodes_[node].anchor = last < 0 ? -1 : nodes_[last].anchor;
    } else if (previous >= 0 && (last < 0 || Position(last) < Position(previous)) &&
               SharesOperand(nodes_[previous].group, group)) {
      MergeInto(previous, node);
    }
  }

  bool Recomputes(int node) const {
    return std::ranges::any_of(nodes_[node].group.members, [&](const Member& member) {
      return program_.lines[member.line].recomputes;
    });
  }

  bool SharesOperand(const Group& first, const Group& second) const {
    constexpr size_t kMostCompared = 64;  // Keeps the search linear.
    if (first.kernel_line >= 0 || second.size < kMinSharedElements) return false;
    Ids read;
    for (const Member& member : absl::MakeSpan(first.members).subspan(0, kMostCompared)) {
      for (const Id operand : OperandsOf(program_, member)) {
        if (program_.ShowsWholeRoot(operand)) read.push_back(operand);
      }
    }
    return std::ranges::any_of(second.members, [&](const Member& member) {
      const absl::Span<const Id> operands = OperandsOf(program_, member);
      return std::ranges::find_first_of(operands, read) != operands.end();
    });
  }

  // A kernel hands over rectangles of its result, and each part keeps sums of its own.
  bool FitsEpilogue(int line, const Group& region) const {
    const Shape& shape = program_.values[program_.lines[line].first_result].type.shape;
    const int64_t parts = epilogue_parts_(line);
    if (parts == kTakesAnyRegion) return true;
    if (parts == 0 || shape.empty()) return false;
    if (parts == 1 && std::ssize(region.members) * region.size > kMaxSerialEpilogue) return false;
    if (!region.cuts.empty() && region.cuts != Ints{shape.back()}) return false;
    const int64_t least_terms = parts > 1 ? kMinEpilogueTerms : 0;
    return std::ranges::all_of(region.members, [&](const Member& member) {
      const int64_t sums = program_.values[program_.lines[member.line].first_result].type.size();
      return !Reduces(member) || sums <= region.size / std::max(4 * parts, least_terms);
    });
  }

  bool Absorb(Group& target, const Group& group) const {
    std::optional<Ints> cuts = JoinCuts(target.cuts, group.cuts);
    if (!cuts || target.size != group.size) return false;
    if (target.kernel_line >= 0 && !FitsEpilogue(target.kernel_line, group)) return false;
    target.cuts = *std::move(cuts);
    target.members.insert(target.members.end(), group.members.begin(), group.members.end());
    return true;
  }

  bool MergeInto(int into, int node) {
    if (!Absorb(nodes_[into].group, nodes_[node].group)) return false;
    nodes_[node].parent = into;
    return true;
  }

  // If only its one reduction keeps a region from a kernel, the rest goes there, and what is summed
  // is stored in the place of the kernel's result. Readers of the rest still wait for `node`.
  bool MergeAllButSum(int into, int node) {
    Group& group = nodes_[node].group;
    Group rest = {.size = group.size};
    std::vector<Member> sums;
    for (const Member& member : group.members)
      (Reduces(member) ? sums : rest.members).push_back(member);
    if (nodes_[into].group.kernel_line < 0 || sums.size() != 1 || rest.members.empty())
      return false;
    rest.cuts = CutsOf(rest.members);
    if (!Absorb(nodes_[into].group, rest)) return false;
    group.cuts = CutsOf(sums);
    group.members = std::move(sums);
    return true;
  }

  const Program& program_;
  const Liveness& live_;
  absl::FunctionRef<int64_t(int)> epilogue_parts_;
  std::vector<int> first_node_;  // For each line.
  std::deque<Node> nodes_;
};

}  // namespace

absl::Span<const Id> OperandsOf(const Program& program, const Member& member) {
  const absl::Span<const Id> inputs = program.lines[member.line].instruction.inputs;
  return member.piece < 0 ? inputs : inputs.subspan(member.piece, 1);
}

Access ReadAccess(const Program& program, Id operand) {
  const Program::Value& value = program.values[operand];
  return {value.root, value.offset, ops::Coalesce(value.type.shape, value.strides)};
}

Access WriteAccess(const Program& program, const Member& member) {
  const Program::Line& line = program.lines[member.line];
  const Program::Value& result = program.values[line.first_result];
  // A reduction's result has stride 0 on the axes that it folds.
  const Shape& walked = program.values[OperandsOf(program, member).front()].type.shape;
  const int64_t offset =
      member.piece < 0 ? 0 : member.piece_start * result.strides[line.instruction.ints[0]];
  return {line.first_result, offset, ops::Coalesce(walked, result.strides)};
}

std::vector<Group> Fuse(const Program& program, const Liveness& live,
                        absl::FunctionRef<int64_t(int line)> epilogue_parts) {
  return Fusion(program, live, epilogue_parts).Run();
}

std::vector<Id> ReadOutsideTheirGroups(const Program& program, absl::Span<const Group> groups) {
  std::vector<Id> roots;
  std::vector<const Group*> group_of(program.lines.size());
  for (const Group& group : groups) {
    const auto note_reads = [&](const Member& member) {
      for (const Id operand : OperandsOf(program, member)) {
        const Program::Value& value = program.values[operand];
        if (group_of[value.line] != &group) roots.push_back(value.root);
      }
      group_of[member.line] = &group;
    };
    if (group.kernel_line >= 0) note_reads({group.kernel_line});
    for (const Member& member : group.members) note_reads(member);
  }
  return roots;
}

}  // namespace flatgrad::runtime
