// A training run on disk (see docs/file-format.md). Internal; a failure is refused (refusal.h).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/os.h"
#include "runtime/train/records/history.h"
#include "runtime/train/step/trainer.h"

namespace flatgrad::runtime {

// Words by their subject, such as "seed".
using RunFacts = std::map<std::string, std::string, std::less<>>;

// The subject of a checksum of every sample, which checkpoints of release 1.0 lack.
inline constexpr char kAllData[] = "all data";

// Shuffling and random ops follow from the seed and these counts, and so have no state of their
// own.
struct RunPlace {
  TrainProgress now{.epoch = 1};  // Of the epoch under way.
  std::vector<TrainProgress> epochs;
  LossCurve curve;
};

struct Checkpoint {
  RunFacts facts;
  RunPlace place;
  TrainerState state;
  NamedTensors best;  // The best epoch's weights, if they are kept.
};

void SaveCheckpoint(const Checkpoint& checkpoint, const std::string& path);  // Atomically.

// Its tensors share `bytes`.
Checkpoint ReadCheckpoint(const SharedBytes& bytes);

// Refuses a checkpoint whose tensors have other names or types than those of `state`.
void RequireSameTensors(const Checkpoint& checkpoint, const TrainerState& state);

// Checksums, in hexadecimal.
std::string FingerprintOfNodes(const Graph& graph);
std::string FingerprintOfLeaves(const Graph& graph);
std::string FingerprintOf(const NamedTensors& arrays);
std::string FingerprintOf(const Dataset& data);  // It reads every sample once, a few at a time.

}  // namespace flatgrad::runtime
