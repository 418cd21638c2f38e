// Runs an executable on its GPU. From its second run on, each segment is one replayed graph. One
// thread at a time. Internal.
#pragma once

#include "backends/cuda/plans/executable.h"

namespace flatgrad::cuda {

class GpuExecution final : public runtime::Execution {
 public:
  explicit GpuExecution(const GpuExecutable& plan);

  void Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
           const ops::RunControl& control) override;
  void Wait() override;

  // For a profile, which runs the launches one by one under a Gpu::Scope.
  void Bind(const ops::Buffers& buffers, runtime::Workspace& workspace);
  void Enqueue(const Launch& launch, CUstream stream);
  void RunOnHost(const Launch& launch, const ops::RunControl& control);

 private:
  // A graph fixes its addresses. A trainer's take turns, and so do those of results that a caller
  // keeps for a while, so a few sets of graphs are kept.
  struct Replay {
    std::vector<std::byte*> key;  // Empty while its graphs are not all for one.
    std::vector<std::shared_ptr<CUgraphExec_st>> graphs;
  };

  std::byte* AddressOf(Place place) const;
  void RunSegments(const ops::RunControl& control);
  const Replay* FindReplay();
  void Capture(const Segment& segment, std::shared_ptr<CUgraphExec_st>& graph);
  void EnqueueOnBranches(const Segment& segment);
  void RefuseIfFlagged();

  const GpuExecutable& plan_;
  const Gpu& gpu_;
  std::vector<int> given_;       // The buffers that are inputs or outputs.
  std::vector<std::byte*> key_;  // Their addresses, and then the arena's.
  std::vector<int> key_index_;   // For each buffer.
  std::shared_ptr<std::byte> flags_;
  std::vector<std::shared_ptr<std::byte>> apart_;  // For each buffer, if the settings say so.
  std::vector<Replay> replays_;                    // The latest first.
  std::vector<CUstream> warm_queues_;              // Those of the threads that have run it.
  std::vector<uint32_t> words_;
  std::vector<std::byte*> addresses_;
};

}  // namespace flatgrad::cuda
