#include "graph/basis.h"

#include "absl/strings/str_cat.h"

namespace flatgrad {

std::string Describe(const Basis& basis) {
  constexpr const char* kWords[] = {"a guess", "from the file", "from the user"};
  return absl::StrCat(kWords[static_cast<int>(basis.authority)], basis.evidence.empty() ? "" : ": ",
                      basis.evidence);
}

}  // namespace flatgrad
