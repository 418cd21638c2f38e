// Sums gradients over all peers, bucket by bucket, while the backward pass still runs. Internal; a
// failure is refused (refusal.h).
//
// A node after each gradient copies it into its bucket. A thread of this class, which only waits on
// the network and so has no place in oneTBB's pool, sums each bucket once it is full. Buckets go in
// one order on all peers, whatever order their plans have.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "graph/graph.h"
#include "runtime/peers/peers.h"

namespace flatgrad::runtime {

class GradientExchange {
 public:
  // Gives `graph` the op of those nodes, kOfferOp. The graph must not run after this is gone. It
  // offers gradients of `types`, by their indices, in about this `order`.
  GradientExchange(Peers& peers, Graph& graph, absl::Span<const size_t> order,
                   absl::Span<const TensorType> types);
  ~GradientExchange();

  // A gradient's sum, from Finish until the next Start.
  const Tensor& total(size_t index) const { return slots_[index].view; }

  // Precedes a run. One that may be repeated must not `overlap`, since a sum cannot be taken back.
  void Start(bool overlap);
  // In place of Start and a run, on a peer that has no samples.
  void OfferZeros();
  void Finish();

 private:
  struct Slot {
    Tensor view;
    size_t bucket = 0;
  };
  struct Bucket {
    Tensor values;
    int slots = 0;
    int missing = 0;
  };
  struct Offering;

  void FillBuckets(absl::Span<const size_t> order, absl::Span<const TensorType> types);
  void Offer(size_t index, const std::byte* gradient);
  void SumBuckets();

  Peers& peers_;

  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;

  std::mutex mutex_;  // For Bucket::missing and all below.
  std::condition_variable changed_;
  size_t summed_ = 0;  // Buckets of this step.
  bool overlap_ = false;
  bool closing_ = false;
  absl::Status status_;
  std::thread thread_;
};

}  // namespace flatgrad::runtime
