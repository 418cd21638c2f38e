// Einstein summation, as views, sums and matrix products.
#include <algorithm>
#include <array>
#include <bitset>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/joined.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// A label is a letter's code, or for an axis under an ellipsis its distance from the ellipsis's
// end.
constexpr int kLabelCount = 128;
static_assert(kMaxRank < 'A');
using LabelSet = std::bitset<kLabelCount>;
using LabelSizes = std::array<int64_t, kLabelCount>;  // -1 for a label that no operand has.

// With more operands than this, searching for the best pair would cost more than it saves.
constexpr size_t kMaxSearchedOperands = 24;

struct Labelled {
  Expr value;
  Ints labels;  // One for each axis.
};

LabelSet SetOf(IntSpan labels) {
  LabelSet set;
  for (const int64_t label : labels) set.set(label);
  return set;
}

Ints Among(IntSpan labels, const LabelSet& set) {
  Ints result;
  for (const int64_t label : labels) {
    if (set[label]) result.push_back(label);
  }
  return result;
}

std::string NameOfLabel(int64_t label) {
  return label < kMaxRank ? "an axis under \"...\""
                          : Quoted(std::string(1, static_cast<char>(label)));
}

struct Subscripts {
  Ints letters;
  std::optional<size_t> ellipsis;  // The number of letters before it.

  Ints Labels(int64_t ellipsis_rank) const {
    Ints labels = letters;
    for (int64_t i = 0; ellipsis && i < ellipsis_rank; ++i)
      labels.insert(labels.begin() + *ellipsis, i);
    return labels;
  }
};

Subscripts Parse(absl::string_view term) {
  Subscripts subscripts;
  for (absl::string_view rest = term; !rest.empty();) {
    if (!subscripts.ellipsis && absl::ConsumePrefix(&rest, "...")) {
      subscripts.ellipsis = subscripts.letters.size();
      continue;
    }
    if (!absl::ascii_isalpha(rest[0])) {
      Refuse("the equation's term ", Quoted(term), " may hold only letters and one \"...\".");
    }
    subscripts.letters.push_back(rest[0]);
    rest.remove_prefix(1);
  }
  return subscripts;
}

Labelled Label(Expr x, absl::string_view term, LabelSizes& sizes) {
  const Subscripts subscripts = Parse(term);
  const int64_t unnamed = x.rank() - std::ssize(subscripts.letters);
  if (unnamed < 0 || (unnamed > 0 && !subscripts.ellipsis)) {
    Refuse("the equation's term ", Quoted(term), " names ", subscripts.letters.size(),
           " axes, but its operand is ", ToString(x), ".");
  }
  const Ints labels = subscripts.Labels(unnamed);
  for (int axis = 0; axis < x.rank(); ++axis) {
    int64_t& size = sizes[labels[axis]];
    const int64_t first = std::ranges::find(labels, labels[axis]) - labels.begin();
    const bool broadcasts = size == -1 || size == 1 || x.dim(axis) == 1;
    if (x.dim(first) != x.dim(axis) || (size != x.dim(axis) && !broadcasts)) {
      Refuse(NameOfLabel(labels[axis]), " has size ", x.dim(axis), " in ", Quoted(term), ": ",
             ToString(x), ", but ", first < axis ? x.dim(first) : size, " before.");
    }
    if (size == -1 || size == 1) size = x.dim(axis);
  }
  return {x, labels};
}

// Without "->", the result has the ellipsis, then the letters used once, in ASCII order.
Ints ResultLabels(std::optional<absl::string_view> term, absl::Span<const Labelled> operands,
                  const LabelSizes& sizes) {
  int64_t ellipsis_rank = 0;
  while (sizes[ellipsis_rank] != -1) ++ellipsis_rank;
  if (!term) {
    std::array<int64_t, kLabelCount> uses = {};
    for (const Labelled& operand : operands) {
      for (const int64_t label : operand.labels) ++uses[label];
    }
    Subscripts once = {.ellipsis = 0};
    for (int letter = 'A'; letter < kLabelCount; ++letter) {
      if (uses[letter] == 1) once.letters.push_back(letter);
    }
    return once.Labels(ellipsis_rank);
  }
  const Ints labels = Parse(*term).Labels(ellipsis_rank);
  for (const int64_t label : labels) {
    if (sizes[label] == -1) Refuse("the result's ", NameOfLabel(label), " is in no operand.");
    if (std::ranges::count(labels, label) > 1)
      Refuse("the result repeats ", NameOfLabel(label), ".");
  }
  return labels;
}

// `x` with its axes in the order of `labels`, which it has all of and no others.
Expr Arranged(const Labelled& x, IntSpan labels) {
  Ints order;
  for (const int64_t label : labels)
    order.push_back(std::ranges::find(x.labels, label) - x.labels.begin());
  return Transpose(x.value, order);
}

