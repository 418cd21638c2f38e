#include "backends/cpu/plans/region_compounds.h"

#include <algorithm>
#include <array>
#include <bit>

namespace flatgrad::cpu {
namespace {

using kernels::ElementOp;
using kernels::Term;
using Op = Region::Op;

// For each element, by an op in a compound, where it neither loads nor stores.
constexpr double kSavedNs = 0.045;

// A formula on its way to fitting some ops.
struct Match {
  const Term* next;
  std::array<int, kernels::kMaxCompoundTiles> tiles = {Op::kNone, Op::kNone, Op::kNone, Op::kNone};
  std::array<std::optional<float>, kernels::kMaxCompoundNumbers> numbers;
  absl::InlinedVector<int, 12> covered;  // The ops that it does, its last one first.
};

class Matcher {
 public:
  Matcher(std::vector<DraftOp>& ops, std::vector<float>& numbers)
      : ops_(ops), numbers_(numbers), uses_(ops.size()) {
    for (const DraftOp& op : ops) CountUses(op, 1);
  }

  void Run() {
    const absl::Span<const kernels::Compound> compounds = kernels::Compounds();
    for (int index = static_cast<int>(ops_.size()); index-- > 0;) {
      if (IsUnused(index)) {
        CountUses(ops_[index], -1);
      } else if (const std::optional<ElementOp> last = ops_[index].on_floats) {
        for (const kernels::Compound& compound : compounds) {
          if (ElementOp{compound.formula[0].code} == *last && Try(compound, index)) break;
        }
      }
    }
    DropUnused();
  }

 private:
  void CountUses(const Op& op, int change) {
    for (const int operand : op.operands()) uses_[operand] += change;
  }

  bool IsUnused(int index) const {
    const Op& op = ops_[index];
    return uses_[index] == 0 && (op.kind == Op::kSplat || (op.computes() && op.port == Op::kNone));
  }

  bool FitOperands(Match& match, absl::Span<const int> operands) const {
    return std::ranges::all_of(operands, [&](int operand) { return Fit(match, operand); });
  }

  bool Fit(Match& match, int index) const {
    const auto [kind, code] = *match.next++;
    const DraftOp& op = ops_[index];
    if (kind == Term::kTile) {
      if (match.tiles[code] == Op::kNone) match.tiles[code] = index;
      return match.tiles[code] == index;
    }
    if (kind == Term::kNumber) {
      std::optional<float>& number = match.numbers[code];
      if (!number) number = op.number;
      return op.number && std::bit_cast<uint32_t>(*number) == std::bit_cast<uint32_t>(*op.number);
    }
    if (op.on_floats != ElementOp{code} || (op.port != Op::kNone && !match.covered.empty()))
      return false;
    if (std::ranges::count(match.covered, index) == 0) match.covered.push_back(index);
    if (op.on_floats != ElementOp::kAdd && op.on_floats != ElementOp::kMultiply)
      return FitOperands(match, op.operands());
    const Match before = match;
    if (FitOperands(match, op.operands())) return true;
    match = before;
    return FitOperands(match, {op.in[1], op.in[0]});
  }

  // Whether the results on the way to the last are needed by nothing but each other.
  bool IsClosed(const Match& match) const {
    return std::all_of(match.covered.begin() + 1, match.covered.end(), [&](int inner) {
      int64_t uses = 0;
      for (const int user : match.covered) uses += std::ranges::count(ops_[user].operands(), inner);
      return uses == uses_[inner] && std::ranges::count(match.tiles, inner) == 0;
    });
  }

  bool Try(const kernels::Compound& compound, int index) {
    Match match = {compound.formula.data()};
    if (!Fit(match, index) || !IsClosed(match)) return false;
    DraftOp& op = ops_[index];
    CountUses(op, -1);
    op.kind = Op::kCompound;
    op.compound = compound.loop;
    op.any_width = true;
    op.in = match.tiles;
    op.arity = static_cast<uint8_t>(std::ranges::find(op.in, Op::kNone) - op.in.begin());
    op.first_number = static_cast<int32_t>(numbers_.size());
    for (const std::optional<float> number : match.numbers) {
      if (number) numbers_.push_back(*number);
    }
    for (size_t i = 1; i < match.covered.size(); ++i)
      op.element_ns += ops_[match.covered[i]].element_ns - kSavedNs;
    CountUses(op, 1);
    return true;
  }

  void DropUnused() {
    std::vector<int> moved_to(ops_.size());
    int kept = 0;
    for (int index = 0; index < std::ssize(ops_); ++index) {
      if (IsUnused(index)) continue;
      DraftOp& op = ops_[kept] = ops_[index];
      for (int i = 0; i < op.arity; ++i) op.in[i] = moved_to[op.in[i]];
      moved_to[index] = kept++;
    }
    ops_.resize(kept);
  }

  std::vector<DraftOp>& ops_;
  std::vector<float>& numbers_;
  std::vector<int> uses_;  // For each op.
};

}  // namespace

void FormCompounds(std::vector<DraftOp>& ops, std::vector<float>& numbers) {
  Matcher(ops, numbers).Run();
}

}  // namespace flatgrad::cpu
