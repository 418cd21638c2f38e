// Gives batch norm the mean and variance of the whole batch, of which each peer has a share.
// Internal; a failure is refused (refusal.h).
//
// Kernels in the forward and backward passes wait for sums over all peers. Each depends on the one
// before it, so all plans meet them in one order, and one that runs again reuses its result.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "ops/language/op.h"
#include "runtime/peers/peers.h"

namespace flatgrad::runtime {

class PeerMoments {
 public:
  // Gives `graph` the op kMomentsOp, for so many batch norms. The graph must not run after this is
  // gone.
  PeerMoments(Peers& peers, Graph& graph, size_t norms);
  PeerMoments(const PeerMoments&) = delete;
  PeerMoments& operator=(const PeerMoments&) = delete;

  // Precedes a run, on all peers alike. Unless `shared`, each uses its own samples alone.
  void Start(bool shared);

 private:
  struct Summing;
  struct Slot {
    Tensor values;
    bool summed = false;
  };

  ops::Exprs EmitSum(ops::Expr x, ops::Expr after, int64_t slot);
  ops::Exprs ExpandMoments(const ops::Call& call) const;
  void Sum(int64_t index, const double* own, int64_t count, double* total);

  Peers& peers_;
  const ops::Op sum_;
  std::vector<Slot> slots_;  // Each norm's forward sum, and then its backward one.
  bool shared_ = false;
};

}  // namespace flatgrad::runtime
