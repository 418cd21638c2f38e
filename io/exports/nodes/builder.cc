#include "io/exports/nodes/builder.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/refusal.h"
#include "io/models/onnx/file/written.h"

namespace flatgrad::exporting {
namespace {

bool IsAmong(absl::string_view op, absl::string_view ops) {
  return absl::StrContains(ops, absl::StrCat(" ", op, " "));
}

// ONNX Runtime moves every dtype, but computes in few.
DType WorkingDType(absl::string_view op, DType dtype, const Attrs& attrs) {
  if (IsAmong(op,
              " And Cast Concat Gather GatherElements Identity If Loop NonZero Not Or Reshape "
              "Shape Size Slice Transpose Unsqueeze Xor ") ||
      (op == "Expand" && dtype != kBFloat16) ||
      (op == "ScatterElements" && !attrs.Find("reduction"))) {
    return dtype;
  }
  if (IsFloat(dtype)) return IsHalf(dtype) ? kFloat32 : dtype;
  if (dtype == kUInt64 && IsAmong(op, " Abs BitShift Div Less LessOrEqual Max Min Mod Sign "))
    return dtype;
  return SizeOf(dtype) < 4 || dtype == kInt32 ? kInt32 : kInt64;
}

}  // namespace

DType Value::dtype() const { return builder->slots[id].dtype; }

Value Builder::NewSlot(Slot slot) {
  slots.push_back(std::move(slot));
  return {this, static_cast<int>(slots.size()) - 1};
}

Value Builder::Input(DType dtype, Shape shape, std::vector<std::string> names) {
  const Value input = NewSlot({dtype, open_});
  graphs[open_].inputs.push_back({input, std::move(shape), std::move(names)});
  return input;
}

Value Builder::Stored(Tensor tensor) { return NewSlot({tensor.dtype(), 0, -1, std::move(tensor)}); }

// A large one is known by its address, which stays taken since its slot holds it.
Value Builder::Constant(Tensor tensor) {
  constexpr int64_t kMostBytesCompared = 1 << 16;
  std::string key = ToString(tensor.type());
  if (tensor.bytes() <= kMostBytesCompared) {
    absl::StrAppend(&key, BytesOf(tensor));
  } else {
    absl::StrAppend(&key, reinterpret_cast<intptr_t>(tensor.data()));
  }
  const auto [entry, added] = known_.try_emplace(std::move(key), slots.size());
  return added ? Stored(std::move(tensor)) : Value{this, entry->second};
}

Value Builder::List(IntSpan values) {
  return Constant(Tensor::FromInts({kInt64, {std::ssize(values)}}, values));
}

Values Builder::AddAsItIs(absl::string_view op, ValueSpan inputs, const Attrs& attrs,
                          absl::Span<const DType> results) {
  std::string key = absl::StrCat(op, " ", results.size(), " ", attrs.ToString());
  for (const Value input : inputs) absl::StrAppend(&key, " ", input ? input.id : -1);
  const auto [entry, added] = known_.try_emplace(std::move(key));
  if (!added && steps[entry->second].attrs == attrs && Sees(steps[entry->second].outputs[0])) {
    return steps[entry->second].outputs;
  }
  entry->second = static_cast<int>(steps.size());
  Values outputs;
  for (const DType dtype : results) outputs.push_back(NewSlot({dtype, open_, entry->second}));
  steps.push_back({std::string(op), {inputs.begin(), inputs.end()}, outputs, attrs, origin});
  return outputs;
}

Values Builder::Add(absl::string_view op, ValueSpan inputs, const Attrs& attrs,
                    absl::Span<const DType> results) {
  // Where a layer norm's pieces start at a cast of 16-bit floats, ONNX Runtime's optimiser joins
  // them into a node of mixed dtypes, and then refuses the file. A copy hides that start.
  if (const int step = slots[inputs[0].id].step; op == "ReduceMean" && inputs.size() == 1 &&
                                                 step >= 0 && steps[step].op == "Cast" &&
                                                 IsHalf(steps[step].inputs[0].dtype())) {
    return Add(op, {Op("Sum", {inputs[0]})}, attrs, results);
  }
  const size_t first = op == "Where" ? 1 : 0;
  const DType dtype = inputs[first].dtype();
  const DType wide = WorkingDType(op, dtype, attrs);
  if (wide == dtype) return AddAsItIs(op, inputs, attrs, results);
  Values operands(inputs.begin(), inputs.end());
  for (Value& operand : absl::MakeSpan(operands).subspan(first)) {
    if (operand && operand.dtype() == dtype) operand = Cast(operand, wide);
  }
  std::vector<DType> widened(results.begin(), results.end());
  if (!IsAmong(op, " Equal Less LessOrEqual ")) std::ranges::replace(widened, dtype, wide);
  Values outputs = AddAsItIs(op, operands, attrs, widened);
  for (size_t index = 0; index < outputs.size(); ++index) {
    outputs[index] = Cast(outputs[index], results[index]);
  }
  return outputs;
}

Value Builder::Copy(Value value) {
  const Value copy = NewSlot({value.dtype(), open_, static_cast<int>(steps.size())});
  steps.push_back({"Identity", {value}, {copy}, {}, origin});
  return copy;
}

void Builder::Begin() {
  graphs.push_back({.around = open_});
  open_ = static_cast<int>(graphs.size()) - 1;
}

// Each output must come from a node of the subgraph's own.
Value Builder::End(std::vector<Declared> outputs) {
  for (Declared& output : outputs) output.value = Copy(output.value);
  const int ended = std::exchange(open_, graphs[open_].around);
  graphs[ended].outputs = std::move(outputs);
  graphs[ended].is_open = false;
  return NewSlot({.dtype = kBool, .graph = open_, .subgraph = ended});
}

Value Like(Value like, double number) {
  return like.builder->Constant(Tensor::Scalar(like.dtype(), number));
}

Value Op(const char* op, std::initializer_list<Term> operands, const Attrs& attrs) {
  Value last;
  for (const Term& operand : operands) last = operand.value() ? operand.value() : last;
  Values inputs;
  for (const Term& operand : operands) {
    inputs.push_back(operand.value() ? operand.value() : Like(last, operand.number));
  }
  DType dtype = inputs[absl::string_view(op) == "Where" ? 1 : 0].dtype();
  if (IsAmong(op, " Equal IsNaN Less LessOrEqual ")) dtype = kBool;
  if (IsAmong(op, " ArgMax ArgMin NonZero Shape ")) dtype = kInt64;
  return last.builder->Add(op, inputs, attrs, {dtype})[0];
}

Value Op(const char* op, std::initializer_list<Term> operands) { return Op(op, operands, {}); }

Value OpAlong(const char* op, int64_t axis, std::initializer_list<Term> operands) {
  return Op(op, operands, {{"axis", axis}});
}

Value operator-(Value x) { return Op("Neg", {x}); }
Value operator+(Term a, Term b) { return Op("Add", {a, b}); }
Value operator-(Term a, Term b) { return Op("Sub", {a, b}); }
Value operator*(Term a, Term b) { return Op("Mul", {a, b}); }
Value operator/(Term a, Term b) { return Op("Div", {a, b}); }
Value operator<(Term a, Term b) { return Op("Less", {a, b}); }
Value operator<=(Term a, Term b) { return Op("LessOrEqual", {a, b}); }
Value Equal(Term a, Term b) { return Op("Equal", {a, b}); }
Value And(Value a, Value b) { return Op("And", {a, b}); }
Value Or(Value a, Value b) { return Op("Or", {a, b}); }
Value Not(Value x) { return Op("Not", {x}); }
Value IsNan(Value x) { return Op("IsNaN", {x}); }
Value Where(Value condition, Term a, Term b) { return Op("Where", {condition, a, b}); }

Value Cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return x.builder->Add("Cast", {x}, {{"to", importers::onnx_format::NumberOf(dtype)}}, {dtype})[0];
}

