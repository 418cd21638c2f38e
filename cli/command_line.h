// Parses the flags that the table of options gives each verb. CLI11 does so behind this, in one
// file, since its header takes longer to compile than all the rest of the command.
#pragma once

#include "cli/verbs.h"

namespace flatgrad::cli {

// Fills in the takers and options of `invocation`, and returns its verb's action. For --help and
// --version, it prints them and returns null. Bad usage unwinds as in api/command/command.h.
Action ParseCommandLine(int argc, const char* const* argv, api::Invocation& invocation);

}  // namespace flatgrad::cli
