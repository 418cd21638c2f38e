#include "cli/console.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "api/command/command.h"

namespace flatgrad::cli {
namespace {

bool muted = false;
bool shows_status = false;

bool Write(std::FILE* stream, absl::string_view text) {
  if (std::exchange(shows_status, false)) ShowStatus("");
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

}  // namespace

void ReportBusErrors() {
  std::signal(SIGBUS, [](int) {
    constexpr char kMessage[] = "DATA_LOSS: the model was changed while it was in use.\n";
    std::ignore = write(STDERR_FILENO, kMessage, sizeof kMessage - 1);
    std::_Exit(kBadInput);
  });
}

void Mute() { muted = true; }

void Print(absl::string_view text) {
  if (muted || Write(stdout, text) || errno == EPIPE) return;
  const int error = errno;
  api::Fail({absl::ErrnoToStatusCode(error),
             "cannot write to standard output: " + std::generic_category().message(error)});
}

void Warn(absl::Span<const std::string> warnings) {
  constexpr size_t kMostShown = 10;
  if (muted) return;
  for (const std::string& warning : warnings.subspan(0, kMostShown)) {
    Write(stderr, absl::StrCat("warning: ", warning, "\n"));
  }
  if (warnings.size() > kMostShown) {
    Write(stderr, absl::StrCat("and ", warnings.size() - kMostShown, " more warnings\n"));
  }
}

void ReportError(const absl::Status& status) { Write(stderr, status.ToString() + "\n"); }

void ShowStatus(absl::string_view line) {
  shows_status = false;
  Write(stderr, absl::StrCat("\r", line, "\x1b[K"));
  shows_status = !line.empty();
}

bool CanShowStatus() { return !muted && isatty(STDERR_FILENO) != 0; }

}  // namespace flatgrad::cli
