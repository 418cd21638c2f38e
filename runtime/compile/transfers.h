// Takes one run's tensors to a device, and its results back. Small ones travel together, since a
// copy costs some microseconds whatever its size. A warm run allocates nothing, and finds the same
// addresses. One thread at a time. Internal.
#pragma once

#include <vector>

#include "graph/device.h"
#include "graph/tensor.h"
#include "runtime/compile/backend.h"

namespace flatgrad::runtime {

// The one copy on a device of a tensor that never changes, which all who ask for it share.
Tensor Placed(const Tensor& stored, const Device& device);

class Transfers {
 public:
  // Queues the copies of those inputs that kernels cannot read in place.
  void Send(const Device& device, absl::Span<const Tensor> inputs,
            std::vector<const std::byte*>& addresses);

  // Says where a run is to write. Once that is queued, Receive puts the results in their tensors.
  void Expect(const Device& device, absl::Span<Tensor> outputs, std::vector<std::byte*>& addresses);
  void Receive(const Device& device, absl::Span<Tensor> outputs);

 private:
  // Room for the tensors of one direction. The small ones come first, and have twins in `pinned`.
  struct Dock {
    static constexpr int64_t kInPlace = -1;
    void Arrange(const Device& device, absl::Span<const Tensor> tensors);

    Workspace::Block memory;
    Workspace::Block pinned;
    int64_t small_bytes = 0;
    std::vector<int64_t> offsets;
  };

  Dock in_;
  Dock out_;
};

}  // namespace flatgrad::runtime
