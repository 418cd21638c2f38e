#include "io/models/samediff/rules/translation.h"

#include <algorithm>

namespace flatgrad::importers::samediff {
namespace {

// Whether the op's result has that dtype whatever its operands are.
bool Gives(const Node& node, DType dtype) {
  if (node.op == "cast") return node.attrs.at("dtype") == Attr(dtype);
  constexpr absl::string_view kTests[] = {"equals",  "not_equals",    "less",       "less_equal",
                                          "greater", "greater_equal", "reduce_all", "reduce_any"};
  return dtype == kBool &&
         (std::ranges::count(kTests, node.op) > 0 || node.op.starts_with("boolean_") ||
          (node.op == "assert" && node.inputs.size() == 1));
}

}  // namespace

// Input i is the value i.
Translation::Translation(const Arguments& arguments) : arguments_(arguments), used_(input_count()) {
  for (size_t input = 0; input < input_count(); ++input) {
    graph_.leaves.push_back({.value = graph_.Intern(absl::StrCat("input", input))});
  }
}

Value Translation::operator[](size_t input) {
  if (!Has(input)) Unsupported("without input ", input);
  used_[input] = true;
  return {this, static_cast<ValueId>(input)};
}

Values Translation::Inputs(size_t count) {
  if (count == 0) Unsupported("without inputs");
  Values inputs;
  for (size_t input = 0; input < count; ++input) inputs.push_back((*this)[input]);
  return inputs;
}

Value Translation::Data(size_t input) {
  const Value x = (*this)[input];
  const std::optional<DType> own = arguments_.operands[input].dtype;
  const std::optional<DType> result = arguments_.output_types.front();
  return own && result && !IsFloat(*own) && IsFloat(*result) ? Cast(x, *result) : x;
}

Value Translation::Index(size_t input) {
  const Value x = (*this)[input];
  const std::optional<DType> own = arguments_.operands[input].dtype;
  return own && IsFloat(*own) ? Cast(x, kInt64) : x;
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

Value Translation::Constant(Tensor value) {
  const std::string name = absl::StrCat("constant", graph_.value_count());
  return {this, graph_.AppendLeaf(LeafKind::kConstant, name, std::move(value))};
}

Value Translation::IntsConstant(IntSpan values) {
  return Constant(Tensor::FromInts({kInt64, {std::ssize(values)}}, values));
}

Values Translation::ApplyAll(absl::string_view op, absl::Span<const Value> inputs, Attrs attrs,
                             size_t outputs) {
  while (!inputs.empty() && !inputs.back()) inputs.remove_suffix(1);
  Node node = {.op = std::string(op), .attrs = std::move(attrs)};
  for (const Value input : inputs) node.inputs.push_back(input.id);
  Values results;
  for (size_t output = 0; output < outputs; ++output) {
    node.outputs.push_back(graph_.AddUnique(absl::StrCat(op, graph_.value_count())));
    results.push_back({this, node.outputs.back()});
  }
  node.name = graph_.NameOf(node.outputs.front());
  graph_.nodes.push_back(std::move(node));
  return results;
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
  std::vector<int> producers = graph_.Producers();
  for (size_t index = 0; index < (cast ? output_count() : outputs.size()); ++index) {
    Value output = outputs[index];
    const std::optional<DType> declared = cast ? arguments_.output_types[index] : std::nullopt;
    const int producer = std::exchange(producers[output.id], -1);  // A repeat needs a copy.
    if (declared && !KeepsDType(*declared) &&
        (producer < 0 || !Gives(graph_.nodes[producer], *declared))) {
      output = Cast(output, *declared);
    } else if (producer < 0) {
      output = Apply("identity", {output});
    }
    graph_.outputs.push_back(output.id);
  }
  return std::move(graph_);
}

Value Apply(absl::string_view op, absl::Span<const Value> inputs, Attrs attrs) {
  const auto* present = std::ranges::find_if(inputs, [](Value x) { return static_cast<bool>(x); });
  return present->translation->ApplyAll(op, inputs, std::move(attrs), 1).front();
}

Value Like(Value x, double number) { return CastLike(x.translation->Number(number), x); }
Value CastLike(Value x, Value like) { return Apply("cast_like", {x, like}); }
Value Cast(Value x, DType dtype) { return Apply("cast", {x}, {{"dtype", dtype}}); }
Value Reshape(Value x, Ints shape) { return Apply("reshape", {x}, {{"shape", std::move(shape)}}); }
Value Where(Value condition, Value x, Value y) { return Apply("where", {condition, x, y}); }

Value Transpose(Value x, Ints permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  return Apply("transpose", {x}, {{"permutation", std::move(permutation)}});
}

Value Concat(absl::Span<const Value> pieces, int64_t axis) {
  return Apply("concat", pieces, {{"axis", axis}});
}

Value AlignTo(Value x, Value like, Ints axes) {
  return Apply("align_to", {x, like}, {{"axes", std::move(axes)}});
}

Value ExpandDims(Value x, int64_t axis) { return Apply("expand_dims", {x}, {{"axes", axis}}); }
Value Squeeze(Value x, int64_t axis) { return Apply("squeeze", {x}, {{"axes", axis}}); }

Values SplitEvenly(Value x, int64_t axis, size_t pieces) {
  return x.translation->ApplyAll("split", {x}, {{"axis", axis}}, pieces);
}

Value MatMul(Value a, Value b, bool transpose_a, bool transpose_b) {
  Attrs attrs;
  if (transpose_a) attrs.Set("transpose_a", true);
  if (transpose_b) attrs.Set("transpose_b", true);
  return Apply("matmul", {a, b}, std::move(attrs));
}

Value Abs(Value x) { return Apply("abs", {x}); }
Value Clip(Value x, double low, double high) {
  return Apply("clip", {x}, {{"min", low}, {"max", high}});
}

Value ShapeOf(Value x) { return Apply("shape_of", {x}); }
Value SizeAt(Value x, int64_t axis) {
  return Apply("gather", {ShapeOf(x), x.translation->IntConstant(axis)});
}
Value AsList(Value x) { return Reshape(Cast(x, kInt64), {-1}); }
Value Arange(Value count) {
  return Apply("range", {count.translation->IntConstant(0), Cast(count, kInt64),
                         count.translation->IntConstant(1)});
}
Value ReshapeLike(Value x, Value like) { return Apply("reshape", {x, ShapeOf(like)}); }
Value IsListed(Value x, Value axes) {
  const Value rank = Apply("size", {ShapeOf(x)});
  const Value listed = AsList(axes);
  const Value counted = Where(listed < 0, listed + rank, listed);
  return Apply("reduce_any", {Apply("equals", {ExpandDims(Arange(rank), 1), counted})},
               {{"axes", 1}});
}

Value operator+(Value x, Value y) { return Apply("add", {x, y}); }
Value operator-(Value x, Value y) { return Apply("subtract", {x, y}); }
Value operator*(Value x, Value y) { return Apply("multiply", {x, y}); }
Value operator/(Value x, Value y) { return Apply("divide", {x, y}); }
Value operator<(Value x, double y) { return Apply("less", {x, Like(x, y)}); }
Value operator==(Value x, double y) { return Apply("equals", {x, Like(x, y)}); }
Value operator+(Value x, double y) { return x + Like(x, y); }
Value operator-(double x, Value y) { return Like(y, x) - y; }
Value operator*(double x, Value y) { return Like(y, x) * y; }

}  // namespace flatgrad::importers::samediff
