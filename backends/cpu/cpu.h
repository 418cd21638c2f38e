// The back end for the machine's own cores. Work is spread over the caller's oneTBB arena.
#pragma once

#include "backends/cpu/lowering/lowerings.h"
#include "runtime/compile/backend.h"

namespace flatgrad::cpu {

// Those of the files in lowering/, as HostBackend() has them.
Lowerings BuiltinLowerings();

class CpuBackend final : public runtime::Backend {
 public:
  explicit CpuBackend(Lowerings lowerings, DType precision = kFloat32)
      : lowerings_(std::move(lowerings)), precision_(precision) {}

  bool Supports(const ops::Primitive& primitive, DType dtype) const override;
  DType precision() const override { return precision_; }
  Ids Rewrite(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
              ProgramBuilder& builder) const override;
  std::unique_ptr<runtime::Executable> Compile(const Program& program, absl::Span<const Id> outputs,
                                               const runtime::KnownValues& known,
                                               runtime::Aim aim) const override;

 private:
  Lowerings lowerings_;
  DType precision_;
};

}  // namespace flatgrad::cpu
