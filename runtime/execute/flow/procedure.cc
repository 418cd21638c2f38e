#include "runtime/execute/flow/procedure.h"

#include <algorithm>
#include <atomic>

#include "base/team.h"
#include "base/threads.h"
#include "ops/language/tracer.h"
#include "runtime/compile/stager.h"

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
  enum Presence : uint8_t { kLeftOut, kBound, kInput };

  static constexpr bool kSkipsResults = true;
  std::shared_ptr<const Procedure> procedure;
  Ints presence;        // Of each operand.
  Types operand_types;  // Likewise.
  Ints counts;          // See RunAtOrder.
  Types types;
  bool gives_table = false;  // Of the results' types, in place of the results.

  const char* name() const { return procedure->name_; }
  Attrs Parameters() const {
    return {{"serial", procedure->serial_},
            {"present", presence},
            {"counts", counts},
            {"table", gives_table}};
  }
  Types Infer(ops::TypeSpan /*inputs*/) const { return types; }

  void Reference(const ops::Arrays& call) const {
    procedure->OnMachine(call.control, [&](Machine& machine) {
      if (gives_table) return WriteTable(AllResults(machine, call.inputs), call.output<int64_t>(0));
      Mask wanted(types.size());
      for (size_t index = 0; index < wanted.size(); ++index)
        wanted[index] = call.outputs[index] != nullptr;
      Deliver(procedure->RunAtOrder(machine, counts, Operands(machine, call.inputs), wanted), call);
    });
  }

  // As an OpenCall, of one that gives the table: the results, and then that.
  void operator()(const std::byte* const* inputs, ReserveResult reserve,
                  const ops::RunControl& control) const {
    procedure->OnMachine(control, [&](Machine& machine) {
      const Vars results = AllResults(machine, inputs);
      for (size_t index = 0; index < results.size(); ++index) {
        if (!results[index]) continue;
        const int64_t bytes = results[index].type().byte_count;
        std::copy_n(results[index].data(), bytes, reserve(index, bytes));
      }
      WriteTable(results, reinterpret_cast<int64_t*>(reserve(results.size(), types[0].bytes())));
    });
  }

  Vars AllResults(Machine& machine, const std::byte* const* inputs) const {
    return procedure->Run(machine, Operands(machine, inputs), Mask(types[0].shape[0], true));
  }

  Vars Operands(Machine& machine, const std::byte* const* inputs) const {
    Vars operands(presence.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      if (presence[index] == kLeftOut) continue;
      operands[index] = machine.Operand(index, operand_types[index],
                                        presence[index] == kInput ? *inputs++ : nullptr);
    }
    return operands;
  }

  void Deliver(VarSpan results, const ops::Arrays& call) const {
    for (size_t index = 0; index < types.size(); ++index) {
      const Var& result = results[index];
      std::byte* output = call.outputs[index];
      if (output == nullptr) continue;
      if (!result) {
        std::fill_n(output, types[index].bytes(), std::byte{0});
        continue;
      }
      Require(result.type() == types[index],
              "its results do not have the shapes that were planned");
      std::copy_n(result.data(), result.type().byte_count, output);
    }
  }

  Exprs Emit(ProgramBuilder& builder, ExprSpan operands) const {
    Ids inputs;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (presence[index] == kInput) inputs.push_back(operands[index].value());
    }
    Exprs results;
    for (const Id id : builder.AddUnbounded(ops::Primitive::Of(*this), inputs)) {
      results.push_back(operands[0].tracer().Wrap(id));
    }
    return results;
  }
};

Procedure::Procedure(const char* name, std::vector<std::unique_ptr<Routine>> routines,
                     absl::Span<const Tensor> constants)
    : name_(name), serial_(NextSerial()), routines_(std::move(routines)) {
  for (const Tensor& constant : constants) bound_.push_back(static_cast<bool>(constant));
}

void Procedure::OnMachine(const ops::RunControl& control,
                          absl::FunctionRef<void(Machine&)> work) const {
  std::unique_ptr<Machine> machine;
  {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      machine = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (!machine) machine = std::make_unique<Machine>();
  machine->set_control(control);
  Team::With(ArenaThreads(), [&](Team&) { work(*machine); });  // All iterations share one fork.
  if (machine->pool().bytes() > kMaxIdleBytes) return;
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(machine));
}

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

Procedure::Launch Procedure::LaunchOf(ExprSpan operands, Types types, Ints counts) const {
  Launch launch{
      .procedure = shared_from_this(), .counts = std::move(counts), .types = std::move(types)};
  for (size_t index = 0; index < operands.size(); ++index) {
    const Expr operand = operands[index];
    const bool is_bound = index < bound_.size() && bound_[index];
    launch.presence.push_back(!operand   ? Launch::kLeftOut
                              : is_bound ? Launch::kBound
                                         : Launch::kInput);
    launch.operand_types.push_back(operand ? operand.type() : TensorType());
  }
  return launch;
}

Exprs Procedure::Apply(ProgramBuilder& builder, ExprSpan operands, const Results& results) const {
  builder.Keep(shared_from_this());
  if (results.types) {
    return Record(builder, operands, {},
                  LaunchOf(operands, *results.types, {}).Emit(builder, operands));
  }
  Launch probe = LaunchOf(operands, {TableType(results.count)}, {});
  probe.gives_table = true;
  const Id probed = probe.Emit(builder, operands)[0].value();
  const Tensor table =
      builder.IsConstant(probed) ? builder.Read(probed) : builder.ReadOnce(probed, [&] {
        return builder.stager().Read(builder.program(), probed, probe, results.count + 1);
      });
  Types types;
  for (size_t index = 0; index < results.count; ++index) {
    const std::optional<TensorType> type = ReadTable(table, index);
    types.push_back(type ? *type : results.type_of_null(index));
  }
  Exprs outputs = LaunchOf(operands, std::move(types), {}).Emit(builder, operands);
  std::vector<Id> supplied;
  for (const Expr output : outputs) supplied.push_back(output.value());
  builder.stager().Supply(builder.program(), supplied);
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
  Exprs gradients = LaunchOf(operands, types, counts).Emit(builder, operands);
  for (size_t index = 0; index < gradients.size(); ++index) {
    if (!has_gradient(operands[index])) gradients[index] = {};
  }
  return Record(builder, operands, counts, std::move(gradients));
}

std::shared_ptr<const Procedure> Procedures::Intern(std::string key,
                                                    absl::Span<const Tensor> constants, Make make) {
  for (const Tensor& constant : constants) {
    key += ";";
    if (!constant) continue;
    const Digest digest = DigestOf(constant);
    absl::StrAppend(&key, ToString(constant.type()), digest.first, " ", digest.second);
  }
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
