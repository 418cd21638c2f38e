// Processes that train one model together.
#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/os.h"
#include "graph/tensor.h"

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

// For null, a team of one, whose exchanges change nothing.
Peers& OrAlone(Peers* peers);

// Rank 0's bytes, on every peer. Nothing stays nothing. Refuses (refusal.h) if a peer has failed.
std::optional<SharedBytes> FromRankZero(Peers& peers, std::optional<SharedBytes> bytes);

// Calls `work` with the ranks of the MPI job that this process is part of, or with null if no
// mpirun started it. If it fails on one rank, the others' next exchange fails, and all return an
// error, after which they may call this again. Only this loads MPI, through the module
// libflatgrad_mpi.so. MPI ends when the process exits with status 0; any other end ends the job.
absl::Status WithMpi(absl::FunctionRef<absl::Status(Peers*)> work);

}  // namespace flatgrad
