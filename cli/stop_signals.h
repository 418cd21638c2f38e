// SIGINT, SIGTERM and SIGHUP as a request to stop at a good moment.
#pragma once

#include <atomic>

namespace flatgrad::cli {

// From now on any of them sets the flag. Another one, two seconds later, ends the process.
const std::atomic<bool>& CatchStopSignals();

// Ends the process as the signal would have, so that a shell or scheduler sees the cause.
[[noreturn]] void EndByStopSignal();

}  // namespace flatgrad::cli
