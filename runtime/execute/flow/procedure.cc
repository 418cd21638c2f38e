#include "runtime/execute/flow/procedure.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>

#include "ops/language/tracer.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::ExprSpan;

// A machine that has grown past this, as for a long loop's gradient, is not kept for the next run.
constexpr int64_t kMaxIdleBytes = int64_t{1} << 28;

// A table of types has a row for each: its dtype, its rank or -1 for none, and its sizes.
constexpr int64_t kTableColumns = 2 + kMaxRank;

TensorType TableType(size_t rows) { return {kInt64, {static_cast<int64_t>(rows), kTableColumns}}; }

void WriteTable(VarSpan values, int64_t* table) {
  std::fill_n(table, values.size() * kTableColumns, 0);
  for (const Var& value : values) {
    table[1] = value ? std::ssize(value.type().shape) : -1;
    if (value) {
      table[0] = static_cast<int64_t>(value.type().dtype);
      std::ranges::copy(value.type().shape, table + 2);
    }
    table += kTableColumns;
  }
}

std::optional<TensorType> ReadTable(const Tensor& table, size_t index) {
  const int64_t* row = table.data<int64_t>() + index * kTableColumns;
  if (row[1] < 0) return std::nullopt;
  return TensorType{static_cast<DType>(row[0]), {row + 2, row + 2 + row[1]}};
}

std::string Digest(const Tensor& tensor) {
  if (!tensor) return ";";
  const XXH128_hash_t hash = XXH3_128bits(tensor.data(), tensor.bytes());
  return absl::StrCat(";", ToString(tensor.type()), hash.high64, " ", hash.low64);
}

std::string Digest(VarSpan values) {
  std::string text;
  for (const Var& value : values) text += Digest(value.AsTensor());
  return text;
}

Mask Present(VarSpan values) {
  Mask present;
  for (const Var& value : values) present.push_back(static_cast<bool>(value));
  return present;
}

int64_t NextSerial() {
  static std::atomic<int64_t> next = 0;
  return next++;
}

}  // namespace

struct Procedure::Launch {
  static constexpr bool kSkipsResults = true;
  std::shared_ptr<const Procedure> procedure;
  Ints present;    // For each operand, whether it is among the inputs.
  Ints counts;     // See RunAtOrder.
  bool has_table;  // The last output is the table of the results' types. It may be the only one.
  Types types;

  const char* name() const { return procedure->name_; }
  Attrs Parameters() const {
    return {{"serial", procedure->serial_},
            {"present", present},
            {"counts", counts},
            {"table", has_table}};
  }
  Types Infer(ops::TypeSpan /*inputs*/) const { return types; }
  size_t result_count() const { return types.size() - (has_table ? 1 : 0); }

  void Reference(const ops::Arrays& call) const {
    std::unique_ptr<Machine> machine;
    {
      const std::lock_guard lock(procedure->mutex_);
      if (!procedure->idle_.empty()) {
        machine = std::move(procedure->idle_.back());
        procedure->idle_.pop_back();
      }
    }
    if (!machine) machine = std::make_unique<Machine>();
    machine->set_control(call.control);
    const bool delivered = RunOn(*machine, call);
    if (machine->pool().bytes() <= kMaxIdleBytes) {
      const std::lock_guard lock(procedure->mutex_);
      procedure->idle_.push_back(std::move(machine));
    }
    if (delivered || result_count() == 0) return;
    if (has_table) throw GuardChanged{call.outputs[result_count()]};
    Refuse("its results do not have the shapes that were planned");
  }

  bool RunOn(Machine& machine, const ops::Arrays& call) const {
    Vars operands(present.size());
    for (size_t index = 0, input = 0; index < operands.size(); ++index) {
      if (present[index] == 0) continue;
      operands[index] = machine.Operand(index, call.input_types[input], call.inputs[input]);
      ++input;
    }
    Mask wanted(has_table ? types.back().shape[0] : types.size());
    for (size_t index = 0; index < wanted.size(); ++index)
      wanted[index] = has_table || call.outputs[index] != nullptr;
    if (!has_table) {
      return Deliver(procedure->RunAtOrder(machine, counts, operands, wanted), call);
    }
    const std::optional<Memo> memo = TakeMemo(operands);
    const Vars results =
        memo ? Borrowed(machine, memo->results) : procedure->Run(machine, operands, wanted);
    if (auto* table = call.output<int64_t>(static_cast<int>(result_count()))) {
      WriteTable(results, table);
    }
    if (result_count() > 0 && Deliver(results, call)) return true;
    Memo kept{Digest(operands)};
    for (const Var& result : results) {
      kept.results.push_back(result ? result.AsTensor().Clone() : Tensor());
    }
    const std::lock_guard lock(procedure->mutex_);
    procedure->memo_ = std::move(kept);
    return false;
  }

  std::optional<Memo> TakeMemo(VarSpan operands) const {
    std::optional<Memo> memo;
    {
      const std::lock_guard lock(procedure->mutex_);
      memo.swap(procedure->memo_);
    }
    return memo && memo->operands == Digest(operands) ? std::move(memo) : std::nullopt;
  }

  static Vars Borrowed(Machine& machine, absl::Span<const Tensor> tensors) {
    Vars values;
    VarPool& pool = machine.pool();
    for (const Tensor& tensor : tensors) {
      values.push_back(tensor ? pool.Borrow(pool.Intern(tensor.type()), tensor.data()) : Var());
    }
    return values;
  }

