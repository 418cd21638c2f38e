#include "runtime/debug/thrift.h"

#include <algorithm>
#include <mutex>

#include "base/joined.h"
#include "graph/stowage.h"

namespace flatgrad::debug {
namespace {

constexpr int64_t kLeastTraceBytes = int64_t{32} << 20;  // A smaller trace keeps everything.
constexpr int64_t kLeastValueBytes = int64_t{16} << 10;
constexpr int kMostStepsAgain = 8;
// Exporters cut a softmax into a few steps, which all read the same large value.
constexpr size_t kRecentSteps = 3;

bool Touches(const Step& step, ValueId value) {
  return std::ranges::count(step.inputs, value) + std::ranges::count(step.outputs, value) > 0;
}

}  // namespace

struct Trace::Whole {
  std::once_flag once;
  Problem problem;
  std::optional<Trace> trace;
};

void Drop(Trace& trace, ValueId id) {
  if (id == kNoValue || !trace.problem->is_thrifty || trace.stored_bytes < kLeastTraceBytes) return;
  Value& value = trace.values[id];
  if (value.is_dropped || value.producer < 0 || value.tensor.bytes() < kLeastValueBytes) return;
  if (!trace.whole) {
    trace.whole = std::make_shared<Trace::Whole>();
    trace.whole->problem = *trace.problem;
    trace.whole->problem.is_thrifty = false;
  }
  value.is_dropped = true;
  value.tensor = Absent(value.tensor.type(), [whole = trace.whole, runner = trace.runner, id] {
    std::call_once(whole->once, [&] { whole->trace = Record(whole->problem, *runner); });
    return id < std::ssize(whole->trace->values) ? whole->trace->values[id].tensor : Tensor();
  });
}

// The recursion is at most kMostStepsAgain deep.
void Restore(Trace& trace, const ValueIds& values) {
  for (const ValueId id : values) {
    if (id == kNoValue || !trace.values[id].is_dropped) continue;
    const Step& step = trace.steps[trace.values[id].producer];
    Restore(trace, step.inputs);
    const Tensors results = trace.Run(step, trace.TensorsOf(step.inputs));
    for (size_t output = 0; output < results.size(); ++output) {
      if (!results[output]) continue;
      trace.values[step.outputs[output]].tensor = results[output];
      trace.values[step.outputs[output]].is_dropped = false;
    }
  }
}

void DropWhatIsCheap(Trace& trace) {
  if (!trace.problem->is_thrifty) return;
  const Step& step = trace.steps.back();
  int steps_again = 1;
  int64_t source_bytes = 0;
  for (const ValueId input : step.inputs) {
    if (input == kNoValue || trace.values[input].producer < 0) continue;
    const Value& source = trace.values[input];
    steps_again = std::max(steps_again, source.steps_again + 1);
    source_bytes = std::max(source_bytes,
                            source.steps_again > 0 ? source.source_bytes : source.tensor.bytes());
  }
  // Users' code need not give the same again.
  const bool repeats = step.role == Step::kNode && steps_again <= kMostStepsAgain &&
                       !trace.runner->IsUserWritten(*step.use.node);
  for (const ValueId output : step.outputs) {
    if (output == kNoValue || !repeats || trace.values[output].tensor.bytes() < 2 * source_bytes)
      continue;
    if (trace.values[output].tensor.bytes() < kLeastValueBytes) continue;
    trace.values[output].steps_again = steps_again;
    trace.values[output].source_bytes = source_bytes;
  }
  if (trace.steps.size() <= kRecentSteps) return;
  const absl::Span<const Step> recent = absl::MakeConstSpan(trace.steps).last(kRecentSteps);
  const Step& old = *(recent.begin() - 1);
  for (const ValueId id : Joined(old.inputs, old.outputs)) {
    if (id == kNoValue || trace.values[id].steps_again == 0) continue;
    if (std::ranges::none_of(recent, [&](const Step& each) { return Touches(each, id); }))
      Drop(trace, id);
  }
}

Tensor Absent(const TensorType& type, std::function<Tensor()> fetch) {
  const auto stand_in = std::make_shared<double>();
  const Tensor tensor = Tensor::Borrow(type, stand_in.get(), stand_in).Stowable();
  tensor.stowage()->Stow([type, fetch = std::move(fetch)] {
    Tensor fetched = fetch();
    Require(fetched && fetched.type() == type,
            "an array has another type than when it was recorded");
    return fetched;
  });
  return tensor;
}

}  // namespace flatgrad::debug
