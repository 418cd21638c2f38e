#include "cli/console.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "api/command/command.h"

namespace flatgrad::cli {
namespace {

bool muted = false;
bool shows_status = false;
bool reader_has_left = false;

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
  if (muted || Write(stdout, text)) return;
  const int error = errno;
  reader_has_left = error == EPIPE;
  if (reader_has_left) return;
  api::Fail({absl::ErrnoToStatusCode(error),
             "cannot write to standard output: " + std::generic_category().message(error)});
}

bool PrintAsText(absl::string_view text) {
  static const bool kIsTerminal = isatty(STDOUT_FILENO) != 0;
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    // U+0080 to U+009F are controls too, and their second byte is their number.
    const bool is_high = kIsTerminal && text[at] == '\xC2' && at + 1 < text.size() &&
                         static_cast<uint8_t>(text[at + 1]) < 0xA0;
    const char letter = text[is_high ? ++at : at];
    if (is_high ||
        (kIsTerminal && absl::ascii_iscntrl(letter) && letter != '\n' && letter != '\t')) {
      absl::StrAppend(&shown, "\\x", absl::Hex(static_cast<uint8_t>(letter), absl::kZeroPad2));
    } else {
      shown += letter;
    }
  }
  Print(shown);
  return !reader_has_left;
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
