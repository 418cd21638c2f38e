// Finds a text or a regular expression in UTF-8, through PCRE2. Internal; a bad pattern, and a
// search that takes too long, are refused (refusal.h).
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"

namespace flatgrad::text {

// Threads may share it.
class Pattern {
 public:
  static Pattern Literal(absl::string_view text);
  // In the syntax of Oniguruma, in which tokenizers' files have their patterns.
  static Pattern Regex(absl::string_view expression);

  // Gives `take` all of `text`, which must be sound, in order: each match, and each stretch between
  // two. Only a match may be empty.
  void Cut(absl::string_view text,
           absl::FunctionRef<void(absl::string_view part, bool matches)> take) const;

 private:
  Pattern(absl::string_view expression, uint32_t options);

  std::shared_ptr<void> code_;
  bool is_compiled_ = false;  // To machine code.
};

}  // namespace flatgrad::text
