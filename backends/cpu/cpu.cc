#include "backends/cpu/cpu.h"

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/plans/passes.h"
#include "base/threads.h"
#include "graph/trimming.h"

namespace flatgrad::cpu {

// The build lists the files of lowering/ in lowerings.inc.
#define FLATGRAD_ENTRY(stem, name) void Add##name##Lowerings(Lowerings& lowerings);
#include "backends/cpu/lowerings.inc"
#undef FLATGRAD_ENTRY

Lowerings BuiltinLowerings() {
  Lowerings lowerings;
#define FLATGRAD_ENTRY(stem, name) \
  if constexpr (Keeps("ops/primitives/" #stem ".h")) Add##name##Lowerings(lowerings);
#include "backends/cpu/lowerings.inc"
#undef FLATGRAD_ENTRY
  return lowerings;
}

bool CpuBackend::Supports(const ops::Primitive& primitive, DType dtype) const {
  return lowerings_.Find(primitive, dtype) != nullptr;
}

Ids CpuBackend::Rewrite(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
                        ProgramBuilder& builder) const {
  const std::optional<Id> first = lowerings_.TakeShortcut(*primitive, inputs, builder);
  if (first && primitive->Infer(builder.program().TypesOf(inputs)).size() == 1) return {*first};
  const Lowerings::Rule& rule = *lowerings_.Find(*primitive, builder.TypeOf(inputs[0]).dtype);
  Ids results = rule.rewrite ? rule.rewrite(*primitive, std::move(inputs), builder)
                             : builder.Add(std::move(primitive), builder.Dense(std::move(inputs)));
  if (first) results[0] = *first;
  return results;
}

std::unique_ptr<runtime::Executable> CpuBackend::Compile(const Program& program,
                                                         absl::Span<const Id> outputs,
                                                         const runtime::KnownValues& known,
                                                         runtime::Aim aim) const {
  const std::optional<Program> merged = MergeReaders(program, outputs, known, lowerings_);
  auto executable = std::make_unique<CpuExecutable>(
      Lower(merged ? *merged : program, outputs, known, lowerings_));
  // The order of the lines keeps the fewest values alive. Large steps still split.
  Schedule(*executable, aim == runtime::Aim::kLeastMemory ? 1 : runtime::ArenaThreads());
  Place(*executable);
  Link(*executable);
  OrRefuse(Verify(*executable));
  return executable;
}

}  // namespace flatgrad::cpu

const flatgrad::runtime::Backend& flatgrad::runtime::HostBackend(Precision precision) {
  if (precision == Precision::kBrainFloat && kernels::FindPairBlocks() != nullptr) {
    static const auto* const kNarrow = new cpu::CpuBackend(cpu::BuiltinLowerings(), kBFloat16);
    return *kNarrow;
  }
  static const auto* const kBackend = new cpu::CpuBackend(cpu::BuiltinLowerings());
  return *kBackend;
}
