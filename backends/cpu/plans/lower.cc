// Makes the steps and buffers of an executable from a program.
#include <algorithm>

#include "backends/cpu/plans/passes.h"
#include "backends/cpu/plans/region_builder.h"
#include "base/joined.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using runtime::KnownValues;

// One core's rough pace, for deciding what is worth a thread.
constexpr double kFlopsPerNs = 70;
constexpr double kBytesPerNs = 30;
constexpr double kCallNs = 30;

// For a primitive that the CPU has no kernel for. Its operands are dense.
Kernel ReferenceKernel(const ops::Primitive& primitive, const KernelSpec& spec) {
  const auto run = [&primitive, inputs = spec.input_types(),
                    outputs = spec.outputs](const KernelCall& call) {
    primitive.Reference({call, inputs, outputs, call.control});
  };
  return {run, {.outputs = primitive.skips_results() ? 0 : static_cast<int>(spec.outputs.size())}};
}

class StepMaker {
 public:
  StepMaker(const Program& program, absl::Span<const Id> outputs, const KnownValues& known,
            const Lowerings& lowerings)
      : program_(program),
        known_(known),
        lowerings_(lowerings),
        live_(runtime::FindLive(program, outputs, known)),
        stored_(program.values.size()),
        buffer_of_(program.values.size(), kNoBuffer) {
    for (int64_t index = 0; index < std::ssize(outputs); ++index) {
      const Program::Value& value = program.values[outputs[index]];
      stored_[value.root] = true;
      buffer_of_[value.root] = AddBuffer({Buffer::kOutput, value.type.bytes(), index});
    }
  }

  CpuExecutable Run() && {
    for (const int line : live_.lines) {
      if (program_.lines[line].instruction.form == Form::kPrimitive)
        kernels_[line] = MakeKernel(program_.lines[line]);
    }
    const std::vector<Group> groups = runtime::Fuse(
        program_, live_, [&](int line) { return kernels_[line].needs.epilogue_parts; });
    for (const Id root : runtime::ReadOutsideTheirGroups(program_, groups)) stored_[root] = true;
    UpdateOutputsInPlace();
    plan_.steps.reserve(groups.size());
    for (const Group& group : groups) AddStep(group);
    return std::move(plan_);
  }

 private:
  Kernel MakeKernel(const Program::Line& line) const {
    KernelSpec spec = {.outputs = program_.TypesOf(line.results())};
    for (const Id input : line.instruction.inputs)
      spec.inputs.push_back(program_.values[input].layout());
    for (const Id result : line.results()) spec.wanted.push_back(live_.computed[result]);
    const ops::Primitive& primitive = *line.instruction.primitive;
    const Lowerings::Rule* rule = lowerings_.Find(primitive, spec.inputs[0].dtype);
    return rule != nullptr ? rule->lower(primitive, spec) : ReferenceKernel(primitive, spec);
  }

  // The dense value that a line's kernel could update in place, or -1.
  Id UpdatedBy(const Program::Line& line) const {
    const Ids& inputs = line.instruction.inputs;
    const int index =
        line.instruction.primitive ? line.instruction.primitive->updated_operand() : -1;
    if (index < 0 || index >= std::ssize(inputs)) return -1;
    const auto root = [&](Id input) { return program_.values[input].root; };
    const Id updated = root(inputs[index]);
    const bool fits = live_.computed[updated] && live_.computed[line.first_result] &&
                      program_.ShowsWholeRoot(inputs[index]) &&
                      std::ranges::count(inputs, updated, root) == 1;
    return fits ? updated : -1;
  }

  // What only becomes an output by being updated is computed in that output's memory.
  void UpdateOutputsInPlace() {
    std::vector<int> reads(program_.values.size());
    for (const int line : live_.lines) {
      for (const Id input : program_.lines[line].instruction.inputs)
        ++reads[program_.values[input].root];
    }
    for (size_t i = live_.lines.size(); i-- > 0;) {
      const Program::Line& line = program_.lines[live_.lines[i]];
      const Id updated = UpdatedBy(line);
      if (updated < 0 || reads[updated] > 1 || buffer_of_[updated] != kNoBuffer ||
          buffer_of_[line.first_result] == kNoBuffer) {
        continue;
      }
      buffer_of_[updated] = static_cast<int>(plan_.buffers.size());
      plan_.buffers.push_back(Buffer(plan_.buffers[buffer_of_[line.first_result]]));
    }
  }

