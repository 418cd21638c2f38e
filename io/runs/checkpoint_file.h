// A training run on disk (see docs/file-format.md). Internal; a failure is refused (refusal.h).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/os.h"
#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

void SaveCheckpoint(const Checkpoint& checkpoint, const std::string& path);  // Atomically.

// Its tensors share `bytes`.
Checkpoint ReadCheckpoint(const SharedBytes& bytes);

}  // namespace flatgrad::runtime
