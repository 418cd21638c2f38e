#include "runtime/compile/memory_limit.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "backends/cpu/plans/lower.h"
#include "backends/cpu/plans/place.h"
#include "backends/cpu/plans/schedule.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "ops/language/registry.h"
#include "runtime/compile/recompute.h"

namespace flatgrad::runtime {
namespace {

// Each attempt shortens the segments to this share. The last has a hundred or so of them.
constexpr double kShortening = 0.8;
constexpr int kMaxAttempts = 21;

// In the order of the lines, which keeps the fewest values alive. Large steps still split.
Plan InOrder(const Program& program, absl::Span<const Id> outputs, const KnownValues& known) {
  Plan plan = Lower(program, outputs, known);
  Schedule(plan, /*threads=*/1);
  Place(plan);
  return plan;
}

// The first line of the backward pass, or 0 if there is none.
int Turn(const Graph& graph, const Program& program, const Liveness& live) {
  const auto found = std::ranges::find_if(live.lines, [&](int line) {
    const int origin = program.lines[line].origin;
    return origin >= 0 && origin < std::ssize(graph.nodes) &&
           absl::EndsWith(graph.nodes[origin].op, ops::kPartnerSuffix);
  });
  return found == live.lines.end() ? 0 : *found;
}

// As --memory-limit takes it, rounded up.
std::string SizeText(int64_t bytes) {
  const bool large = bytes >= 16 << 20;
  return absl::StrCat(DivideRoundingUp(bytes, large ? 1 << 20 : 1 << 10), large ? "M" : "K");
}

}  // namespace

int64_t TensorBytes(const Plan& plan) {
  int64_t bytes = plan.arena_bytes;
  for (const Buffer& buffer : plan.buffers)
    bytes += buffer.kind == Buffer::kArena ? 0 : buffer.bytes;
  return bytes;
}

Plan PlanWithin(int64_t limit, const Graph& graph, const Program& program,
                absl::Span<const Id> outputs, const KnownValues& known) {
  Plan plan = InOrder(program, outputs, known);
  const int64_t fixed = TensorBytes(plan) - plan.arena_bytes;
  int64_t least = TensorBytes(plan);
  const Liveness live = FindLive(program, outputs, known);
  const Recomputation recomputation(program, live, Turn(graph, program, live));
  auto segment_bytes = static_cast<double>(recomputation.saved_bytes());
  for (int attempt = 0; least > limit && attempt < kMaxAttempts && segment_bytes >= 1; ++attempt) {
    segment_bytes *= kShortening;
    plan = InOrder(recomputation.Rewrite(static_cast<int64_t>(segment_bytes)), outputs, known);
    least = std::min(least, TensorBytes(plan));
  }
  if (least > limit) {
    RefuseWith(absl::StatusCode::kResourceExhausted,
               absl::StrCat("the memory limit of ", limit, " bytes cannot be met. A limit of ",
                            SizeText(least), " would do: ", fixed,
                            " bytes for inputs, weights and results, and ", least - fixed,
                            " for intermediate values, which a smaller batch would lessen."));
  }
  return plan;
}

}  // namespace flatgrad::runtime