// An axis of size 1 broadcasts, which is the same as not having its label.
Labelled WithoutUnitAxes(const Labelled& x) {
  Shape shape;
  Ints labels;
  for (int axis = 0; axis < x.value.rank(); ++axis) {
    if (x.value.dim(axis) == 1) continue;
    shape.push_back(x.value.dim(axis));
    labels.push_back(x.labels[axis]);
  }
  return {Reshape(x.value, shape), labels};
}

// The diagonal of an n x n square is every (n + 1)th of its elements.
Labelled Diagonals(Labelled x) {
  for (int second = 1; second < x.value.rank(); ++second) {
    const int64_t first = std::ranges::find(x.labels, x.labels[second]) - x.labels.begin();
    if (first == second) continue;
    const int64_t n = x.value.dim(first);
    const Expr adjacent = MoveAxis(x.value, second, first + 1);
    Shape shape = adjacent.shape();
    shape.erase(shape.begin() + first);
    shape[first] = n * n;
    x.value = Slice(Reshape(adjacent, shape), first, 0, n, n + 1);
    x.labels.erase(x.labels.begin() + second--);
  }
  return x;
}

Labelled SumAllBut(const Labelled& x, const LabelSet& kept) {
  Ints axes;
  for (int axis = 0; axis < x.value.rank(); ++axis) {
    if (!kept[x.labels[axis]]) axes.push_back(axis);
  }
  if (axes.empty()) return x;
  return {Cast(Sum(x.value, axes), x.value.dtype()), Among(x.labels, kept)};
}

Shape SizesOf(IntSpan labels, const LabelSizes& sizes) {
  Shape shape;
  for (const int64_t label : labels) shape.push_back(sizes[label]);
  return shape;
}

// x y, summed over their shared labels that are not `kept`. A label of only one of them is kept.
Labelled Contract(const Labelled& x, const Labelled& y, const LabelSet& kept,
                  const LabelSizes& sizes) {
  const LabelSet shared = SetOf(x.labels) & SetOf(y.labels);
  const Ints batch = Among(x.labels, shared & kept);
  const Ints depth = Among(x.labels, shared & ~kept);
  const Ints rows = Among(x.labels, ~shared);
  const Ints columns = Among(y.labels, ~shared);
  const Ints labels = Joined(Joined(batch, rows), columns);
  CheckShape(SizesOf(labels, sizes));
  const auto matrices = [&](const Labelled& side, const Ints& down, const Ints& across) {
    const Ints matrix = {ElementCount(SizesOf(down, sizes)), ElementCount(SizesOf(across, sizes))};
    return Reshape(Arranged(side, Joined(Joined(batch, down), across)),
                   Joined(SizesOf(batch, sizes), matrix));
  };
  const Expr a = matrices(x, rows, depth);
  const Expr b = matrices(y, depth, columns);
  return {Reshape(depth.empty() ? a * b : MatMul(a, b), SizesOf(labels, sizes)), labels};
}

// How many of the operands, and the result, have each label.
class LabelUses {
 public:
  void Add(IntSpan labels, int count) {
    for (const int64_t label : labels) uses_[label] += count;
  }
  // The labels that something has besides these two.
  LabelSet Besides(IntSpan x, IntSpan y = {}) const {
    LabelUses others = *this;
    others.Add(x, -1);
    others.Add(y, -1);
    LabelSet set;
    for (int label = 0; label < kLabelCount; ++label) set[label] = others.uses_[label] > 0;
    return set;
  }

 private:
  std::array<int64_t, kLabelCount> uses_ = {};
};

// The pair whose product adds the fewest elements.
std::pair<size_t, size_t> NextPair(absl::Span<const Labelled> operands, const LabelUses& uses,
                                   const LabelSizes& sizes) {
  std::pair<size_t, size_t> best = {operands.size() - 2, operands.size() - 1};
  if (operands.size() > kMaxSearchedOperands) return best;
  double least = std::numeric_limits<double>::infinity();
  for (size_t j = 1; j < operands.size(); ++j) {
    for (size_t i = 0; i < j; ++i) {
      const Labelled& x = operands[i];
      const Labelled& y = operands[j];
      const LabelSet result =
          (SetOf(x.labels) | SetOf(y.labels)) & uses.Besides(x.labels, y.labels);
      double growth = 1;
      for (int label = 0; label < kLabelCount; ++label) {
        if (result[label]) growth *= static_cast<double>(sizes[label]);
      }
      growth -= static_cast<double>(x.value.size() + y.value.size());
      if (growth < least) best = {i, j};
      least = std::min(least, growth);
    }
  }
  return best;
}

