// Changes a graph as a whole, so that it still parses and the fuzzer reaches the ops and the
// planner.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/os.h"
#include "graph/graph.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace flatgrad::testing {

// A format that holds a graph.
struct GraphFormat {
  Graph (*read)(const SharedBytes&);
  void (*write)(const Graph&, ByteSink);
  unsigned bytewise_percent;  // How often libFuzzer changes the bytes instead.
};

// These two are as LLVMFuzzerCustomMutator and LLVMFuzzerCustomCrossOver.
size_t MutateFile(const GraphFormat& format, uint8_t* data, size_t size, size_t max_size,
                  unsigned seed);
size_t CrossFiles(const GraphFormat& format, absl::Span<const uint8_t> first,
                  absl::Span<const uint8_t> second, absl::Span<uint8_t> result, unsigned seed);

// Makes the checksum in a .fg file's trailer match, so that changed bytes get to the verifier.
void RepairFgChecksum(absl::Span<uint8_t> file);

}  // namespace flatgrad::testing
