// Runs a region on the tensors of one call. It allocates nothing. Internal.
#pragma once

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/workers.h"
#include "backends/cpu/plans/region.h"

namespace flatgrad::cpu {

class RegionRunner final : public kernels::Epilogue {
 public:
  // The region's share of each thread's scratch starts at `thread_offset`.
  RegionRunner(const Region& region, std::byte* const* ports, std::byte* scratch,
               int64_t thread_offset)
      : region_(region), ports_(ports), scratch_(scratch), thread_offset_(thread_offset) {}

  // A run is Start, then RunParts or a kernel's calls to Run, then Finish.
  void Start(const kernels::Workers& workers) const;
  void RunParts(const kernels::Workers& workers) const;
  void Run(int64_t part, const kernels::Block& block, std::byte* thread_scratch) const override;
  bool HasSums() const override { return !region_.reductions.empty(); }
  int Footprints(const kernels::Block& block, kernels::Footprint* footprints) const override;
  void Finish(const kernels::Workers& workers) const;

 private:
  class Pass;

  void RunPart(int64_t part, std::byte* thread_scratch) const;

  const Region& region_;
  std::byte* const* ports_;
  std::byte* scratch_;
  int64_t thread_offset_;
};

}  // namespace flatgrad::cpu
