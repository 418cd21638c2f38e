// Computes only the rows that are read. A classifier takes one position of its last layer, and a
// language model the last, so most of that layer's work would be thrown away. Internal.
#pragma once

#include <vector>

#include "runtime/compile/program_builder.h"

namespace flatgrad::runtime {

// Where only a few rows of a primitive's result reach the outputs, through work that keeps rows
// apart, this adds lines for just those rows. Returns the outputs, or what takes their place.
std::vector<Id> KeepWantedRows(ProgramBuilder& builder, std::vector<Id> outputs);

}  // namespace flatgrad::runtime