  // False if some result has another type than its output.
  bool Deliver(VarSpan results, const ops::Arrays& call) const {
    for (size_t index = 0; index < result_count(); ++index) {
      const Var& result = results[index];
      std::byte* output = call.outputs[index];
      if (result && (has_table || output != nullptr) && result.type() != types[index]) return false;
      if (!result && has_table && types[index].size() > 0) return false;
      if (output == nullptr) continue;
      if (result) {
        std::copy_n(result.data(), result.type().byte_count, output);
      } else {
        std::fill_n(output, types[index].bytes(), std::byte{0});
      }
    }
    return true;
  }
};

Procedure::Procedure(const char* name, std::vector<std::unique_ptr<Routine>> routines)
    : name_(name), serial_(NextSerial()), routines_(std::move(routines)) {}

Vars Procedure::RunAtOrder(Machine& machine, IntSpan counts, VarSpan operands,
                           const Mask& wanted) const {
  if (counts.empty()) return Run(machine, operands, wanted);
  const VarSpan inputs = operands.first(counts.back());
  const VarSpan upstreams = operands.subspan(counts.back());
  counts.remove_suffix(1);
  return counts.empty() ? RunPartner(machine, inputs, upstreams, wanted)
                        : Differentiate(machine, counts, inputs, upstreams, wanted);
}

Vars Procedure::RunPartner(Machine& machine, VarSpan operands, VarSpan upstreams,
                           const Mask& wanted) const {
  return Differentiate(machine, {}, operands, upstreams, wanted);
}

Vars Procedure::Differentiate(Machine& machine, IntSpan counts, VarSpan operands, VarSpan upstreams,
                              const Mask& wanted) const {
  return machine.Gradients(
      [&](VarSpan traced) { return RunAtOrder(machine, counts, traced, Present(upstreams)); },
      operands, upstreams, wanted);
}

Exprs Procedure::Emit(ProgramBuilder& builder, ExprSpan operands, Types types, Ints counts,
                      bool has_table) const {
  Launch launch{shared_from_this(), {}, std::move(counts), has_table, std::move(types)};
  Ids inputs;
  for (const Expr operand : operands) {
    launch.present.push_back(operand ? 1 : 0);
    if (operand) inputs.push_back(operand.value());
  }
  Exprs results;
  for (const Id id : builder.AddUnbounded(ops::Primitive::Of(std::move(launch)), inputs)) {
    results.push_back(operands[0].tracer().Wrap(id));
  }
  return results;
}

Exprs Procedure::Apply(ProgramBuilder& builder, ExprSpan operands, const Results& results) const {
  builder.Keep(shared_from_this());
  if (results.types) {
    return Record(builder, operands, {}, Emit(builder, operands, *results.types, {}));
  }
  const Tensor table = builder.Peek(
      Emit(builder, operands, {TableType(results.count)}, {}, /*has_table=*/true)[0].value());
  Types types;
  for (size_t index = 0; index < results.count; ++index) {
    const std::optional<TensorType> type = ReadTable(table, index);
    types.push_back(type ? *type : results.type_of_null(index));
  }
  types.push_back(table.type());
  Exprs outputs = Emit(builder, operands, types, {}, /*has_table=*/true);
  builder.Expect(outputs.back().value(), table);
  outputs.pop_back();
  return Record(builder, operands, {}, std::move(outputs));
}

// Passes results that have been emitted through an op of their own, whose partner is the next
// order.
Exprs Procedure::Record(ProgramBuilder& builder, ExprSpan operands, const Ints& counts,
                        Exprs results) const {
  const size_t count = results.size();
  const auto op = std::make_shared<ops::Op>(
      ops::Op{.name = name_,
              .inputs = {ops::Many(ops::Optional(ops::Untyped("operands")))},
              .expand = ops::Expansion(std::function<Exprs(const ops::Call&)>(
                  [results = std::move(results)](const ops::Call&) { return results; })),
              .bp = [this, &builder, counts, count](const ops::Backward& backward) {
                return ApplyPartner(builder, backward, counts, count);
              }});
  builder.Keep(op);
  return operands[0].tracer().Apply({op.get()}, operands, {}, static_cast<int>(count));
}

Exprs Procedure::ApplyPartner(ProgramBuilder& builder, const ops::Backward& backward, Ints counts,
                              size_t result_count) const {
  Exprs operands(backward.inputs().begin(), backward.inputs().end());
  counts.push_back(std::ssize(operands));
  const auto has_gradient = [](Expr x) { return x && IsFloat(x.dtype()); };
  Types types;
  for (const Expr operand : operands) {
    types.push_back(has_gradient(operand)
                        ? TensorType{GradientDType(operand.dtype()), operand.shape()}
                        : TensorType{kFloat32, {0}});
  }
  for (size_t index = 0; index < result_count; ++index) {
    const Expr upstream = backward.HasUpstream(index) ? backward.upstream(index) : Expr();
    operands.push_back(upstream ? Cast(upstream, GradientDType(upstream.dtype())) : upstream);
  }
  Exprs gradients = Emit(builder, operands, types, counts);
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (!has_gradient(operands[index])) gradients[index] = {};
  }
  return Record(builder, operands, counts, std::move(gradients));
}

std::shared_ptr<const Procedure> Procedures::Intern(std::string key,
                                                    absl::Span<const Tensor> constants, Make make) {
  for (const Tensor& constant : constants) key += Digest(constant);
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const Procedure>& known = known_[key];
  std::shared_ptr<const Procedure> procedure = known.lock();
  if (procedure) return procedure;
  known = procedure = make();
  if (known_.size() >= next_sweep_) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * known_.size() + 1;
  }
  return procedure;
}

}  // namespace flatgrad::runtime
