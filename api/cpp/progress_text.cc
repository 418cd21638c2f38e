#include "api/cpp/progress_text.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace flatgrad::api {

std::string BarOf(const Progress& now) {
  constexpr int kBarWidth = 24;
  const double part = now.part.value_or(0);
  if (part == 0) {
    return absl::StrFormat("epoch %d/%d  %d samples  loss %.4g  %.0f s", now.epoch, now.epochs,
                           now.samples, now.loss, now.seconds);
  }
  const std::string bar(static_cast<size_t>(kBarWidth * part), '#');
  return absl::StrFormat("epoch %d/%d  [%-*s] %3.0f%%  loss %.4g  %.0f s left", now.epoch,
                         now.epochs, kBarWidth, bar, 100 * part, now.loss,
                         now.seconds * (1 - part) / part);
}

std::string EpochLineOf(const Progress& now) {
  std::string line = absl::StrFormat("epoch %d/%d  loss %#.4g", now.epoch, now.epochs, now.loss);
  if (now.validation_loss)
    absl::StrAppendFormat(&line, "  validation loss %#.4g", *now.validation_loss);
  if (now.accuracy) absl::StrAppendFormat(&line, "  accuracy %.2f%%", 100 * *now.accuracy);
  absl::StrAppendFormat(&line, "  %.2f s", now.seconds);
  const char* separator = "\n  ";
  for (const auto& [name, number] : now.metrics)
    absl::StrAppendFormat(&line, "%s%s %#.4g", std::exchange(separator, "  "),
                          absl::Utf8SafeCEscape(name), number);
  return line;
}

}  // namespace flatgrad::api