Value Reduce(const char* op, Value x, IntSpan axes) {
  return Op(op, {x}, {{"axes", Ints(axes.begin(), axes.end())}});
}

Value Sum(Value x, IntSpan axes) { return Op("ReduceSum", {x, x.builder->List(axes)}); }

Value Transpose(Value x, IntSpan permutation) {
  Ints order(permutation.begin(), permutation.end());
  const int step = x.builder->slots[x.id].step;
  if (step >= 0 && x.builder->steps[step].op == "Transpose") {
    order = Permuted(x.builder->steps[step].attrs.at("perm").AsInts(), order);
    x = x.builder->steps[step].inputs[0];
  }
  return std::ranges::is_sorted(order) ? x : Op("Transpose", {x}, {{"perm", order}});
}

Value Unsqueeze(Value x, IntSpan axes) { return Op("Unsqueeze", {x, x.builder->List(axes)}); }
Value Reshape(Value x, IntSpan shape) { return Op("Reshape", {x, x.builder->List(shape)}); }
Value ShapeOf(Value x) { return Op("Shape", {x}); }

Value Range(Value count) {
  const Tensor& stored = count.builder->slots[count.id].stored;
  return Op("Range", {0, stored ? Term(stored.DoubleAt(0)) : Reshape(count, {}), Like(count, 1)});
}

// ONNX has no assertion, but an index out of range is an error that names its node.
Value Checked(Value x, Value holds, const std::string& message) {
  const Value failures = Op("ReduceSum", {Cast(Not(holds), kInt64)}, {{"keepdims", 0}});
  const Value checked = Op("Gather", {Unsqueeze(x, {0}), failures});
  x.builder->steps[x.builder->slots[checked.id].step].name = message;
  return checked;
}

}  // namespace flatgrad::exporting
