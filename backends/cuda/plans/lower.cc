// Makes the steps and buffers of an executable from a program.
#include <algorithm>
#include <cstring>

#include "backends/cuda/plans/passes.h"
#include "runtime/compile/fuse.h"
#include "runtime/compile/on_host.h"

namespace flatgrad::cuda {
namespace {

using ops::Form;
using ops::Program;
using runtime::Group;
using runtime::Member;

// The axes of a group's space, between its cuts.
Ints SizesOf(const Group& group) {
  Ints sizes;
  int64_t outer = group.size;
  for (size_t cut = group.cuts.size(); cut-- > 0; outer = group.cuts[cut])
    sizes.push_back(outer / group.cuts[cut]);
  sizes.push_back(outer);
  return sizes;
}

// Each of those axes is a part of one of the walk's.
Ints StridesOf(const ops::Traversal& walk, IntSpan sizes) {
  Ints strides(sizes.size());
  size_t walked = walk.sizes.size();
  int64_t covered = 1;
  for (size_t axis = sizes.size(); axis-- > 0 && walked > 0;) {
    strides[axis] = walk.strides[walked - 1] * covered;
    covered *= sizes[axis];
    if (covered == walk.sizes[walked - 1]) covered = 1, --walked;
  }
  return strides;
}

class StepMaker {
 public:
  StepMaker(const Program& program, absl::Span<const Id> outputs, const runtime::KnownValues& known,
            const Lowerings& lowerings, runtime::Aim aim, GpuExecutable& plan)
      : program_(program),
        known_(known),
        lowerings_(lowerings),
        aim_(aim),
        plan_(plan),
        list_(plan.list),
        live_(runtime::FindLive(program, outputs, known)),
        stored_(program.values.size()),
        buffer_of_(program.values.size(), kNone) {
    for (int64_t index = 0; index < std::ssize(outputs); ++index) {
      const Id root = program.values[outputs[index]].root;
      stored_[root] = true;
      AddBuffer(root, Buffer::kOutput, index);
    }
    list_.wide = std::ranges::any_of(program.values, [&](const Program::Value& value) {
      return value.type.size() >= plan.settings.wide_elements;
    });
  }

  void Run() {
    const std::vector<Group> groups = runtime::Fuse(program_, live_, [&](int line) {
      return RuleOf(program_.lines[line]) != nullptr ? runtime::kTakesAnyRegion : 0;
    });
    for (const Id root : runtime::ReadOutsideTheirGroups(program_, groups)) stored_[root] = true;
    for (const Group& group : groups) AddSteps(group);
  }

 private:
  static constexpr int kNone = -1;

  const Lowerings::Rule* RuleOf(const Program::Line& line) const {
    return lowerings_.Find(*line.instruction.primitive,
                           program_.values[line.instruction.inputs[0]].type.dtype);
  }

  // Null unless the value is known before any run.
  const Tensor* ConstantOf(Id root) const {
    if (program_.FormOf(root) == Form::kConstant) return &program_.ConstantOf(root);
    const auto found = known_.find(root);
    return found == known_.end() ? nullptr : &found->second;
  }

  void AddBuffer(Id root, Buffer::Kind kind, int64_t place) {
    const int64_t bytes = program_.values[root].type.bytes();
    if (kind != Buffer::kArena) plan_.given_bytes += bytes;
    buffer_of_[root] = static_cast<int>(list_.buffers.size());
    list_.buffers.push_back(
        {kind, bytes, place,
         kind == Buffer::kOutput ? program_.LineOf(root).origin : list_.origin()});
  }

  Place PlaceOf(Id root, int64_t offset) {
    if (buffer_of_[root] == kNone) AddBufferOf(root);
    return Place{buffer_of_[root]}.After(offset, program_.values[root].type.dtype);
  }

  void AddBufferOf(Id root) {
    if (program_.FormOf(root) == Form::kInput) {
      AddBuffer(root, Buffer::kInput, program_.LineOf(root).instruction.ints[0]);
    } else if (const Tensor* constant = ConstantOf(root)) {
      AddBuffer(root, Buffer::kConstant, std::ssize(plan_.constants));
      plan_.constants.push_back(*constant);
    } else {
      AddBuffer(root, Buffer::kArena, 0);
    }
  }

  Place PlaceOf(Id value) {
    return PlaceOf(program_.values[value].root, program_.values[value].offset);
  }

  // A kernel may have to write a result that nobody reads, or that has been folded.
  Place ResultPlace(Id result) {
    if (live_.computed[result]) return PlaceOf(result);
    const auto [spare, added] = spares_.try_emplace(result);
    if (added) spare->second = list_.Scratch(program_.values[result].type.bytes());
    return spare->second;
  }

  Term TermOf(const runtime::Access& access, Term::Kind kind, IntSpan sizes) {
    return {kind,
            program_.values[access.root].type.dtype,
            {},
            PlaceOf(access.root, access.offset),
            StridesOf(access.walk, sizes)};
  }

  Term LeafOf(Id operand, IntSpan sizes) {
    const Program::Value& value = program_.values[operand];
    const Tensor* constant = ConstantOf(value.root);
    if (constant == nullptr || std::ranges::count(value.strides, 0) != std::ssize(value.strides)) {
      return TermOf(runtime::ReadAccess(program_, operand), Term::kLoad, sizes);
    }
    Term number = {Term::kNumber, value.type.dtype};
    std::memcpy(&number.bits, constant->data() + value.offset * SizeOf(number.dtype),
                SizeOf(number.dtype));
    return number;
  }

