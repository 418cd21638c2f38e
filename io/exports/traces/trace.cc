#include "io/exports/traces/trace.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/primitives/checks.h"
#include "ops/primitives/interpret.h"

namespace flatgrad::exporting {

using ops::Form;
using ops::Ids;

const OnnxCall* OnnxCallOf(const ops::Instruction& instruction) {
  const ops::Primitive* primitive = instruction.primitive.get();
  return primitive != nullptr && primitive->kind() == typeid(OnnxCall) ? &primitive->as<OnnxCall>()
                                                                       : nullptr;
}

Ids Trace::AddLine(ops::Instruction instruction, ops::TypeSpan results, Needs needs) {
  Ids ids;
  for (const TensorType& type : results) {
    ids.push_back(static_cast<Id>(values.size()));
    values.push_back({type, ids.back(), static_cast<int>(lines.size()), needs});
  }
  lines.push_back({std::move(instruction), ids, node});
  return ids;
}

Expr Trace::Leaf(int index, const TensorType& type, Needs needs, Tensor elements) {
  const Id id = AddLine({.form = Form::kInput, .ints = {index}}, {type}, needs)[0];
  values[id].tensor = std::move(elements);
  return tracer.Wrap(id);
}

Id Trace::Constant(Tensor value) {
  const Id id = AddLine({.form = Form::kConstant}, {value.type()}, Needs::kNothing)[0];
  values[id].tensor = std::move(value);
  return id;
}

// A reshape is no line, since ops leave it out for sizes at which it happens to change nothing.
Ids Trace::Emit(ops::Instruction instruction, ops::TypeSpan results) {
  if (instruction.form == Form::kReshape) {
    values.push_back({results[0], values[instruction.inputs[0]].root});
    return {static_cast<Id>(values.size()) - 1};
  }
  Needs needs = Needs::kNothing;
  for (const Id input : instruction.inputs) needs = std::max(needs, RootOf(input).needs);
  return AddLine(std::move(instruction), results, needs);
}

Exprs Trace::Call(const char* op, ExprSpan operands, ops::Types results, Attrs attrs,
                  ExprSpan twins) {
  OnnxCall call = {op, std::move(attrs), results};
  ops::Instruction instruction = {.form = Form::kPrimitive};
  for (int place = 0; place < std::ssize(operands); ++place) {
    if (!operands[place]) continue;
    call.places.push_back(place);
    instruction.inputs.push_back(operands[place].value());
  }
  instruction.primitive = ops::Primitive::Of(std::move(call));
  Exprs given;
  for (const Id id : AddLine(std::move(instruction), results, Needs::kARun)) {
    if (!twins.empty()) {
      values[id].twin = twins[given.size()].value();
      values[id].needs = std::max(RootOf(values[id].twin).needs, Needs::kSizesOrWeights);
    }
    given.push_back(tracer.Wrap(id));
  }
  return given;
}

int64_t Trace::NextSize(FreeSize free) {
  if (free_sizes.size() < chosen_.size()) free.size = chosen_[free_sizes.size()];
  if (free.size == kAnySize) free.size = usual_;
  return free_sizes.emplace_back(free).size;
}

int64_t Trace::SizeOfInput(int leaf, int axis, int64_t example) {
  return NextSize({example, -1, leaf, axis});
}

int64_t Trace::SizeFromData(const Ints& key) {
  const auto [entry, added] = sizes_from_data_.try_emplace(key);
  if (added) entry->second = NextSize({kAnySize, node});
  return entry->second;
}

Expr Trace::Subgraph(ops::Types& types, absl::FunctionRef<Exprs(ExprSpan)> body) {
  const TensorType token = {kBool, {}};
  const Exprs around = std::exchange(relied_on_, {});
  Exprs ends = Call(OnnxCall::kBegin, {}, Joined(ops::Types{token}, types));
  const absl::Status status = GuardedStatus([&] {
    Exprs results = body(ExprSpan(ends).subspan(1));
    if (!results.empty()) results[0] = Checked(results[0]);
    ends = Joined(Exprs{ends[0]}, results);
  });
  relied_on_ = around;
  OrRefuse(status);
  types.clear();
  for (const Expr result : ExprSpan(ends).subspan(1)) types.push_back(result.type());
  return Call(OnnxCall::kEnd, ends, {token})[0];
}

void Trace::Rely(Expr condition) {
  if (!condition.IsConstant()) relied_on_.push_back(condition);
}

Expr Trace::Checked(Expr result) {
  for (const Expr condition : std::exchange(relied_on_, {})) {
    result = ops::Emit(primitives::Assert{"the file was saved for other sizes or settings"},
                       {condition, tracer.Wrap(result.value())})[0];
  }
  return result;
}

absl::Status Trace::Attempt(absl::FunctionRef<void()> work) {
  const Exprs before = relied_on_;
  ++attempts_;
  absl::Status status = GuardedStatus(work);
  --attempts_;
  if (!status.ok()) relied_on_ = before;
  return status;
}

// The mask whose true elements the value counts, before any cast.
std::optional<Id> Trace::CountedMask(Id value) const {
  const ops::Instruction& sum = LineOf(value).instruction;
  if (sum.form != Form::kReduce || sum.reduce_op() != ops::ReduceOp::kSum ||
      TypeOf(value).size() != 1) {
    return std::nullopt;
  }
  bool is_mask = false;
  for (value = sum.inputs[0]; LineOf(value).instruction.form == Form::kCast;) {
    const Id source = LineOf(value).instruction.inputs[0];
    if (is_mask && TypeOf(value).dtype != kBool) break;
    is_mask = is_mask || TypeOf(source).dtype == kBool;
    value = source;
  }
  return is_mask ? std::optional(values[value].root) : std::nullopt;
}

void Trace::FixInputsOf(Id value) {
  std::vector<bool> seen(lines.size());
  for (Ids waiting = {value}; !waiting.empty();) {
    const Value& root = RootOf(waiting.back());
    waiting.pop_back();
    if (root.needs < Needs::kTheExample || seen[root.line]) continue;
    seen[root.line] = true;
    const ops::Instruction& source = lines[root.line].instruction;
    if (source.form == Form::kInput) fixed_inputs[static_cast<int>(source.ints[0])] = root.root;
    waiting = Joined(std::move(waiting), source.inputs);
  }
}

Tensor Trace::Read(Id value) {
  const Value& root = RootOf(value);
  if (root.needs >= Needs::kTheExample) {
    if (const std::optional<Id> mask = CountedMask(value)) {
      return Tensor::FromInts(TypeOf(value), {SizeFromData({*mask})});
    }
    Require(attempts_ == 0 && (root.needs == Needs::kTheExample || root.tensor),
            "what the graph is fed decides a shape or a setting here, and an ONNX file must fix "
            "that. If an input holds the setting, give an example of the inputs.");
    FixInputsOf(value);
  }
  Tensor elements = Evaluate(value);
  // Numbers show in the lines that follow, but a choice between lines does not.
  if (elements.dtype() == kBool && root.needs == Needs::kSizesOrWeights) {
    Rely(ops::Equal(tracer.Wrap(value), tracer.Constant(elements)));
  }
  return elements;
}

Tensor Trace::Evaluate(Id value) {
  const auto elements = [&](Id id) {
    return RootOf(id).tensor.Resident().Reshaped(TypeOf(id).shape);
  };
  for (Ids waiting = {value}; !waiting.empty();) {
    Value& top = values[values[waiting.back()].root];
    if (!top.tensor && top.type.size() == 0) top.tensor = Tensor::Zeros(top.type);
    if (top.tensor) {
      waiting.pop_back();
      continue;
    }
    const Line& line = lines[top.line];
    const Ids sources = top.twin >= 0 ? Ids{top.twin} : line.instruction.inputs;
    std::vector<Tensor> inputs;
    for (const Id source : sources) {
      if (RootOf(source).tensor) {
        inputs.push_back(elements(source));
      } else {
        waiting.push_back(source);
      }
    }
    if (inputs.size() < sources.size()) continue;
    if (top.twin >= 0) {
      top.tensor = inputs[0];
      continue;
    }
    ops::Types types;
    for (const Id result : line.results) types.push_back(TypeOf(result));
    Id next = line.results[0];
    for (Tensor& result : ops::Interpret(line.instruction, inputs, types)) {
      values[next++].tensor = std::move(result);
    }
  }
  return elements(value);
}

std::optional<double> Trace::Uniform(Id value) const {
  while (LineOf(value).instruction.form == Form::kBroadcast) {
    value = LineOf(value).instruction.inputs[0];
  }
  const Value& root = RootOf(value);
  const Form form = LineOf(value).instruction.form;
  if (root.needs != Needs::kNothing || root.type.size() != 1 || form > Form::kConstant) return {};
  return root.tensor.DoubleAt(0);
}

bool Trace::IsEmpty(const Line& line) const {
  return line.instruction.form != Form::kInput &&
         std::ranges::all_of(line.results, [&](Id id) { return TypeOf(id).size() == 0; });
}

void Trace::Finish(Exprs results) {
  for (const auto& [leaf, input] : fixed_inputs) {
    Rely(ops::Equal(tracer.Wrap(input), tracer.Constant(values[input].tensor)));
  }
  // ONNX Runtime runs every node, so one output can hold the checks for all.
  auto* holder = std::ranges::find_if(results, &Expr::size);
  if (holder != results.end()) *holder = Checked(*holder);

  std::vector<size_t> places(lines.size());  // Among the live lines, counted from 1.
  for (const Expr result : results) {
    outputs.push_back(result.value());
    places[RootOf(result.value()).line] = 1;
  }
  for (size_t index = lines.size(); index-- > 0;) {
    if (places[index] == 0 || IsEmpty(lines[index])) continue;
    for (const Id input : lines[index].instruction.inputs) places[RootOf(input).line] = 1;
  }
  const auto with = [&](size_t hash, const Ids& ids) {
    for (const Id id : ids) {
      hash = absl::HashOf(hash, places[RootOf(id).line], values[id].root - LineOf(id).results[0],
                          TypeOf(id).dtype, TypeOf(id).shape.size());
    }
    return hash;
  };
  for (int index = 0; index < std::ssize(lines); ++index) {
    if (places[index] == 0) continue;
    live.push_back(index);
    places[index] = live.size();
    const ops::Instruction& work = lines[index].instruction;
    Ints ints = work.ints;
    if (work.form == Form::kSlice) ints[1] = 0;  // Its start.
    const absl::string_view name = work.primitive ? work.primitive->name() : "";
    const size_t hash = with(absl::HashOf(work.form, work.code, ints, name), work.inputs);
    outline.push_back(with(IsEmpty(lines[index]) ? 0 : hash, lines[index].results));
  }
  outline.push_back(with(0, outputs));
}

}  // namespace flatgrad::exporting
