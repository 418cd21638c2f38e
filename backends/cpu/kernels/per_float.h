// How a table of vector loops for float and its twin for double are looked up together.
#pragma once

namespace flatgrad::kernels {

// It converts to whichever of the two its user names.
template <template <typename> class Loops>
struct PerFloat : Loops<float>, Loops<double> {};

}  // namespace flatgrad::kernels
