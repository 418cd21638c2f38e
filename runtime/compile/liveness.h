// Which parts of a program some outputs need. Internal.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ops/primitives/program.h"

namespace flatgrad::runtime {

using ops::Form;
using ops::Id;
using ops::Ids;
using ops::Program;

// Dense values whose elements are at hand, so that their lines need not run.
using KnownValues = absl::flat_hash_map<Id, Tensor>;

struct Liveness {
  std::vector<bool> computed;  // For each dense value: a line must compute it.
  std::vector<int> lines;      // Those lines, in order.
};

Liveness FindLive(const Program& program, absl::Span<const Id> outputs, const KnownValues& known);

}  // namespace flatgrad::runtime
