// What cuBLASLt or cuDNN has planned for one shape.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "absl/types/span.h"
#include "backends/cuda/driver/gpu.h"

namespace flatgrad::cuda {

struct LibraryPlan {
  int64_t workspace_bytes;
  // The addresses end with the workspace's, if that has bytes. Any thread may call it, under a
  // Gpu::Scope, and once it has, may also capture it.
  std::function<void(absl::Span<std::byte* const> addresses, CUstream stream)> enqueue;
};

// Layers repeat their shapes, and planning one takes up to 3 ms.
template <typename Spec>
std::optional<LibraryPlan> Remembered(const Gpu& gpu, const Spec& spec,
                                      std::optional<LibraryPlan> (*plan)(const Gpu&, const Spec&)) {
  constexpr size_t kMostKept = 4096;
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<std::pair<const Gpu*, Spec>, std::optional<LibraryPlan>>;
  const Gpu::Scope scope(gpu);
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({&gpu, spec}); found != known.end()) return found->second;
  if (known.size() == kMostKept) known.clear();
  return known[{&gpu, spec}] = plan(gpu, spec);
}

}  // namespace flatgrad::cuda
