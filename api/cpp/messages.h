// Errors and warnings as the API's callers get them. Internal.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "base/brief_mutex.h"

namespace flatgrad::api {

// The engine words its advice for the command. This turns `--new-head` into `option "new_head"`,
// and leaves users' own text alone: names in quotes, and paths.
std::string InOptionWords(absl::string_view message);
std::vector<std::string> InOptionWords(absl::Span<const std::string> messages);

// A user's text as it is, or in quotes if it would break the line or steer a terminal.
std::string OnOneLine(const std::string& text);

// Warnings that wait for a caller to take them. Safe from any thread.
class WarningLog {
 public:
  // One that is waiting already is not added again, nor are any past the first hundred.
  // It throws nothing, and so may be called as an error unwinds.
  void Add(absl::Span<const std::string> warnings);
  // In the words of options.
  std::vector<std::string> Take();

 private:
  runtime::BriefMutex mutex_;
  std::vector<std::string> waiting_;
};

}  // namespace flatgrad::api
