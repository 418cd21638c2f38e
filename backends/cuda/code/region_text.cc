#include "backends/cuda/code/region_text.h"

#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"

namespace flatgrad::cuda {
namespace {

using absl::SubstituteAndAppend;
using ops::ElementOp;
using ops::ReduceOp;

// For the names in its lists.
#define FLATGRAD_FORMULA
#include "ops/primitives/element_formulas.inc"

std::string FunctionOf(ElementOp op, DType dtype) {
  static const auto& names = *[] {
    auto* all = new std::map<ElementOp, const char*>;
#define FLATGRAD_NAME(name, formula) (*all)[ElementOp::name] = #name;
    FLATGRAD_ORDER_FORMULAS(FLATGRAD_NAME)
    FLATGRAD_FLOAT_FORMULAS(FLATGRAD_NAME)
    FLATGRAD_INTEGER_FORMULAS(FLATGRAD_NAME)
#undef FLATGRAD_NAME
    return all;
  }();
  return absl::StrCat(IsFloat(dtype) ? "Floats::" : "Integers::", names.at(op));
}

class TermWriter {
 public:
  TermWriter(const Region& region, int width, PieceWriter& writer, StepList& list)
      : region_(region),
        width_(width),
        writer_(writer),
        list_(list),
        values_(region.terms.size()) {}

  // All loads come first and all stores last, so that none waits for another.
  std::string Run() && {
    for (size_t index = 0; index < values_.size(); ++index) values_[index] = Write(index);
    return absl::Substitute("$0UNROLL for (int j = 0; j < $1; ++j) {\n$2}\n$3", loads_, width_,
                            lanes_, stores_);
  }

 private:
  // Returns the expression of the term's value for lane j.
  std::string Write(size_t index) {
    const Term& term = region_.terms[index];
    const char* type = TypeName(term.dtype);
    switch (term.kind) {
      case Term::kNumber:
        return writer_.Bits(term.bits, term.dtype);
      case Term::kGiven:
        return "given.at[j]";
      case Term::kLoad:
        return Load(term, index);
      case Term::kCast:
        SubstituteAndAppend(&lanes_, "const $0 v$1 = Cast<$0>($2);\n", type, index,
                            Operand(term, 0));
        break;
      case Term::kElement:
        SubstituteAndAppend(&lanes_, "const $0 v$1 = $2;\n", type, index, Formula(term));
        break;
      case Term::kStore:
        Store(term, index);
        break;
      case Term::kReduce:
        SubstituteAndAppend(&lanes_, "total$0.at[$1] = $2(total$0.at[$1], $3);\n", index,
                            term.strides.back() == 0 ? "0" : "j",
                            Combination(static_cast<ReduceOp>(term.code), term.dtype),
                            Operand(term, 0));
        break;
    }
    return absl::StrCat("v", index);
  }

  const std::string& Operand(const Term& term, int which) const {
    return values_[term.operands[which]];
  }

  std::string Formula(const Term& term) {
    const auto op = static_cast<ElementOp>(term.code);
    if (op == ElementOp::kSelect) {  // Its operands differ in type, and may be 16-bit floats.
      return absl::Substitute("$0 ? $1 : $2", Operand(term, 0), Operand(term, 1), Operand(term, 2));
    }
    const DType dtype = region_.terms[term.operands[0]].dtype;
    if (!IsFloat(dtype) && op >= ElementOp::kDivide && op <= ElementOp::kTruncateMod) {
      const Term& divisor = region_.terms[term.operands[1]];
      if (divisor.kind != Term::kNumber || divisor.bits == 0) {
        const auto refuse = [](const std::vector<Tensor>&) { ops::RefuseDivisionByZero(); };
        SubstituteAndAppend(&lanes_, "if ($0 == 0) *$1 = 1;\n", Operand(term, 1),
                            list_.AddCheck(writer_, {.origin = term.origin, .refuse = refuse}));
      }
    }
    std::vector<absl::string_view> operands;
    for (const int operand : term.operands) operands.push_back(values_[operand]);
    return absl::StrCat(FunctionOf(op, dtype), "(", absl::StrJoin(operands, ", "), ")");
  }

  // Terms with equal strides share an offset.
  std::string OffsetOf(const Term& term) {
    const auto [entry, added] = offsets_.try_emplace(term.strides, offsets_.size());
    if (added)
      SubstituteAndAppend(&loads_, "const Index o$0 = $1;\n", entry->second,
                          Offset(writer_, term.strides));
    return absl::StrCat("o", entry->second);
  }

  bool MovesAsPack(const Term& term) const {
    if (width_ == 1) return true;
    const auto keeps_alignment = [&](int64_t stride) { return stride % width_ == 0; };
    return term.strides.back() == 1 && term.place.Aligns(width_, term.dtype) &&
           std::all_of(term.strides.begin(), term.strides.end() - 1, keeps_alignment);
  }

  std::string Load(const Term& term, size_t index) {
    const std::string offset = OffsetOf(term);
    const std::string from = absl::StrCat(writer_.Reads(term.place, term.dtype), " + ", offset);
    const bool is_one = term.strides.back() == 0;
    if (is_one || MovesAsPack(term)) {
      SubstituteAndAppend(&loads_, "const auto v$0 = Load<$1>($2);\n", index, is_one ? 1 : width_,
                          from);
    } else {
      SubstituteAndAppend(&loads_, "const auto v$0 = Gather<$1>($2, $3);\n", index, width_, from,
                          writer_.Size(term.strides.back()));
    }
    return absl::StrCat("v", index, is_one ? ".at[0]" : ".at[j]");
  }

  void Store(const Term& term, size_t index) {
    const std::string offset = OffsetOf(term);
    const std::string to = absl::StrCat(writer_.Writes(term.place, term.dtype), " + ", offset);
    SubstituteAndAppend(&loads_, "Pack<$0, $1> v$2;\n", TypeName(term.dtype), width_, index);
    SubstituteAndAppend(&lanes_, "v$0.at[j] = $1;\n", index, Operand(term, 0));
    if (MovesAsPack(term)) return SubstituteAndAppend(&stores_, "Store($0, v$1);\n", to, index);
    SubstituteAndAppend(&stores_, "Scatter($0, $1, v$2);\n", to, writer_.Size(term.strides.back()),
                        index);
  }

  const Region& region_;
  const int width_;
  PieceWriter& writer_;
  StepList& list_;
  std::vector<std::string> values_;
  std::map<Ints, size_t> offsets_;
  std::string loads_;
  std::string lanes_;
  std::string stores_;
};

}  // namespace

std::string WriteTerms(const Region& region, int width, PieceWriter& writer, StepList& list) {
  return TermWriter(region, width, writer, list).Run();
}

std::string Combination(ReduceOp op, DType dtype) {
  constexpr ElementOp kOps[] = {ElementOp::kAdd, ElementOp::kMultiply, ElementOp::kMaximum,
                                ElementOp::kMinimum};
  return absl::Substitute("[]($0 a, $0 b) { return $1(a, b); }", TypeName(dtype),
                          FunctionOf(kOps[static_cast<int>(op)], dtype));
}

std::string Identity(ReduceOp op, DType dtype, PieceWriter& writer) {
  // Casts saturate, and a sum of -0 is -0.
  const double identities[] = {-0.0, 1, dtype == kBool ? 0 : -HUGE_VAL, HUGE_VAL};
  return writer.Number(identities[static_cast<int>(op)], dtype);
}

}  // namespace flatgrad::cuda
