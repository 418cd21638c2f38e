// SIGINT, SIGTERM and SIGHUP as a request to stop at a good moment.
#pragma once

#include "flatgrad/options.h"

namespace flatgrad::cli {

// For the option "cancel".
const Cancellation& StopOfSignals();

// From now on any of them cancels that. Another one, two seconds later, ends the process. One
// that the process was started to ignore, as under nohup, stays ignored, unless it is SIGINT or
// SIGTERM and `insists` is set.
void CatchStopSignals(bool insists);

// Ends the process as the signal would have, so that a shell or scheduler sees the cause.
[[noreturn]] void EndByStopSignal();

}  // namespace flatgrad::cli
