// Processes that train one model together.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "flatgrad/graph/tensor.h"

namespace flatgrad {

// All peers make the same calls in the same order, with tensors of the same types. The calls come
// one at a time, though not always from the same thread.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;  // From 0.
  virtual int size() const = 0;
  // Replaces the float32 or float64 `values` by their sum over all peers, with the same bits on
  // each.
  virtual absl::Status Sum(Tensor& values) = 0;
  // Replaces `values` by those of rank 0.
  virtual absl::Status Broadcast(Tensor& values) = 0;
};

// The ranks of the MPI job that this process is part of, or null if no mpirun started it. Only this
// loads MPI, through the module libflatgrad_mpi.so. Call it once. A process that exits before
// LeaveMpi ends the whole job, as it should after an error.
absl::StatusOr<std::unique_ptr<Peers>> JoinMpi();
// Waits for the other ranks. `peers` came from JoinMpi.
void LeaveMpi(std::unique_ptr<Peers> peers);

}  // namespace flatgrad
