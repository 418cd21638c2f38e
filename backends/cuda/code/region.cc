// How a region's elements are shared out among threads.
#include "backends/cuda/code/region.h"

#include <algorithm>
#include <map>

#include "absl/strings/substitute.h"
#include "backends/cuda/code/region_cuts.h"
#include "backends/cuda/code/region_text.h"
#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using absl::SubstituteAndAppend;

constexpr size_t kMostEpilogueTerms = 40;
constexpr double kTermNs = 8;  // For each that follows another.

// The sums of one thread. Their count depends on the shape alone, and so do the bits.
constexpr int64_t kUsualTurns = 4;
constexpr int64_t kMostTurnsUnsplit = 16;  // Beyond it, another pass costs less than it saves.
constexpr int64_t kMostTurns = 256;        // So that float32 sums stay accurate.
constexpr int64_t kEnoughBlocks = 4 * kBlocksThatFill;

bool Reduces(const Term& term) { return term.kind == Term::kReduce; }

// Four elements a thread move memory fastest. A small region is done sooner with more threads.
int WidthOf(const Region& region) {
  constexpr int64_t kLarge = 1 << 16;
  const bool is_short = region.terms.size() <= kMostEpilogueTerms;
  return region.sizes.back() % 4 == 0 && region.size() > (is_short ? kThreads : kLarge) ? 4 : 1;
}

std::string LabelOf(const Region& region) {
  const auto count = std::ranges::count_if(region.terms, &Term::computes);
  return absl::StrCat(count == 0 ? "copy " : absl::StrCat(count, " fused "),
                      ToString(region.sizes));
}

// An operand that lies the other way round would give each thread a sector of its own. So the last
// axis is cut into runs, and the operand's inner axis goes next to them: a block then covers a
// square, whose sectors its threads share through the cache.
void WalkInSquares(Region& region) {
  const auto crosses = [](const Term& term) {
    return term.touches_memory() && std::abs(term.strides.back()) > 4 &&
           std::ranges::count(term.strides, 1) > 0;
  };
  const auto crossing = std::ranges::find_if(region.terms, crosses);
  if (crossing == region.terms.end()) return;
  const int64_t inner = std::ranges::find(crossing->strides, 1) - crossing->strides.begin();
  const int64_t length = region.sizes.back();
  int64_t run = std::min<int64_t>(length, 32);
  while (length % run != 0 || (length % 4 == 0 && run % 4 != 0)) --run;
  if (run < 4) return;
  const auto rearrange = [&](Ints& values, int64_t of_runs) {
    const int64_t last = std::exchange(values.back(), of_runs);
    const int64_t moved = values[inner];
    values.erase(values.begin() + inner);
    values.insert(values.end(), {moved, last});
  };
  for (Term& term : region.terms) {
    if (term.touches_memory()) rearrange(term.strides, term.strides.back() * run);
  }
  rearrange(region.sizes, length / run);
  region.sizes.back() = run;
  region = std::move(region).Simplified();
}

std::string WriteElements(const Region& region, int width, PieceWriter& writer, StepList& list) {
  std::string text = Coordinates(writer, "at", region.sizes, Iota(std::ssize(region.sizes)));
  return text += WriteTerms(region, width, writer, list);
}

void AddElements(Region region, StepList& list) {
  WalkInSquares(region);
  const int width = WidthOf(region);
  PieceWriter writer(list.wide);
  std::string body =
      Substitute("const Index at = (block * kThreads + threadIdx.x) * $0;\nif (at >= $1) return;\n",
                 width, writer.Size(region.size()));
  body += WriteElements(region, width, writer, list);
  list.Add(
      std::move(writer).Finish(body, DivideRoundingUp(region.size(), int64_t{kThreads} * width)),
      LabelOf(region), 0, kTermNs * static_cast<double>(region.terms.size()));
}

// Leaves a reduction to a region of its own, which reads what this one stores in its place.
void Postpone(Region& region, int index, StepList& list, std::vector<Region>& later) {
  Term reduction = region.terms[index];
  const Ints dense = DenseStrides(region.sizes);
  Term source = region.terms[reduction.operands[0]];
  const auto stored = std::ranges::find_if(region.terms, [&](const Term& term) {
    return term.kind == Term::kStore && term.operands == reduction.operands &&
           term.strides == dense;
  });
  region.terms[index] = {Term::kNumber, reduction.dtype};  // Nothing reads it.
  if (stored != region.terms.end()) {
    source = {Term::kLoad, reduction.dtype, {}, stored->place, dense};
  } else if (source.kind != Term::kLoad && source.kind != Term::kNumber) {
    source = {Term::kLoad,
              reduction.dtype,
              {},
              list.Scratch(region.size() * SizeOf(reduction.dtype)),
              dense};
    region.terms[index] = {Term::kStore, reduction.dtype, reduction.operands, source.place, dense};
  }
  reduction.operands = {0};
  later.push_back({region.sizes, {std::move(source), std::move(reduction)}});
}

