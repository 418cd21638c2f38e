#include "backends/cpu/plans/region_builder.h"

#include <algorithm>
#include <cstring>

#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using kernels::ElementOp;
using Op = Region::Op;
constexpr int kNone = -1;

// Nanoseconds for one element in L1, to within a factor of two or so.
double ElementCost(const ops::Instruction& instruction, DType dtype) {
  using enum ElementOp;
  const double plain = 0.015 * SizeOf(dtype);
  if (instruction.form != Form::kElement) return plain;
  const ElementOp op = instruction.element_op();
  if ((op >= kExp && op <= kCos && dtype == kFloat32) || (op >= kDivide && op <= kTruncateMod)) {
    return IsFloat(dtype) ? 0.4 : 3;
  }
  return (op >= kExp && op <= kAtanh) || op == kPow || op == kAtan2 ? 10 : plain;
}

// Until registers are assigned, an op names its operands by the ops that define them.
class RegionBuilder {
 public:
  RegionBuilder(const Program& program, const Group& group, const std::vector<bool>& stored)
      : program_(program), group_(group), stored_(stored), region_(built_.region) {
    Ints cuts = group.cuts;
    if (group.kernel_line >= 0) {
      cuts = {program.values[program.lines[group.kernel_line].first_result].type.shape.back()};
    } else if (cuts.empty()) {
      cuts = {group.size};
    }
    cuts.push_back(group.size);
    for (size_t i = cuts.size(); i-- > 0;)
      region_.sizes.push_back(cuts[i] / (i > 0 ? cuts[i - 1] : 1));
  }

  BuiltRegion Build(int64_t parts) && {
    for (const Member& member : group_.members) Add(member);
    const std::vector<int> last_use = LastUses();
    FindInPlace(last_use);
    AssignRegisters(last_use);
    ChooseTiling(region_, std::move(strides_), parts);
    return std::move(built_);
  }

 private:
  // The access's strides on the region's axes, which are at least as fine as its own.
  Ints StridesOf(const ops::Traversal& walk) const {
    Ints strides(region_.sizes.size());
    size_t entry = walk.sizes.size();
    int64_t left = 1;
    int64_t stride = 0;
    for (size_t axis = strides.size(); axis-- > 0;) {
      if (region_.sizes[axis] == 1) continue;
      if (left == 1) {
        left = walk.sizes[--entry];
        stride = walk.strides[entry];
      }
      strides[axis] = stride;
      stride *= region_.sizes[axis];
      left /= region_.sizes[axis];
    }
    return strides;
  }

  int AddPort(const Access& access, bool written) {
    const int bytes = SizeOf(program_.values[access.root].type.dtype);
    region_.ports.push_back({.element_bytes = bytes, .copy = kernels::FindCopyLoop(bytes)});
    strides_.push_back(StridesOf(access.walk));
    built_.bindings.push_back({access.root, access.offset, written});
    in_order_.push_back(access.IsInOrder() &&
                        program_.values[access.root].type.size() == group_.size);
    return static_cast<int>(region_.ports.size()) - 1;
  }

  int AddOp(Op::Kind kind, DType dtype, int port) {
    region_.ops.push_back(
        {kind, static_cast<uint8_t>(SizeOf(dtype)), kNone, kNone, kNone, kNone, port});
    return static_cast<int>(region_.ops.size()) - 1;
  }

  int AddSplat(const std::byte* element, DType dtype) {
    const int bytes = SizeOf(dtype);
    const int64_t columns =
        std::min(kMaxTileColumns, RoundUp(group_.size, kernels::ColumnMultiple()));
    const size_t offset = region_.splats.size();
    region_.splats.resize(offset + RoundUp(columns * bytes, sizeof(double)));
    for (int64_t i = 0; i < columns; ++i)
      std::memcpy(&region_.splats[offset + i * bytes], element, bytes);
    return AddOp(Op::kSplat, dtype, static_cast<int>(offset));
  }

  int Operand(Id id) {
    const Program::Value& value = program_.values[id];
    if (program_.ShowsWholeRoot(id)) id = value.root;
    const auto [entry, added] = defined_.try_emplace(id);
    if (!added) return entry->second;
    const Access access = runtime::ReadAccess(program_, id);
    if (program_.FormOf(id) == Form::kConstant &&
        (access.walk.sizes.empty() || access.walk.strides == Ints{0})) {
      const Tensor& constant = program_.ConstantOf(id);
      return entry->second = AddSplat(constant.data() + value.offset * SizeOf(constant.dtype()),
                                      constant.dtype());
    }
    return entry->second = AddOp(Op::kLoad, value.type.dtype, AddPort(access, false));
  }

  int AddCompute(kernels::ElementLoop loop, DType dtype, absl::Span<const int> operands,
                 int origin) {
    const int index = AddOp(Op::kCompute, dtype, kNone);
    Op& op = region_.ops[index];
    op.loop = loop;
    op.origin = origin;
    op.a = operands[0];
    op.b = operands[operands.size() > 1 ? 1 : 0];
    op.c = operands.back();
    return index;
  }

  int AddCopy(int operand, DType dtype, int origin) {
    return AddCompute(kernels::FindCastLoop(dtype, dtype), dtype, {operand}, origin);
  }

