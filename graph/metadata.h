// The keys of Graph::metadata that the engine reads. Other keys are kept and ignored.
#pragma once

namespace flatgrad::metadata {

// "true" if a fed shape that differs from the declared one is a warning and not an error.
inline constexpr char kLooseShapes[] = "loose_shapes";

// The foreign format that the graph was read from, if any. Its dropout and batch norm nodes go into
// training mode only when asked.
inline constexpr char kImportedFrom[] = "imported_from";

// The name of the integer scalar that the graph's random nodes take as their key. Whoever wants new
// numbers on each run, as training does, feeds it.
inline constexpr char kRandomKey[] = "random_key";

// Names, one to a line, of values that only repeat what a branch computes inside. Nothing outside
// it depends on them, so a gradient by one of them is refused, and not given as zero.
inline constexpr char kBranchCopies[] = "branch_copies";

}  // namespace flatgrad::metadata
