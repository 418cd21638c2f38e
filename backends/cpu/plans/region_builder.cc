#include "backends/cpu/plans/region_builder.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/plans/region_compounds.h"
#include "base/joined.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using kernels::ElementOp;
using Op = Region::Op;
constexpr int kNone = Op::kNone;
constexpr double kByteNs = 0.015;  // Of plain arithmetic on a tile in L1.
constexpr double kOpNs = 4;        // To start one.

// Nanoseconds for one element in L1, to within a factor of two or so.
double ElementCost(const ops::Instruction& instruction, DType dtype) {
  using enum ElementOp;
  const double plain = kByteNs * SizeOf(dtype);
  if (instruction.form != Form::kElement) return plain;
  const ElementOp op = instruction.element_op();
  if (op >= kDivide && op <= kTruncateMod) return IsFloat(dtype) ? 0.4 : 3;
  if ((op < kExp || op > kAtanh) && op != kPow && op != kAtan2) return plain;
  return dtype == kFloat32 && op != kAsinh && op != kAcosh ? 0.4 : 10;  // Else it is libm's.
}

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
    for (const Member& member : group_.members)
      region_.origins.push_back(program_.lines[member.line].origin);
    if (IsOneCopy()) {
      const Member& member = group_.members[0];
      AddPort(runtime::ReadAccess(program_, OperandsOf(program_, member)[0]), false);
      AddPort(WriteAccess(program_, member), true);
      region_.ops.push_back({.kind = Op::kCopy});
    } else {
      for (const Member& member : group_.members) Add(member);
      FormCompounds(ops_, region_.numbers);
      const std::vector<int> last_use = LastUses();
      FindInPlace(last_use);
      AssignRegisters(last_use);
      for (DraftOp& op : ops_) Finish(op);
    }
    ChooseTiling(region_, std::move(strides_), parts);
    return std::move(built_);
  }

 private:
  bool IsOneCopy() const {
    if (group_.kernel_line >= 0 || group_.members.size() > 1) return false;
    const Program::Line& line = program_.lines[group_.members[0].line];
    const DType from = program_.values[line.instruction.inputs[0]].type.dtype;
    return line.instruction.form == Form::kConcat ||
           (line.instruction.form == Form::kCast &&
            from == program_.values[line.first_result].type.dtype);
  }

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

  int AddOp(Op::Kind kind, DType dtype, int port, absl::Span<const int> operands = {}) {
    DraftOp& op = ops_.emplace_back();
    op.kind = kind;
    op.element_bytes = static_cast<uint8_t>(SizeOf(dtype));
    op.port = port;
    op.arity = static_cast<uint8_t>(operands.size());
    std::ranges::copy(operands, op.in.begin());
    if (op.arity > 0) op.element_ns = kByteNs * op.element_bytes;
    return static_cast<int>(ops_.size()) - 1;
  }

  int AddSplat(const std::byte* element, DType dtype) {
    const int index = AddOp(Op::kSplat, dtype, kNone);
    ops_[index].element = element;
    const auto* number = reinterpret_cast<const float*>(element);
    if (dtype == kFloat32 && !std::isnan(*number)) ops_[index].number = *number;
    return index;
  }

  void Finish(DraftOp& op) {
    if (op.kind == Op::kSplat) {
      const int bytes = op.element_bytes;
      const int64_t columns =
          std::min(kMaxTileColumns, RoundUp(group_.size, kernels::ColumnMultiple()));
      op.port = static_cast<int>(region_.splats.size());
      region_.splats.resize(op.port + RoundUp(columns * bytes, sizeof(double)));
      kernels::FindCopyLoop(bytes)(&region_.splats[op.port], {0, 1}, op.element, {0, 0}, 1,
                                   columns);
    }
    if (op.arity > 0) region_.cost_ns += op.element_ns * static_cast<double>(group_.size) + kOpNs;
    region_.ops.push_back(op);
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
    const int index = AddOp(Op::kCompute, dtype, kNone, operands);
    ops_[index].loop = loop;
    ops_[index].origin = origin;
    ops_[index].any_width = false;
    return index;
  }

  int AddCopy(int operand, DType dtype, int origin) {
    return AddCompute(kernels::FindCastLoop(dtype, dtype), dtype, {operand}, origin);
  }

  void AddReduction(const Member& member, int operand, const TensorType& type) {
    const Program::Line& line = program_.lines[member.line];
    const ops::ReduceOp fold = line.instruction.reduce_op();
    const int squared = fold == ops::ReduceOp::kSum ? ops_[operand].squared : kNone;
    const DType dtype = squared != kNone ? kFloat32 : type.dtype;
    if (squared != kNone) operand = squared;
    // A register that shows a scalar holds one row only, and a reduction reads them all.
    const Op& source = ops_[operand];
    if (source.kind == Op::kSplat ||
        (source.kind == Op::kLoad && std::ranges::count(strides_[source.port], 0) >= 2)) {
      operand = AddCopy(operand, dtype, line.origin);
    }
    const int port = AddPort(WriteAccess(program_, member), true);
    Op& op = ops_[AddOp(Op::kReduce, dtype, port, {operand})];
    op.out = static_cast<int>(region_.reductions.size());
    region_.reductions.push_back(
        {squared != kNone ? kernels::FindSquareLoops() : kernels::FindReduceLoops(fold, dtype),
         port, type.size()});
  }

  void Add(const Member& member) {
    const Program::Line& line = program_.lines[member.line];
    const ops::Instruction& instruction = line.instruction;
    const TensorType& type = program_.values[line.first_result].type;
    const DType from = program_.values[OperandsOf(program_, member).back()].type.dtype;
    absl::InlinedVector<int, 3> operands;
    for (const Id operand : OperandsOf(program_, member)) operands.push_back(Operand(operand));
    if (instruction.form == Form::kReduce) return AddReduction(member, operands[0], type);

    int index = operands[0];
    if (instruction.form != Form::kConcat) {
      const kernels::ElementLoop loop =
          instruction.form == Form::kCast
              ? kernels::FindCastLoop(from, type.dtype)
              : kernels::FindElementLoop(instruction.element_op(), from);
      FLATGRAD_CHECK(loop != nullptr);
      index = AddCompute(loop, type.dtype, operands, line.origin);
      DraftOp& op = ops_[index];
      op.element_ns = ElementCost(instruction, from);
      if (instruction.form == Form::kElement) {
        op.any_width = kernels::TakesAnyWidth(instruction.element_op(), from);
        if (from == kFloat32) op.on_floats = instruction.element_op();
        if (instruction.element_op() == ElementOp::kMultiply && operands[0] == operands[1])
          op.squared = ops_[operands[0]].widened;
      } else if (from == kFloat32 && type.dtype == kFloat64) {
        op.widened = operands[0];
      }
      defined_[line.first_result] = index;
      if (!stored_[line.first_result]) return;
    } else if (ops_[index].kind != Op::kCompute || ops_[index].port != kNone) {
      index = AddCopy(index, type.dtype, line.origin);
    }
    ops_[index].port = AddPort(WriteAccess(program_, member), true);
  }

  std::vector<int> LastUses() const {
    std::vector<int> last_use(ops_.size());
    for (int index = 0; index < std::ssize(ops_); ++index) {
      const Op& op = ops_[index];
      last_use[index] = index;
      for (const int operand : op.operands()) last_use[operand] = index;
    }
    return last_use;
  }

  // A result may overwrite an operand that is read through one port, in order, and no later.
  void FindInPlace(const std::vector<int>& last_use) {
    absl::flat_hash_map<Id, int> ports_of;
    for (const BuiltRegion::Binding& binding : built_.bindings) ++ports_of[binding.root];
    std::vector<Id> spent[sizeof(double) + 1];  // By the size of their elements.
    for (int index = 0; index < std::ssize(ops_); ++index) {
      const Op& op = ops_[index];
      for (const int operand : op.operands()) {
        const Op& load = ops_[operand];
        if (load.kind != Op::kLoad || last_use[operand] != index || !in_order_[load.port]) continue;
        const Id root = built_.bindings[load.port].root;
        const bool fixed = program_.values[root].constant || program_.FormOf(root) == Form::kInput;
        if (!fixed && ports_of[root]++ == 1) spent[load.element_bytes].push_back(root);
      }
      if (!op.computes() || op.port == kNone || !in_order_[op.port]) continue;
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

  bool ShowsOneRow(const Op& op) const {
    if (op.kind != Op::kLoad) return op.kind == Op::kSplat;
    const Ints& strides = strides_[op.port];
    return strides.end()[-2] == 0 && region_.sizes.end()[-2] > 1;
  }

  // Values of one row have registers of their own, so that the others touch few.
  void AssignRegisters(const std::vector<int>& last_use) {
    std::vector<int> free[2];
    for (int index = 0; index < std::ssize(ops_); ++index) {
      Op& op = ops_[index];
      absl::InlinedVector<int, 4> spent;
      for (const int operand : op.operands()) {
        if (last_use[operand] == index) spent.push_back(operand);
      }
      SortDistinct(spent);
      // A loop may overwrite only operands that were computed, and are of its own width.
      const auto release = [&](bool before) {
        for (const int operand : spent) {
          const Op& source = ops_[operand];
          if (before == (source.computes() && source.element_bytes == op.element_bytes))
            free[ShowsOneRow(source)].push_back(source.out);
        }
      };
      release(/*before=*/true);
      for (int i = 0; i < std::ssize(op.in); ++i) op.in[i] = i < op.arity ? ops_[op.in[i]].out : 0;
      if (op.kind != Op::kReduce) {
        std::vector<int>& pool = free[ShowsOneRow(op)];
        if (pool.empty()) {
          pool.push_back(region_.registers++);
          if (!ShowsOneRow(op)) ++region_.full_registers;
        }
        op.out = pool.back();
        if (last_use[index] > index) pool.pop_back();
      }
      release(/*before=*/false);
    }
  }

  const Program& program_;
  const Group& group_;
  const std::vector<bool>& stored_;
  BuiltRegion built_;
  Region& region_;
  std::vector<DraftOp> ops_;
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
