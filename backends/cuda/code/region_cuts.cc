#include "backends/cuda/code/region_cuts.h"

#include "absl/container/flat_hash_map.h"
#include "base/random.h"

namespace flatgrad::cuda {
namespace {

// Terms that compute or store. A part then compiles in about 0.1 s, and its arguments fit a launch.
constexpr size_t kMostTerms = 96;
constexpr size_t kLeastTerms = kMostTerms / 2;

bool IsLeaf(const Term& term) { return term.kind == Term::kLoad || term.kind == Term::kNumber; }

// The end of the part of `work` that starts at `first`. It is chosen by the terms before it, and
// not by their count, so that it falls on the same place in each repeat.
size_t EndOfPart(const Region& region, absl::Span<const int> work, size_t first) {
  constexpr size_t kTermsLookedAt = 4;
  if (work.size() - first <= kMostTerms) return work.size();
  std::pair<uint64_t, size_t> best = {0, first + kMostTerms};
  for (size_t end = first + kLeastTerms; end <= first + kMostTerms; ++end) {
    // A value is stored in the part that computes it.
    if (region.terms[work[end]].kind == Term::kStore) continue;
    uint64_t mark = 0;
    for (const int index : work.subspan(end - kTermsLookedAt, kTermsLookedAt)) {
      mark = RandomBits(mark, 256 * region.terms[index].kind + region.terms[index].code);
    }
    best = std::max(best, {mark, end});
  }
  return best.second;
}

}  // namespace

std::vector<Region> CutLong(Region region, StepList& list) {
  std::vector<int> work;
  for (int index = 0; index < std::ssize(region.terms); ++index) {
    if (!IsLeaf(region.terms[index])) work.push_back(index);
  }
  if (work.size() <= kMostTerms) return {std::move(region)};

  struct Home {
    size_t part;
    int term;
    std::optional<Place> dense;
  };
  const Ints dense = DenseStrides(region.sizes);
  std::vector<Home> homes(region.terms.size());
  std::vector<Region> parts;
  for (size_t first = 0, end = 0; first < work.size(); first = end) {
    end = EndOfPart(region, work, first);
    Region& part = parts.emplace_back(Region{region.sizes});
    absl::flat_hash_map<int, int> here;
    const auto bring = [&](int index) {
      const Term& term = region.terms[index];
      if (IsLeaf(term)) return part.Add(term);
      Home& home = homes[index];
      if (!home.dense) {
        home.dense = list.Scratch(region.size() * SizeOf(term.dtype));
        parts[home.part].Add({Term::kStore, term.dtype, {home.term}, *home.dense, dense});
      }
      return part.Add({Term::kLoad, term.dtype, {}, *home.dense, dense});
    };
    for (const int index : absl::MakeSpan(work).subspan(first, end - first)) {
      Term term = region.terms[index];
      const bool keeps = term.kind == Term::kStore && term.strides == dense &&
                         homes[term.operands[0]].part + 1 == parts.size();
      if (keeps) homes[term.operands[0]].dense = term.place;
      for (int& operand : term.operands) {
        if (!here.contains(operand)) here.emplace(operand, bring(operand));
        operand = here.at(operand);
      }
      homes[index] = {parts.size() - 1, here[index] = part.Add(std::move(term))};
    }
  }
  return parts;
}

}  // namespace flatgrad::cuda
