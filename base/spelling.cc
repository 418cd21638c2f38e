#include "base/spelling.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

// Levenshtein's distance, blind to case.
size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t change = absl::ascii_tolower(letter) == absl::ascii_tolower(b[j]) ? 0 : 1;
      const size_t best = std::min({diagonal + change, row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

std::string DidYouMean(absl::string_view name, absl::Span<const absl::string_view> known) {
  // A hint must not hold up a refusal: this many table cells take about 0.2 s.
  int64_t cells_left = 100'000'000;
  size_t to_beat = std::min<size_t>(name.size() / 3 + 1, 3) + 1;
  absl::string_view nearest;
  for (const absl::string_view candidate : known) {
    const auto [shorter, longer] = std::minmax({name.size(), candidate.size()});
    if (longer - shorter >= to_beat) continue;
    cells_left -= static_cast<int64_t>(shorter * longer);
    if (cells_left < 0) break;
    const size_t distance = EditDistance(name, candidate);
    if (distance < to_beat && distance < longer) {
      to_beat = distance;
      nearest = candidate;
    }
  }
  return nearest.empty() ? "" : absl::StrCat(" Did you mean ", Quoted(nearest), "?");
}

std::string DidYouMean(absl::string_view name, absl::Span<const std::string> known) {
  return DidYouMean(name, std::vector<absl::string_view>(known.begin(), known.end()));
}

}  // namespace flatgrad
