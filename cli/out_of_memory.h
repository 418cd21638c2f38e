// Keeps a lack of memory or of threads from aborting the command.
#pragma once

namespace flatgrad::cli {

// Such a failure may come where nothing can catch it: in a destructor, or in one of oneTBB's
// threads as it starts the next. After this call it ends the command like any other error.
void ReportUncaughtShortages();

}  // namespace flatgrad::cli
