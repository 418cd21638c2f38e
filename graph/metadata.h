// The keys of Graph::metadata that the engine reads. Other keys are kept and ignored.
#pragma once

namespace flatgrad::metadata {

// "true" if a fed shape that differs from the declared one is a warning and not an error.
inline constexpr char kLooseShapes[] = "loose_shapes";

}  // namespace flatgrad::metadata
