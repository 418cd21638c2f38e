// Lets go of a large trace's tensors, so that it takes little more memory than a gradient does.
// Internal; it may refuse (refusal.h).
//
// On the way forward, a value goes if it is much larger than those from which a few steps make it
// again, as attention's scores are. On the way back, each goes once it has been checked. A value
// that has gone keeps its type and its summary. Whatever still reads its elements, as the search
// for a NaN does, gets them from a second recording that keeps everything.
#pragma once

#include "runtime/debug/trace.h"

namespace flatgrad::debug {

// Makes these forward values again, if they have gone.
void Restore(Trace& trace, const ValueIds& values);

// After each forward step.
void DropWhatIsCheap(Trace& trace);

void Drop(Trace& trace, ValueId value);

// A tensor whose elements are fetched only if they are read.
Tensor Absent(const TensorType& type, std::function<Tensor()> fetch);

}  // namespace flatgrad::debug
