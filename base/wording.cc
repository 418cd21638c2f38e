#include "base/wording.h"

#include "base/refusal.h"

namespace flatgrad {

std::string QuotedList(absl::Span<const std::string> names, size_t most) {
  std::string list;
  for (size_t index = 0; index < names.size(); ++index) {
    if (index == most) return absl::StrCat(list, " and ", names.size() - most, " more");
    const char* separator = index + 1 == names.size() ? " and " : ", ";
    absl::StrAppend(&list, index == 0 ? "" : separator, Quoted(names[index]));
  }
  return list;
}

std::string Counted(int64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace flatgrad