// A block's threads are kept_lanes() x folded_lanes, and each takes some turns along what is
// folded. Those that neighbour in memory neighbour in the block.
class Reduction {
 public:
  // Reductions that fold other axes than most do are postponed, unless they fold all.
  Reduction(Region region, StepList& list) : region_(std::move(region)), list_(list) {
    std::map<Ints, int> votes;
    for (const Term& term : region_.terms) {
      if (Reduces(term) && !FoldsAll(term)) ++votes[term.strides];
    }
    Ints strides(region_.sizes.size());
    if (!votes.empty())
      strides =
          std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
    for (int index = 0; index < std::ssize(region_.terms); ++index) {
      const Term& term = region_.terms[index];
      if (Reduces(term) && !FoldsAll(term) && term.strides != strides)
        Postpone(region_, index, list, later_);
    }
    for (int axis = 0; axis < std::ssize(strides); ++axis) {
      (strides[axis] == 0 ? folded_axes_ : kept_axes_).push_back(axis);
      (strides[axis] == 0 ? folded_ : kept_) *= region_.sizes[axis];
    }
    along_rows_ = strides.back() == 0;
    width_ = WidthOf(region_);
    ChooseLanes();
  }

  void Add() && {
    PieceWriter writer(list_.wide);
    writer.Shares(kThreads * sizeof(double));
    std::string body = Start(writer);
    std::string end;
    for (int index = 0; index < std::ssize(region_.terms); ++index) {
      const Term& term = region_.terms[index];
      if (!Reduces(term)) continue;
      SubstituteAndAppend(
          &body, "Pack<$0, $1> total$2;\nUNROLL for (auto& each : total$2.at) each = $3;\n",
          TypeName(term.dtype), term.strides.back() == 0 ? 1 : width_, index,
          Identity(static_cast<ops::ReduceOp>(term.code), term.dtype, writer));
      end += End(index, writer);
    }
    body += Turns(writer) + end;
    const int64_t turns = DivideRoundingUp(stretch_, int64_t{folded_lanes_} * folded_step());
    list_.Add(
        std::move(writer).Finish(body, blocks()), LabelOf(region_), 0,
        static_cast<double>(turns) * (200 + kTermNs * static_cast<double>(region_.terms.size())));
    for (Region& region : later_) AddRegion(std::move(region), list_);
  }

 private:
  static bool FoldsAll(const Term& term) {
    return std::ranges::count(term.strides, 0) == std::ssize(term.strides);
  }

  int kept_lanes() const { return kThreads / folded_lanes_; }
  int kept_step() const { return along_rows_ ? 1 : width_; }
  int folded_step() const { return along_rows_ ? width_ : 1; }
  int64_t kept_blocks() const {
    return DivideRoundingUp(kept_, int64_t{kept_lanes()} * kept_step());
  }
  int64_t blocks() const { return kept_blocks() * parts_; }

  void ChooseLanes() {
    const int64_t kept = kept_ / kept_step();
    const int64_t folded = folded_ / folded_step();
    // Columns are read 32 packs at a time, or 8 where that saves a pass.
    const int most = along_rows_ ? kThreads : folded <= 32 * kMostTurnsUnsplit ? 32 : 8;
    folded_lanes_ =
        PowerOfTwoFor(DivideRoundingUp(folded, kUsualTurns), 1, along_rows_ ? kThreads : 8);
    while (folded_lanes_ < std::min<int64_t>(most, folded) && kept_blocks() < kBlocksThatFill)
      folded_lanes_ *= 2;
    folded_lanes_ = std::max(folded_lanes_, kThreads / PowerOfTwoFor(kept, 1, kThreads));

    const int64_t turns = DivideRoundingUp(folded, folded_lanes_);
    int64_t parts = DivideRoundingUp(turns, kMostTurns);
    // What the region stores is wanted before its sums are, and does not wait for their second
    // pass.
    const bool stores = std::ranges::count(region_.terms, Term::kStore, &Term::kind) > 0;
    if (turns > (stores ? kUsualTurns : kMostTurnsUnsplit)) {
      parts = std::max(parts,
                       std::min(turns / (stores ? 2 : kUsualTurns), kEnoughBlocks / kept_blocks()));
    }
    stretch_ = DivideRoundingUp(turns, parts) * folded_lanes_ * folded_step();
    parts_ = DivideRoundingUp(folded_, stretch_);
  }

  std::string Start(PieceWriter& writer) const {
    const int minor = along_rows_ ? folded_lanes_ : kept_lanes();
    const char* const lanes[] = {"/", "%"};
    return Substitute(
        "Index part = block;\n"
        "const Index kept = ($0.Peel(part) * $1 + threadIdx.x $2 $3) * $4, all_kept = $5;\n"
        "const int lane = threadIdx.x $6 $3;\n",
        writer.By(kept_blocks()), kept_lanes(), lanes[along_rows_ ? 0 : 1], minor, kept_step(),
        writer.Size(kept_), lanes[along_rows_ ? 1 : 0]);
  }

