// Reading and writing at listed positions.
#include "backends/cpu/kernels/indexed.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/indexed.h"

namespace flatgrad::cpu {
namespace {

using primitives::Indexing;

// Of a table that is only widened, the rows that are read are widened instead. So one that is
// stored in 16 bits stays that size.
Ids RewriteTake(const primitives::Take& take, Ids inputs, ProgramBuilder& builder) {
  const TensorType table = builder.TypeOf(inputs[0]);
  const ops::Instruction& source = builder.program().LineOf(inputs[0]).instruction;
  const bool is_widened = source.form == Form::kCast && builder.IsConstant(inputs[0]) &&
                          builder.program().ShowsWholeRoot(inputs[0]) &&
                          IsHalf(builder.TypeOf(source.inputs[0]).dtype) && !IsHalf(table.dtype);
  if (is_widened) inputs[0] = builder.Reshape(source.inputs[0], table.shape);
  const Id rows = builder.Add(take, builder.Dense(std::move(inputs)))[0];
  if (!is_widened) return {rows};
  const TensorType wide = {table.dtype, builder.TypeOf(rows).shape};
  return builder.Emit({.form = Form::kCast, .inputs = {rows}}, {wide});
}

Kernel LowerTake(const primitives::Take& /*take*/, const KernelSpec& spec) {
  const auto run = [indexing = Indexing::Of(spec.inputs[0], spec.inputs[1].shape)](
                       const KernelCall& call) {
    kernels::Take(indexing, call.inputs[0], call.input<int64_t>(1), call.outputs[0], call.workers);
  };
  return {run, {.splits = spec.outputs[0].size() >= kMinSplitElements}};
}

Kernel LowerPut(const primitives::Put& put, const KernelSpec& spec) {
  const Indexing indexing = Indexing::Of(spec.outputs[0], spec.inputs[0].shape);
  const auto run = [indexing, put, has_table = spec.inputs.size() > 2](const KernelCall& call) {
    kernels::Put(indexing, put.combine, has_table ? call.inputs[2] : nullptr,
                 call.input<int64_t>(0), call.inputs[1], call.outputs[0], call.workers);
  };
  return {run,
          {.thread_scratch_bytes = kernels::PutScratchBytes(indexing, put.combine),
           .splits = spec.outputs[0].size() + spec.inputs[1].size() >= kMinSplitElements}};
}

Kernel LowerFlattenIndices(const primitives::FlattenIndices& flatten, const KernelSpec& spec) {
  constexpr int64_t kPartRows = 4096;  // A few microseconds.
  const int64_t rows = spec.outputs[0].size();
  return InRanges(flatten, spec, rows, kPartRows, rows >= kMinSplitElements);
}

Kernel LowerFindTrue(const primitives::FindTrue& find, const KernelSpec& spec) {
  const int64_t size = spec.inputs[0].size();
  const auto run = [size, find](const KernelCall& call) {
    kernels::FindTrue(call.input<bool>(0), size, call.output<int64_t>(0), find.count, call.workers);
  };
  return {run, {.splits = size >= 4 * kMinSplitElements}};
}

}  // namespace

void AddIndexedLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Take>({.rewrite = RewriteTake, .lower = LowerTake});
  lowerings.Add<primitives::Put>({.lower = LowerPut});
  lowerings.Add<primitives::FlattenIndices>({.lower = LowerFlattenIndices});
  lowerings.Add<primitives::FindTrue>({.lower = LowerFindTrue});
}

}  // namespace flatgrad::cpu
