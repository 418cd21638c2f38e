#include "base/name_list.h"

#include "base/refusal.h"

namespace flatgrad {

std::string NameList(absl::Span<const std::string> names, size_t most) {
  std::string list;
  for (size_t index = 0; index < names.size(); ++index) {
    if (index == most) return absl::StrCat(list, " and ", names.size() - most, " more");
    const char* separator = index + 1 == names.size() ? " and " : ", ";
    absl::StrAppend(&list, index == 0 ? "" : separator, Quoted(names[index]));
  }
  return list;
}

}  // namespace flatgrad
