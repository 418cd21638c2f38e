// The command's standard streams. Results go to stdout; warnings, errors and progress to stderr.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace flatgrad::cli {

enum ExitStatus : uint8_t { kDone = 0, kFoundFault = 1, kBadInput = 2 };

// Turns the signal of a mapped file that has shrunk into the message and status of bad input.
void ReportBusErrors();

// From now on only errors are shown, as on all ranks but the first.
void Mute();

// Writes and flushes. Nothing happens once the reader has left; any other failure is an error,
// which unwinds as in api/command/command.h.
void Print(absl::string_view text);
// The same for UTF-8 that a model wrote. A terminal is shown its control characters, and does not
// obey them. Returns whether the reader is still there.
bool PrintAsText(absl::string_view text);

void Warn(absl::Span<const std::string> warnings);
void ReportError(const absl::Status& status);

// Rewrites the last line of a terminal, or clears it for "", as any other writing does. Only if
// CanShowStatus().
void ShowStatus(absl::string_view line);
bool CanShowStatus();

}  // namespace flatgrad::cli