  std::string Turns(PieceWriter& writer) const {
    std::string text =
        "if (kept < all_kept) {\n" + Coordinates(writer, "kept", region_.sizes, kept_axes_);
    SubstituteAndAppend(
        &text,
        "const Index first = part * $0, end = first + Least($1 - first, $0);\n"
        "_Pragma(\"unroll $2\") for (Index at = first + lane * $3; at < end; at += $4) {\n",
        writer.Size(stretch_), writer.Size(folded_), region_.terms.size() <= 8 ? 4 : 1,
        folded_step(), folded_lanes_ * folded_step());
    text += Coordinates(writer, "at", region_.sizes, folded_axes_);
    return text + WriteTerms(region_, width_, writer, list_) + "}\n}\n";
  }

  // The block's total goes to the result, or to an array of parts that another pass folds.
  std::string End(int index, PieceWriter& writer) {
    const Term& term = region_.terms[index];
    const bool all = FoldsAll(term);
    const int64_t parts = all ? blocks() : parts_;
    const int64_t count = all ? 1 : kept_;
    Place place = term.place;
    if (parts > 1) {
      place = list_.Scratch(parts * count * SizeOf(term.dtype));
      later_.push_back({{parts, count},
                        {{Term::kLoad, term.dtype, {}, place, {count, 1}},
                         {Term::kReduce, term.dtype, {0}, term.place, {0, 1}, term.code}}});
    }
    return Substitute(
        "UNROLL for (auto& each : total$0.at) each = Fold<$1, $2>(each, $3);\nif ($4) Store($5 + "
        "$6, total$0);\n",
        index, all || along_rows_ ? 1 : kept_lanes(),
        !all && along_rows_ ? folded_lanes_ : kThreads,
        Combination(static_cast<ops::ReduceOp>(term.code), term.dtype),
        all ? "threadIdx.x == 0" : "lane == 0 && kept < all_kept", writer.Writes(place, term.dtype),
        all ? "block" : "(part * all_kept + kept)");
  }

  Region region_;
  StepList& list_;
  std::vector<Region> later_;
  Ints kept_axes_;
  Ints folded_axes_;
  int64_t kept_ = 1;
  int64_t folded_ = 1;
  bool along_rows_;  // The last axis is folded.
  int width_;
  int folded_lanes_ = 1;
  int64_t stretch_ = 0;  // Of what is folded, for one block.
  int64_t parts_ = 1;
};

}  // namespace

Region Region::Simplified() && {
  const auto erase = [&](size_t axis) {
    sizes.erase(sizes.begin() + axis);
    for (Term& term : terms) {
      if (term.touches_memory()) term.strides.erase(term.strides.begin() + axis);
    }
  };
  for (size_t axis = sizes.size(); axis-- > 0;) {
    const auto continues = [&](const Term& term) {
      return !term.touches_memory() ||
             term.strides[axis] == term.strides[axis + 1] * sizes[axis + 1];
    };
    if (sizes[axis] == 1) {
      erase(axis);
    } else if (axis + 1 < sizes.size() && std::ranges::all_of(terms, continues)) {
      sizes[axis + 1] *= sizes[axis];
      erase(axis);
    }
  }
  if (sizes.empty()) {
    sizes = {1};
    for (Term& term : terms) {
      if (term.touches_memory()) term.strides = {0};
    }
  }
  return std::move(*this);
}

void AddRegion(Region region, StepList& list) {
  for (Region& whole : CutLong(std::move(region), list)) {
    Region part = std::move(whole).Simplified();
    if (std::ranges::any_of(part.terms, Reduces)) {
      Reduction(std::move(part), list).Add();
    } else {
      AddElements(std::move(part), list);
    }
  }
}

void AddCopy(Place from, DType source, Place to, const TensorType& type, StepList& list) {
  AddRegion({{type.size()},
             {{Term::kLoad, source, {}, from, {1}},
              {Term::kCast, type.dtype, {0}},
              {Term::kStore, type.dtype, {1}, to, {1}}}},
            list);
}

bool FitsEpilogue(const Region& region) { return region.terms.size() <= kMostEpilogueTerms; }

std::string WriteEpilogue(Region region, int width, PieceWriter& writer, StepList& list,
                          std::vector<Region>& later) {
  for (int index = 0; index < std::ssize(region.terms); ++index) {
    if (Reduces(region.terms[index])) Postpone(region, index, list, later);
  }
  region = std::move(region).Simplified();
  const char* type = TypeName(std::ranges::find(region.terms, Term::kGiven, &Term::kind)->dtype);
  if (region.sizes.back() % width == 0) {
    return Substitute("[&](Index at, const Pack<$0, $1>& given) {\n$2}", type, width,
                      WriteElements(region, width, writer, list));
  }
  return Substitute(
      "[&](Index first, const Pack<$0, $1>& all) {\nUNROLL for (int k = 0; k < $1; ++k) {\n"
      "const Index at = first + k;\nconst Pack<$0, 1> given = {all.at[k]};\n$2}\n}",
      type, width, WriteElements(region, 1, writer, list));
}

}  // namespace flatgrad::cuda
