#include "io/models/samediff/rules/translation.h"

#include <algorithm>

#include "base/one_of.h"

namespace flatgrad::importers::samediff {
namespace {

// Whether the op's result has that dtype whatever its operands are.
bool Gives(const Node& node, DType dtype) {
  if (node.op == "cast") return node.attrs.at("dtype") == Attr(dtype);
  return dtype == kBool &&
         (IsOneOf(node.op, {"equals", "not_equals", "less", "less_equal", "greater",
                            "greater_equal", "reduce_all", "reduce_any"}) ||
          node.op.starts_with("boolean_") || (node.op == "assert" && node.inputs.size() == 1));
}

}  // namespace

// Input i is the value i.
Translation::Translation(Draft& empty, const Arguments& arguments)
    : NodeWriter(empty), arguments_(arguments), used_(input_count()) {
  for (size_t input = 0; input < input_count(); ++input) draft.AddInput(Fresh("input"));
}

Value Translation::operator[](size_t input) {
  if (!Has(input)) Unsupported("without input ", input);
  used_[input] = true;
  return {&draft, static_cast<ValueId>(input)};
}

Values Translation::Inputs(size_t count) {
  if (count == 0) Unsupported("without inputs");
  Values inputs;
  for (size_t input = 0; input < count; ++input) inputs.push_back((*this)[input]);
  return inputs;
}

Value Translation::Data(size_t input) {
  const std::optional<DType> own = DTypeOf(input);
  const std::optional<DType> result = output_type();
  const Value x = (*this)[input];
  return own && result && !IsFloat(*own) && IsFloat(*result) ? Cast(x, *result) : x;
}

Values Translation::Operands(std::optional<size_t> count) {
  Values operands = {Data(0)};
  if (const Tensor& scalar = arguments_.scalar;
      scalar && !Has(1) && (count ? *count == 2 : arguments_.legacy)) {
    if (scalar.size() != 1) Unsupported("with a scalar of ", scalar.size());
    operands.push_back(CastLike(Constant(scalar.Reshaped({})), operands[0]));
  }
  while (operands.size() < count.value_or(input_count())) operands.push_back(Data(operands.size()));
  return operands;
}

Value Translation::Index(size_t input) {
  const std::optional<DType> own = DTypeOf(input);
  return own && IsFloat(*own) ? Cast((*this)[input], kInt64) : (*this)[input];
}

const Tensor& Translation::Stored(size_t input) {
  const Tensor& stored = arguments_.operands[(*this)[input].id].stored;
  if (!stored) Unsupported("with input ", input, " computed and not stored");
  return stored;
}

Ints Translation::StoredInts(size_t input) {
  const Tensor& stored = Stored(input);
  if (stored.size() > kMaxRank) Unsupported("with ", stored.size(), " numbers in input ", input);
  Ints values;
  for (int64_t i = 0; i < stored.size(); ++i) values.push_back(stored.IntAt(i));
  return values;
}

int64_t Translation::StoredInt(size_t input) {
  const Ints values = StoredInts(input);
  if (values.size() != 1) Unsupported("with ", values.size(), " numbers in input ", input);
  return values[0];
}

int64_t Translation::Int(size_t index, std::optional<int64_t> fallback) const {
  if (index < arguments_.integers.size()) return arguments_.integers[index];
  if (!fallback) Unsupported("without integer argument ", index);
  return *fallback;
}

int64_t Translation::Mode(size_t index, int64_t count, std::optional<int64_t> fallback) const {
  const int64_t mode = Int(index, fallback);
  if (mode < 0 || mode >= count) Unsupported("with ", mode, " as integer argument ", index);
  return mode;
}

Ints Translation::IntList(size_t first, size_t count) const {
  Ints values;
  for (size_t i = 0; i < count; ++i) values.push_back(Int(first + i));
  return values;
}

Ints Translation::IntsFrom(size_t first) const {
  return IntList(first, std::max(arguments_.integers.size(), first) - first);
}

double Translation::Real(size_t index, std::optional<double> fallback) const {
  if (index < arguments_.reals.size()) return arguments_.reals[index];
  if (!fallback) Unsupported("without real argument ", index);
  return *fallback;
}

bool Translation::Bool(size_t index, bool fallback) const {
  return index < arguments_.bools.size() ? arguments_.bools[index] != 0 : fallback;
}

Value Translation::ListFrom(size_t input, size_t first) {
  return Has(input) ? Index(input) : IntsConstant(IntsFrom(first));
}

Value Translation::RealFrom(size_t input, size_t index, Value like,
                            std::optional<double> fallback) {
  return Has(input) ? CastLike((*this)[input], like) : Like(like, Real(index, fallback));
}

std::string Translation::NameFor(absl::string_view role) const {
  return absl::StrCat(role.empty() ? "constant" : role, draft.graph.value_count());
}

// Floats that all agree give their own dtype, so most nodes need no cast.
bool Translation::KeepsDType(DType declared) const {
  return IsFloat(declared) && Has(0) && arguments_.operands[0].dtype == declared &&
         std::ranges::all_of(arguments_.operands, [&](const Operand& operand) {
           return operand.dtype && (operand.dtype == declared || !IsFloat(*operand.dtype));
         });
}

Graph Translation::Finish(Values outputs, bool cast) && {
  if (std::ranges::count(used_, false) > 0) Unsupported("with ", input_count(), " inputs");
  if (cast && outputs.size() < output_count()) Unsupported("with ", output_count(), " outputs");
  std::vector<int> producers = draft.graph.Producers();
  for (size_t index = 0; index < (cast ? output_count() : outputs.size()); ++index) {
    Value output = outputs[index];
    const std::optional<DType> declared = cast ? arguments_.output_types[index] : std::nullopt;
    const int producer = std::exchange(producers[output.id], -1);  // A repeat needs a copy.
    if (declared && !KeepsDType(*declared) &&
        (producer < 0 || !Gives(draft.graph.nodes[producer], *declared))) {
      output = Cast(output, *declared);
    } else if (producer < 0) {
      output = Apply("identity", {output});
    }
    draft.graph.outputs.push_back(output.id);
  }
  return std::move(draft.graph);
}

}  // namespace flatgrad::importers::samediff