Labelled ContractAll(std::vector<Labelled> operands, const Ints& result, const LabelSizes& sizes) {
  LabelUses uses;
  uses.Add(result, 1);
  for (Labelled& operand : operands) {
    operand = Diagonals(WithoutUnitAxes(operand));
    uses.Add(operand.labels, 1);
  }
  for (Labelled& operand : operands) operand = SumAllBut(operand, uses.Besides(operand.labels));
  while (operands.size() > 1) {
    const auto [i, j] = NextPair(operands, uses, sizes);
    Labelled x = operands[i];
    Labelled y = operands[j];
    // The one with the result's last axis goes on the right, which often saves a transpose.
    if (!result.empty() && (SetOf(x.labels) & ~SetOf(y.labels))[result.back()]) std::swap(x, y);
    operands[i] = Contract(x, y, uses.Besides(x.labels, y.labels), sizes);
    uses.Add(x.labels, -1);
    uses.Add(y.labels, -1);
    uses.Add(operands[i].labels, 1);
    operands.erase(operands.begin() + static_cast<ptrdiff_t>(j));
  }
  return operands[0];
}

Expr Einsum(const Call& call) {
  const std::string equation = absl::StrReplaceAll(call.String("equation"), {{" ", ""}});
  const std::vector<absl::string_view> sides = absl::StrSplit(equation, absl::MaxSplits("->", 1));
  const std::vector<absl::string_view> terms = absl::StrSplit(sides[0], ',');
  if (terms.size() != call.inputs().size()) {
    Refuse("the equation ", Quoted(equation), " has ", terms.size(), " terms, but there are ",
           call.inputs().size(), " operands.");
  }
  LabelSizes sizes;
  sizes.fill(-1);
  std::vector<Labelled> operands;
  for (size_t i = 0; i < terms.size(); ++i) operands.push_back(Label(call[i], terms[i], sizes));
  const Ints labels =
      ResultLabels(sides.size() > 1 ? std::optional(sides[1]) : std::nullopt, operands, sizes);
  const Shape shape = SizesOf(labels, sizes);
  CheckShape(shape);
  if (std::ranges::count(sizes, 0) > 0) return Full(call[0], {call[0].dtype(), shape}, 0);
  const Labelled product = ContractAll(std::move(operands), labels, sizes);
  return Reshape(Arranged(product, Among(labels, SetOf(product.labels))), shape);
}

}  // namespace

void AddEinsumOps(OpRegistry& registry) {
  registry.Add({
      .name = "einsum",
      .doc = "Multiplies its operands and sums over the labels that the result lacks, as "
             "NumPy's einsum does: with \"...\", diagonals, an implicit result, and axes of "
             "size 1 that broadcast.",
      .inputs = {Many("x")},
      .attrs = {RequiredAttr("equation", AttrType::kString)},
      .dtypes = kNumbers,
      .expand = Einsum,
      .samples = {R"([2,2]{1,2,3,4} [2,2]{5,6,7,8} equation="ij,jk->ki" -> [2,2]{19,43,22,50})",
                  R"([2,2]{1,2,3,4} equation="ii" -> []{5} <- [2,2]{1,0,0,1})",
                  R"([2,3]{1,2,3,4,5,6} equation="ba" -> [3,2]{1,4,2,5,3,6})",
                  R"([2,2,2]{1,2,3,4,5,6,7,8} equation="iji->ji" -> [2,2]{1,6,3,8})",
                  R"([2]{1,2} [2]{3,4} [2]{5,6} equation="i,i,j->j" -> [2]{55,66})",
                  R"([2,1]{1,2} [3]{1,2,3} equation="ij,j->i" -> [2]{6,12})",
                  R"([2,1,2]{1,2,3,4} [2,2]{1,0,1,1} equation="...i,...i" -> [2,2]{1,3,3,7})",
                  R"([2,0] [0] equation="ij,j" -> [2]{0,0})",
                  R"([2,3,2,4] [2,2,2,4] equation="blhd,bshd->bhls")",
                  R"([2,3] [3,4] [4,2] [] equation="ab,bc,cd,->ad")",
                  R"([2,3,3] equation="...ii->...i")"},
      .rejects = {{R"([2,3] [4] equation="ij,j")", "has size 4"},
                  {R"([2,3] equation="ii")", "has size 3"},
                  {R"([2,3] equation="i")", "names 1 axes"},
                  {R"([2] equation="i,j")", "has 2 terms"},
                  {R"([2] equation="i->j")", "is in no operand"},
                  {R"([2] equation="i->ii")", "repeats"},
                  {R"([2] equation="..i")", "only letters"}},
  });
}

}  // namespace flatgrad::ops
