#include "base/wording.h"

#include <vector>

#include "base/name_list.h"
#include "base/spelling.h"

namespace flatgrad::runtime {

std::string QuotedList(absl::Span<const std::string> names, size_t most) {
  return NameList(names, most);
}

std::string DidYouMeanOneOf(absl::string_view name, absl::Span<const std::string> known) {
  return DidYouMean(name, std::vector<absl::string_view>(known.begin(), known.end()));
}

}  // namespace flatgrad::runtime