  void AddReduction(const Member& member, int operand, const TensorType& type) {
    const Program::Line& line = program_.lines[member.line];
    // A register that shows a scalar holds one row only, and a reduction reads them all.
    const Op& source = region_.ops[operand];
    if (source.kind == Op::kSplat ||
        (source.kind == Op::kLoad && std::ranges::count(strides_[source.port], 0) >= 2)) {
      operand = AddCopy(operand, type.dtype, line.origin);
    }
    const int port = AddPort(WriteAccess(program_, member), true);
    Op& op = region_.ops[AddOp(Op::kReduce, type.dtype, port)];
    op.a = op.b = op.c = operand;
    op.out = static_cast<int>(region_.reductions.size());
    region_.reductions.push_back(
        {kernels::FindReduceLoops(line.instruction.reduce_op(), type.dtype), port, type.size()});
  }

  void Add(const Member& member) {
    const Program::Line& line = program_.lines[member.line];
    const ops::Instruction& instruction = line.instruction;
    const TensorType& type = program_.values[line.first_result].type;
    const DType from = program_.values[OperandsOf(program_, member).back()].type.dtype;
    absl::InlinedVector<int, 3> operands;
    for (const Id operand : OperandsOf(program_, member)) operands.push_back(Operand(operand));
    region_.cost_ns += ElementCost(instruction, from) * static_cast<double>(group_.size) + 4;
    if (instruction.form == Form::kReduce) return AddReduction(member, operands[0], type);

    int index = operands[0];
    if (instruction.form != Form::kConcat) {
      const kernels::ElementLoop loop =
          instruction.form == Form::kCast
              ? kernels::FindCastLoop(from, type.dtype)
              : kernels::FindElementLoop(instruction.element_op(), from);
      FLATGRAD_CHECK(loop != nullptr);
      index = AddCompute(loop, type.dtype, operands, line.origin);
      defined_[line.first_result] = index;
      if (!stored_[line.first_result]) return;
    } else if (region_.ops[index].kind != Op::kCompute || region_.ops[index].port != kNone) {
      index = AddCopy(index, type.dtype, line.origin);
    }
    region_.ops[index].port = AddPort(WriteAccess(program_, member), true);
  }

  std::vector<int> LastUses() const {
    std::vector<int> last_use(region_.ops.size());
    for (int index = 0; index < std::ssize(region_.ops); ++index) {
      const Op& op = region_.ops[index];
      last_use[index] = index;
      if (op.a != kNone) last_use[op.a] = last_use[op.b] = last_use[op.c] = index;
    }
    return last_use;
  }

  // A result may overwrite an operand that is read through one port, in order, and no later.
  void FindInPlace(const std::vector<int>& last_use) {
    absl::flat_hash_map<Id, int> ports_of;
    for (const BuiltRegion::Binding& binding : built_.bindings) ++ports_of[binding.root];
    std::vector<Id> spent[sizeof(double) + 1];  // By the size of their elements.
    for (int index = 0; index < std::ssize(region_.ops); ++index) {
      const Op& op = region_.ops[index];
      if (op.a == kNone) continue;
      for (const int operand : {op.a, op.b, op.c}) {
        const Op& load = region_.ops[operand];
        if (load.kind != Op::kLoad || last_use[operand] != index || !in_order_[load.port]) continue;
        const Id root = built_.bindings[load.port].root;
        const bool fixed = program_.values[root].constant || program_.FormOf(root) == Form::kInput;
        if (!fixed && ports_of[root]++ == 1) spent[load.element_bytes].push_back(root);
      }
      if (op.kind != Op::kCompute || op.port == kNone || !in_order_[op.port]) continue;
      // The operand that was computed last is the likeliest to have no other reader.
      std::vector<Id>& candidates = spent[op.element_bytes];
      const size_t recent = std::min<size_t>(candidates.size(), 4);
      const auto chosen =
          std::max_element(candidates.end() - static_cast<ptrdiff_t>(recent), candidates.end());
      if (chosen == candidates.end()) continue;
      built_.in_place.emplace_back(built_.bindings[op.port].root, *chosen);
      candidates.erase(chosen);
    }
  }

  void AssignRegisters(const std::vector<int>& last_use) {
    std::vector<int> free;
    for (int index = 0; index < std::ssize(region_.ops); ++index) {
      Op& op = region_.ops[index];
      // A loop may overwrite operands of its own width only.
      absl::InlinedVector<int, 4> free_after;
      if (op.a != kNone) {
        const int operands[] = {op.a, op.b, op.c};
        for (int i = 0; i < 3; ++i) {
          if (last_use[operands[i]] != index || std::count(operands, operands + i, operands[i]) > 0)
            continue;
          const Op& source = region_.ops[operands[i]];
          // Nor one that shows a single row, which later rows still read.
          const bool whole =
              source.kind == Op::kCompute && source.element_bytes == op.element_bytes;
          whole ? free.push_back(source.out) : free_after.push_back(source.out);
        }
        op.a = region_.ops[op.a].out;
        op.b = region_.ops[op.b].out;
        op.c = region_.ops[op.c].out;
      }
      if (op.kind != Op::kReduce) {
        if (free.empty()) free.push_back(region_.registers++);
        op.out = free.back();
        free.pop_back();
        if (last_use[index] == index) free_after.push_back(op.out);
      }
      free.insert(free.end(), free_after.begin(), free_after.end());
    }
  }

  const Program& program_;
  const Group& group_;
  const std::vector<bool>& stored_;
  BuiltRegion built_;
  Region& region_;
  std::vector<Ints> strides_;   // For each port.
  std::vector<bool> in_order_;  // For each port: it walks all of its tensor, in order.
  absl::flat_hash_map<Id, int> defined_;
};

}  // namespace

BuiltRegion BuildRegion(const Program& program, const Group& group, const std::vector<bool>& stored,
                        int64_t parts) {
  return RegionBuilder(program, group, stored).Build(parts);
}

}  // namespace flatgrad::cpu