  int AddBuffer(Buffer buffer) {
    if (buffer.kind != Buffer::kArena) plan_.given_bytes += buffer.bytes;
    plan_.buffers.push_back(buffer);
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  int BufferOf(Id root) {
    if (buffer_of_[root] != kNoBuffer) return buffer_of_[root];
    const ops::Instruction& source = program_.LineOf(root).instruction;
    Buffer buffer{Buffer::kArena, program_.values[root].type.bytes()};
    if (source.form == Form::kInput) {
      buffer = {Buffer::kInput, buffer.bytes, source.ints[0]};
    } else if (!live_.computed[root]) {
      buffer = {Buffer::kConstant, buffer.bytes, std::ssize(plan_.constants)};
      plan_.constants.push_back(source.form == Form::kConstant ? program_.constants[source.ints[0]]
                                                               : known_.at(root));
    }
    return buffer_of_[root] = AddBuffer(buffer);
  }

  void AddAddress(Id root, int64_t offset, BufferIds& uses) {
    uses.push_back(BufferOf(root));
    plan_.addresses.push_back({uses.back(), offset * SizeOf(program_.values[root].type.dtype)});
  }

  // The scratch that an output takes: some, if the kernel needs it though nobody reads it.
  int64_t SpareBytes(const Program::Line& line, const Kernel& kernel, Id result) const {
    if (live_.computed[result] || result - line.first_result >= kernel.needs.outputs) return 0;
    return RoundUp(program_.values[result].type.bytes(), kAlignmentBytes);
  }

  // `spare` is where those outputs go.
  void AddKernel(int index, Address spare, Step& step) {
    const Program::Line& line = program_.lines[index];
    step.primitive = line.instruction.primitive;
    step.origin = line.origin;
    step.result_shape = program_.values[line.first_result].type.shape;
    step.input_count = static_cast<int>(line.instruction.inputs.size());
    step.output_count = line.result_count;
    int64_t bytes = 0;
    for (const Id input : line.instruction.inputs) {
      const Program::Value& value = program_.values[input];
      AddAddress(value.root, value.offset, step.reads);
      bytes += value.type.bytes();
    }
    for (const Id result : line.results()) {
      if (live_.computed[result]) {
        AddAddress(result, 0, step.writes);
        bytes += program_.values[result].type.bytes();
      } else {
        const int64_t spare_bytes = SpareBytes(line, step.kernel, result);
        plan_.addresses.push_back(spare_bytes > 0 ? spare : Address{kNoBuffer});
        spare.offset_bytes += spare_bytes;
      }
    }
    if (const Id updated = UpdatedBy(line); updated >= 0)
      step.in_place.emplace_back(BufferOf(line.first_result), BufferOf(updated));
    step.flops = step.primitive->Flops(program_.TypesOf(line.instruction.inputs));
    plan_.flops += step.flops;
    step.cost_ns += kCallNs + step.flops / kFlopsPerNs + static_cast<double>(bytes) / kBytesPerNs;
  }

  // A result that only the epilogue reads goes straight to where the epilogue's own result belongs.
  // What the kernel reads must stay as it is until the step is over.
  void SettleEpilogue(const Program::Line& line, BuiltRegion& built) {
    std::erase_if(built.in_place, [&](const std::pair<Id, Id>& pair) {
      const auto [written, read] = pair;
      if (read == line.first_result && !stored_[read]) buffer_of_[read] = BufferOf(written);
      return read == line.first_result ||
             std::ranges::any_of(line.instruction.inputs, [&](Id input) {
               return program_.values[input].root == pair.second;
             });
    });
  }

  void AddStep(const Group& group) {
    Step& step = plan_.steps.emplace_back();
    const bool has_kernel = group.kernel_line >= 0;
    if (has_kernel) step.kernel = std::move(kernels_[group.kernel_line]);
    kernels::Needs& needs = step.kernel.needs;
    BuiltRegion built;
    if (!group.members.empty()) {
      built = BuildRegion(program_, group, stored_, needs.epilogue_parts);
      if (has_kernel) SettleEpilogue(program_.lines[group.kernel_line], built);
      step.region = std::move(built.region);
      step.origin = program_.lines[group.members.back().line].origin;
      step.cost_ns = step.region.cost_ns;
    }
    needs.scratch_bytes = RoundUp(needs.scratch_bytes, kAlignmentBytes);
    needs.thread_scratch_bytes = RoundUp(needs.thread_scratch_bytes, kAlignmentBytes);
    plan_.thread_scratch_bytes = std::max(plan_.thread_scratch_bytes, step.thread_scratch_bytes());
    if (has_kernel ? needs.splits : step.region.parts > 1) step.threads = INT32_MAX;

    step.first_address = static_cast<int>(plan_.addresses.size());
    const int64_t own_bytes = needs.scratch_bytes + step.region.scratch_bytes;
    int64_t scratch_bytes = own_bytes;
    if (has_kernel) {
      const Program::Line& line = program_.lines[group.kernel_line];
      for (const Id result : line.results()) scratch_bytes += SpareBytes(line, step.kernel, result);
    }
    const int scratch = scratch_bytes > 0 ? AddBuffer({Buffer::kArena, scratch_bytes}) : kNoBuffer;
    plan_.addresses.push_back({scratch});
    if (has_kernel) AddKernel(group.kernel_line, {scratch, own_bytes}, step);
    const BufferIds from_kernel = step.writes;
    for (const BuiltRegion::Binding& port : built.bindings) {
      const bool own = std::ranges::count(from_kernel, BufferOf(port.root)) > 0;
      AddAddress(port.root, port.offset, port.written || own ? step.writes : step.reads);
    }
    for (const auto& [written, read] : built.in_place)
      step.in_place.emplace_back(BufferOf(written), BufferOf(read));
    SortDistinct(step.reads);
    SortDistinct(step.writes);
    for (const BufferIds* uses : {&step.reads, &step.writes}) {
      for (const int buffer : *uses) step.bytes += plan_.buffers[buffer].bytes;
    }
    if (scratch != kNoBuffer) step.writes.push_back(scratch);
  }

  const Program& program_;
  const KnownValues& known_;
  const Lowerings& lowerings_;
  const runtime::Liveness live_;
  std::vector<bool> stored_;    // For each dense value: something outside its group reads it.
  std::vector<int> buffer_of_;  // For each dense value.
  absl::flat_hash_map<int, Kernel> kernels_;
  CpuExecutable plan_;
};

}  // namespace

CpuExecutable Lower(const Program& program, absl::Span<const Id> outputs, const KnownValues& known,
                    const Lowerings& lowerings) {
  return StepMaker(program, outputs, known, lowerings).Run();
}

}  // namespace flatgrad::cpu
