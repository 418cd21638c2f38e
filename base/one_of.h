// Whether a word, such as an op's name, is in a list that is written in place. Internal.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "absl/strings/string_view.h"

namespace flatgrad {

inline bool IsOneOf(absl::string_view word, std::initializer_list<absl::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

}  // namespace flatgrad
