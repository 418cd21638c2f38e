// Many arrays as one, which may be larger than memory. Internal; a misfit is refused (refusal.h).
#pragma once

#include "io/data/samples/arrays.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// An input of up to this many bytes is read into memory.
inline constexpr int64_t kMaxResidentBytes = int64_t{256} << 20;

// Settles which shards each input takes, and in what order. Those given as NAME=FILE replace the
// others. Where two inputs' shards are numbered alike, equal numbers are put in equal places, and a
// shard that has lost its partner is refused. Inputs that are cut differently go by sample.
void PairShards(std::map<std::string, std::vector<Shard>>& inputs);

// The shards' samples, one shard after another, which must agree in type. Past `resident_bytes`
// they stay in their files, and reading one that has since been changed refuses with DATA_LOSS.
std::shared_ptr<const Samples> JoinShards(std::vector<Shard> shards,
                                          int64_t resident_bytes = kMaxResidentBytes);

}  // namespace flatgrad::runtime
