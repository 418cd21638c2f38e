// Each verb, in the file of its name, declares its flags and returns its work.
#pragma once

#include "cli/command_line.h"

namespace flatgrad::cli {

Action DefineRun(Flags& flags);
Action DefineGrad(Flags& flags);
Action DefineCheck(Flags& flags);
Action DefineTrain(Flags& flags);
Action DefineBench(Flags& flags);
Action DefineConvert(Flags& flags);
Action DefineInspect(Flags& flags);
Action DefineOps(Flags& flags);

}  // namespace flatgrad::cli
