// One kernel that runs several pieces, since each launch costs a microsecond or two however little
// it does. Pieces lie side by side in the grid. One of a single block may also follow another in
// that block, after a barrier.
#pragma once

#include "backends/cuda/code/piece.h"

namespace flatgrad::cuda {

// A kernel's arguments may have 4 KiB, and each piece needs so many words beside its own.
inline constexpr size_t kMostWords = 1024 - 2;
inline constexpr size_t kWordsForEachPiece = 2;

using Sequence = std::vector<const Piece*>;

struct KernelCall {
  std::vector<uint32_t> words;
  std::vector<Touch> touches;  // Whose addresses go into those.
  int64_t blocks = 0;
  int shared_bytes = 0;
};

KernelCall WriteLaunch(absl::Span<const Sequence> sequences, KernelSource& source);

}  // namespace flatgrad::cuda
