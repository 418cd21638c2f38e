// Many arrays as one, which may be larger than memory. Internal.
#pragma once

#include "flatgrad/runtime/data/arrays.h"
#include "flatgrad/runtime/train/dataset.h"

namespace flatgrad::runtime {

// Up to this many bytes of one input may stay in the process's memory once they are read.
inline constexpr int64_t kMaxResidentBytes = int64_t{256} << 20;

// The shards' samples, one shard after another. Refuses (refusal.h) shards whose samples differ in
// type. Past `resident_bytes`, the pages of a mapped file are let go as soon as they are copied.
std::shared_ptr<const Samples> JoinShards(std::vector<Shard> shards,
                                          int64_t resident_bytes = kMaxResidentBytes);

}  // namespace flatgrad::runtime
