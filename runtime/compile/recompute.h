// Trades time for memory: the backward pass computes forward values again instead of keeping them.
// Internal.
#pragma once

#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// The forward pass, lines before `turn`, is cut into segments where few bytes cross. Only what
// crosses is kept. When the backward pass first reads any other value of a segment, it computes
// that again, with whatever else of the segment that takes; so no line runs more than twice.
class Recomputation {
 public:
  // `program` must outlive this.
  Recomputation(const Program& program, const Liveness& live, int turn);

  // What the backward pass reads of the forward pass.
  int64_t saved_bytes() const { return saved_before_.back(); }

  // The program with segments that each hold about `segment_bytes` of that. The last one is kept
  // whole. Values keep their ids.
  Program Rewrite(int64_t segment_bytes) const;

  // The program that keeps no value which follows cheaply from others that it keeps, as an
  // activation or a norm does from its operand. That costs about as much as to store them.
  Program RewriteCheaply() const;

 private:
  std::vector<bool> Dropped(int64_t segment_bytes) const;

  const Program& program_;
  int turn_;
  std::vector<bool> computed_;
  std::vector<bool> saved_;
  std::vector<int> last_forward_reader_;  // For each dense value, a line or -1.
  // For each place before a forward line, and the one after the last.
  std::vector<int64_t> saved_before_;
  std::vector<int64_t> crossing_;
};

}  // namespace flatgrad::runtime
