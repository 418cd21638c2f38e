#include "runtime/compile/program_builder.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "base/refusal.h"
#include "graph/stowage.h"
#include "ops/primitives/interpret.h"
#include "ops/primitives/strides.h"
#include "runtime/compile/exact_dtype.h"
#include "runtime/compile/stager.h"

namespace flatgrad::runtime {
namespace {

// Constants up to this many elements fold at once, which covers all arithmetic on shapes. Larger
// ones wait for fold_constants.h, which uses the fast kernels and shares results between plans.
constexpr int64_t kMaxEagerElements = 32;

// An op makes its tables, such as a list of positions, each time that it expands. Only if equal
// ones are one constant does its partner find the forward lines. Larger ones are a model's weights.
bool MayBeAnOpsTable(const Tensor& value) {
  return value.size() <= (IsFloat(value.dtype()) ? 256 : 1 << 17) && value.stowage() == nullptr &&
         value.mirror() == nullptr;
}

}  // namespace

size_t ProgramBuilder::LineKey::operator()(HashedLine entry) const {
  return absl::HashOf(entry.hash);
}

bool ProgramBuilder::LineKey::operator()(HashedLine a, HashedLine b) const {
  if (a.hash != b.hash) return false;
  const Program::Line& first = program->lines[a.line];
  const Program::Line& second = program->lines[b.line];
  return first.instruction == second.instruction &&
         std::ranges::equal(first.results(), second.results(), [&](Id x, Id y) {
           return program->values[x].type == program->values[y].type;
         });
}

ProgramBuilder::ProgramBuilder(const Backend& backend, Stager& stager,
                               const ops::RunControl& control)
    : backend_(backend),
      stager_(stager),
      control_(control),
      lines_(0, LineKey{&program_}, LineKey{&program_}),
      views_(0, ViewKey{&program_}, ViewKey{&program_}) {}

Ids ProgramBuilder::AddLine(ops::Instruction instruction, absl::Span<const TensorType> results) {
  const int line = static_cast<int>(program_.lines.size());
  const Id first = static_cast<Id>(program_.values.size());
  const bool constant =
      instruction.form != Form::kInput &&
      std::ranges::all_of(instruction.inputs, [&](Id x) { return IsConstant(x); });
  const absl::string_view name = instruction.primitive ? instruction.primitive->name() : "";
  const auto hash = static_cast<uint32_t>(
      absl::HashOf(instruction.form, instruction.code, name, instruction.inputs, instruction.ints));
  program_.lines.push_back(
      {std::move(instruction), first, static_cast<int>(results.size()), origin_});
  for (const TensorType& type : results) {
    program_.values.push_back({type, ops::CanonicalDenseStrides(type.shape), 0,
                               static_cast<Id>(program_.values.size()), line, constant});
  }
  const int kept = lines_.insert({line, hash}).first->line;
  if (kept != line) {
    program_.lines.pop_back();
    program_.values.resize(first);
  }
  return program_.lines[kept].results();
}

Ids ProgramBuilder::FoldOrAddLine(ops::Instruction instruction,
                                  absl::Span<const TensorType> results) {
  const auto small = [](const TensorType& type) { return type.size() <= kMaxEagerElements; };
  const auto known = [&](Id x) {
    return program_.FormOf(x) == Form::kConstant && small(TypeOf(x));
  };
  if (!std::ranges::all_of(instruction.inputs, known) || !std::ranges::all_of(results, small)) {
    return AddLine(std::move(instruction), results);
  }
  std::vector<Tensor> inputs;
  for (const Id input : instruction.inputs) inputs.push_back(Stored(input));
  Ids ids;
  for (Tensor& result : Fold(std::move(instruction), inputs, results))
    ids.push_back(Constant(std::move(result)));
  return ids;
}

std::vector<Tensor> ProgramBuilder::Fold(ops::Instruction instruction,
                                         absl::Span<const Tensor> inputs,
                                         ops::TypeSpan results) const {
  if (!instruction.primitive || !instruction.primitive->needs_its_backend()) {
    return ops::Interpret(instruction, inputs, results);
  }
  // Alone, so that the cost is not that of the whole program.
  ProgramBuilder alone(backend_, stager_, control_);
  ConstantFolder folder = stager_.folder().Another();
  std::ranges::transform(inputs, instruction.inputs.begin(),
                         [&](const Tensor& input) { return alone.Constant(input); });
  std::vector<Tensor> values;
  for (const Id id : alone.AddLine(std::move(instruction), results)) {
    values.push_back(alone.TypeOf(id).size() > 0 ? folder.Read(alone.program_, id)
                                                 : Tensor::Zeros(alone.TypeOf(id)));
  }
  return values;
}

Tensor ProgramBuilder::Stored(Id value) const {
  const Program::Value& view = at(value);
  const Tensor& root = program_.ConstantOf(value);
  return view.root == value
             ? root
             : ops::GatherStrided(root.Resident(), view.type.shape, view.strides, view.offset);
}

Id ProgramBuilder::Input(int index, const TensorType& type) {
  if (type.size() == 0) return Constant(Tensor::Zeros(type));
  return AddLine({.form = Form::kInput, .ints = {index}}, {type}).front();
}

Id ProgramBuilder::Constant(Tensor value) {
  Id* known = nullptr;
  if (value.size() <= kMaxEagerElements || MayBeAnOpsTable(value)) {
    std::string key = ToString(value.type());
    key.append(value.data<char>(), value.bytes());
    const auto [entry, added] = small_constants_.try_emplace(std::move(key));
    if (!added) return entry->second;
    known = &entry->second;
  }
  const Id id =
      AddLine({.form = Form::kConstant, .ints = {std::ssize(program_.constants)}}, {value.type()})
          .front();
  program_.constants.push_back(std::move(value));
  if (known != nullptr) *known = id;
  return id;
}

// Copies with different tags do not merge.
Id ProgramBuilder::Copy(Id value, Ints tag) {
  return AddLine({.form = Form::kCast, .inputs = {value}, .ints = std::move(tag)}, {TypeOf(value)})
      .front();
}

std::vector<Id> ProgramBuilder::Outputs(absl::Span<const Id> values) {
  absl::flat_hash_set<Id> taken;
  std::vector<Id> outputs;
  for (Id value : values) {
    if (const auto twin = twins_.find(at(value).root);
        twin != twins_.end() && !stager_.HasRun(at(twin->second).line)) {
      value = View(twin->second, TypeOf(value).shape, at(value).strides, at(value).offset);
    }
    const bool computed = program_.FormOf(value) != Form::kInput && !IsConstant(value) &&
                          !stager_.HasRun(at(value).line);
    if (computed && program_.ShowsWholeRoot(value) && taken.insert(at(value).root).second) {
      outputs.push_back(value);
    } else {
      outputs.push_back(Copy(value, {std::ssize(outputs)}));
      program_.values[outputs.back()].constant = false;  // Every run must write it.
    }
  }
  return outputs;
}

Tensor ProgramBuilder::Read(Id value) {
  if (program_.FormOf(value) == Form::kConstant) return Stored(value);
  return ReadOnce(value, [&] {
    const bool is_own = program_.ShowsWholeRoot(value) && !stager_.HasRun(at(value).line);
    const Id dense = is_own ? at(value).root : Copy(value, {-1});
    return stager_.Read(program_, dense).Reshaped(TypeOf(value).shape);
  });
}

Tensor ProgramBuilder::ReadOnce(Id value, absl::FunctionRef<Tensor()> read) {
  if (const auto found = read_.find(value); found != read_.end()) return found->second;
  return read_[value] = read();
}

std::optional<double> ProgramBuilder::Uniform(Id value) const {
  const Program::Value& view = at(value);
  if (program_.FormOf(value) != Form::kConstant || view.type.size() == 0 ||
      std::ranges::count(view.strides, 0) != std::ssize(view.strides)) {
    return std::nullopt;
  }
  return program_.ConstantOf(value).DoubleAt(view.offset);
}

std::optional<Ints> ProgramBuilder::Transposed(Id value) const {
  const Ints order = ops::MemoryOrder(at(value).strides);
  if (std::ranges::is_sorted(order)) return std::nullopt;
  return InversePermutation(order);
}

DType ProgramBuilder::ExactDType(Id value) const {
  if (program_.FormOf(value) != Form::kConstant) return TypeOf(value).dtype;
  const Tensor& stored = program_.ConstantOf(value);
  const auto find = [&] { return NarrowestExact(stored.Resident()); };
  return stored.stowage() != nullptr ? stored.stowage()->ExactDType(find) : find();
}

Id ProgramBuilder::Dense(Id value) { return LayoutOf(value).IsDense() ? value : Copy(value); }

Ids ProgramBuilder::Dense(Ids values) {
  for (Id& value : values) value = Dense(value);
  return values;
}

Ids ProgramBuilder::Apply(std::shared_ptr<const ops::Primitive> primitive, Ids inputs) {
  const ops::Types results = primitive->Infer(program_.TypesOf(inputs));
  return Emit(
      {.form = Form::kPrimitive, .inputs = std::move(inputs), .primitive = std::move(primitive)},
      results);
}

Ids ProgramBuilder::Add(std::shared_ptr<const ops::Primitive> primitive, Ids inputs) {
  const ops::Types results = primitive->Infer(program_.TypesOf(inputs));
  return AddPrimitive(std::move(primitive), std::move(inputs), results, /*fold=*/true);
}

Ids ProgramBuilder::AddUnbounded(std::shared_ptr<const ops::Primitive> primitive, Ids inputs) {
  const ops::Types results = primitive->Infer(program_.TypesOf(inputs));
  return AddPrimitive(std::move(primitive), Dense(std::move(inputs)), results, /*fold=*/false);
}

Ids ProgramBuilder::AddPrimitive(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
                                 ops::TypeSpan results, bool fold) {
  for (const TensorType& type : results) CheckShape(type.shape);
  ops::Instruction instruction{
      .form = Form::kPrimitive, .inputs = std::move(inputs), .primitive = std::move(primitive)};
  Ids ids = fold ? FoldOrAddLine(std::move(instruction), results)
                 : AddLine(std::move(instruction), results);
  for (Id& id : ids) {
    if (TypeOf(id).size() == 0) id = Constant(Tensor::Zeros(TypeOf(id)));
  }
  return ids;
}

Ids ProgramBuilder::Emit(ops::Instruction instruction, absl::Span<const TensorType> results) {
  control_.RefuseIfCancelled();  // One node may expand to millions of instructions.
  if (std::ranges::all_of(results, [](const TensorType& type) { return type.size() == 0; })) {
    Ids ids;
    for (const TensorType& type : results) ids.push_back(Constant(Tensor::Zeros(type)));
    return ids;
  }
  const TensorType& type = results.front();
  const Id x = instruction.inputs.front();
  const Ints& ints = instruction.ints;
  switch (instruction.form) {
    case Form::kElement:
    case Form::kCast:
      return {Element(std::move(instruction), type)};
    case Form::kReduce:
      return {Reduce(instruction.reduce_op(), x, ints)};
    case Form::kReshape:
      return {Reshape(x, type.shape)};
    case Form::kBroadcast:
      return {Broadcast(x, type.shape)};
    case Form::kTranspose:
      return {Transpose(x, ints)};
    case Form::kSlice:
      return {Slice(x, static_cast<int>(ints[0]), ints[1], type.shape[ints[0]], ints[2])};
    case Form::kConcat:
      return {Concat(instruction.inputs, static_cast<int>(ints[0]))};
    default:
      FLATGRAD_CHECK(instruction.form == Form::kPrimitive);
      if (backend_.Supports(*instruction.primitive, TypeOf(x).dtype)) {
        return backend_.Rewrite(std::move(instruction.primitive), std::move(instruction.inputs),
                                *this);
      }
      return AddPrimitive(std::move(instruction.primitive), Dense(std::move(instruction.inputs)),
                          results, /*fold=*/true);
  }
}

}  // namespace flatgrad::runtime
