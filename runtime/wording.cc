#include "flatgrad/runtime/wording.h"

#include <vector>

#include "flatgrad/graph/refusal.h"
#include "flatgrad/graph/spelling.h"

namespace flatgrad::runtime {

std::string QuotedList(absl::Span<const std::string> names, size_t most) {
  std::string list;
  for (size_t index = 0; index < names.size(); ++index) {
    if (index == most) return absl::StrCat(list, " and ", names.size() - most, " more");
    const char* separator = index + 1 == names.size() ? " and " : ", ";
    absl::StrAppend(&list, index == 0 ? "" : separator, Quoted(names[index]));
  }
  return list;
}

std::string DidYouMeanOneOf(absl::string_view name, absl::Span<const std::string> known) {
  return DidYouMean(name, std::vector<absl::string_view>(known.begin(), known.end()));
}

}  // namespace flatgrad::runtime
