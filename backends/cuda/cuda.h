// The back end of NVIDIA's GPUs. runtime::CudaBackend gives the usual one for each, and tests make
// their own with other settings. Internal.
#pragma once

#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {

class GpuBackend final : public runtime::Backend {
 public:
  explicit GpuBackend(const Settings& settings);

  bool Supports(const ops::Primitive& primitive, DType dtype) const override;
  Ids Rewrite(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
              runtime::ProgramBuilder& builder) const override;
  std::unique_ptr<runtime::Executable> Compile(const ops::Program& program,
                                               absl::Span<const Id> outputs,
                                               const runtime::KnownValues& known,
                                               runtime::Aim aim) const override;
  const Device* device() const override { return settings_.gpu; }

 private:
  const Settings settings_;
  Lowerings lowerings_;
};

}  // namespace flatgrad::cuda