  Region RegionOf(const Group& group) {
    Region region = {SizesOf(group)};
    if (group.members.empty()) return region;
    absl::flat_hash_map<Id, int> made;    // By root.
    absl::flat_hash_map<Id, int> leaves;  // By view.
    const auto give = [&](Id root, Term term) {
      const DType dtype = term.dtype;
      made[root] = region.Add(std::move(term));
      if (stored_[root])
        region.Add({Term::kStore, dtype, {made[root]}, PlaceOf(root), DenseStrides(region.sizes)});
    };
    if (group.kernel_line >= 0) {
      const Id result = program_.lines[group.kernel_line].first_result;
      give(result, {Term::kGiven, program_.values[result].type.dtype});
    }
    for (const Member& member : group.members) {
      const Program::Line& line = program_.lines[member.line];
      const Form form = line.instruction.form;
      Term term = {form == Form::kCast ? Term::kCast : Term::kElement,
                   program_.values[line.first_result].type.dtype};
      if (form == Form::kReduce || form == Form::kConcat) {
        term = TermOf(runtime::WriteAccess(program_, member),
                      form == Form::kReduce ? Term::kReduce : Term::kStore, region.sizes);
      }
      term.code = line.instruction.code;
      term.origin = line.origin;
      for (const Id operand : OperandsOf(program_, member)) {
        const auto source = made.find(program_.values[operand].root);
        if (source == made.end() && !leaves.contains(operand))
          leaves[operand] = region.Add(LeafOf(operand, region.sizes));
        term.operands.push_back(source != made.end() ? source->second : leaves.at(operand));
      }
      if (term.touches_memory()) {
        region.Add(std::move(term));
      } else {
        give(line.first_result, std::move(term));
      }
    }
    return region;
  }

  void NoteNodes(const Group& group) {
    list_.nodes.clear();
    absl::flat_hash_set<int> seen = {-1};
    const auto note = [&](int line) {
      if (seen.insert(program_.lines[line].origin).second)
        list_.nodes.push_back(program_.lines[line].origin);
    };
    if (group.kernel_line >= 0) note(group.kernel_line);
    for (const Member& member : group.members) note(member.line);
  }

  void AddSteps(const Group& group) {
    NoteNodes(group);
    if (group.kernel_line < 0) return AddRegion(RegionOf(group), list_);
    const Program::Line& line = program_.lines[group.kernel_line];
    const Ids& inputs = line.instruction.inputs;
    plan_.flops += line.instruction.primitive->Flops(program_.TypesOf(inputs));
    const Lowerings::Rule* rule = RuleOf(line);
    if (rule == nullptr) return AddHostStep(line);
    Emission::Line values = {
        .primitive = line.instruction.primitive,
        .outputs = program_.TypesOf(line.results()),
        .input_place = [&](size_t index) { return PlaceOf(inputs[index]); },
        .output_place = [&](size_t index) { return ResultPlace(line.results()[index]); }};
    for (const Id input : inputs) values.inputs.push_back(program_.values[input].layout());
    for (const Id result : line.results()) values.wanted.push_back(live_.computed[result]);
    Emission emission(plan_.settings, aim_, std::move(values), RegionOf(group), list_);
    rule->lower(*line.instruction.primitive, emission);
    std::move(emission).End();
  }

  // Its operands are dense.
  void AddHostStep(const Program::Line& line) {
    HostCall call;
    Program alone;
    const auto add_line = [&](ops::Instruction instruction, const ops::Types& types) {
      alone.lines.push_back({std::move(instruction), static_cast<Id>(alone.values.size()),
                             static_cast<int>(types.size())});
      for (const TensorType& type : types) {
        alone.values.push_back({type, ops::CanonicalDenseStrides(type.shape), 0,
                                static_cast<Id>(alone.values.size()),
                                static_cast<int>(alone.lines.size()) - 1});
      }
      return alone.lines.back().first_result;
    };
    ops::Instruction instruction = line.instruction;
    for (Id& input : instruction.inputs) {
      const Program::Value& value = program_.values[input];
      HostCall::Operand& operand = call.operands.emplace_back(HostCall::Operand{value.type});
      if (const Tensor* constant = ConstantOf(value.root)) {
        operand.constant = constant->Reshaped({constant->size()})
                               .Rows(value.type.size() > 0 ? value.offset : 0, value.type.size());
      } else {
        call.touches.push_back({PlaceOf(input), true, false});
      }
      input =
          add_line({.form = Form::kInput, .ints = {std::ssize(call.operands) - 1}}, {value.type});
    }
    const Id first = add_line(std::move(instruction), program_.TypesOf(line.results()));
    std::vector<Id> outputs;
    for (const Id result : line.results()) {
      if (!live_.computed[result]) continue;
      outputs.push_back(first + result - line.first_result);
      call.touches.push_back({PlaceOf(result), false, true});
    }
    call.plan = std::make_shared<runtime::Plan>(runtime::CompileOnHost(alone, outputs, nullptr));
    list_.Add(std::move(call), absl::StrCat("on the host: ", line.instruction.primitive->name()), 0,
              0);
  }

  const Program& program_;
  const runtime::KnownValues& known_;
  const Lowerings& lowerings_;
  const runtime::Aim aim_;
  GpuExecutable& plan_;
  StepList& list_;
  const runtime::Liveness live_;
  std::vector<bool> stored_;    // For each dense value: something outside its group reads it.
  std::vector<int> buffer_of_;  // For each dense value.
  absl::flat_hash_map<Id, Place> spares_;
};

}  // namespace

void Lower(const Program& program, absl::Span<const Id> outputs, const runtime::KnownValues& known,
           const Lowerings& lowerings, runtime::Aim aim, GpuExecutable& plan) {
  StepMaker(program, outputs, known, lowerings, aim, plan).Run();
}

}  // namespace flatgrad::cuda
