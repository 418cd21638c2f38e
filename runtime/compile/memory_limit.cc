#include "runtime/compile/memory_limit.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "ops/language/registry.h"
#include "runtime/compile/recompute.h"

namespace flatgrad::runtime {
namespace {

// Each attempt shortens the segments to this share. The last has a hundred or so of them.
constexpr double kShortening = 0.8;
constexpr int kMaxAttempts = 21;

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

std::unique_ptr<Executable> CompileSparingly(const Backend& backend, const Graph& graph,
                                             const Program& program, absl::Span<const Id> outputs,
                                             const KnownValues& known) {
  const Liveness live = FindLive(program, outputs, known);
  const int turn = Turn(graph, program, live);
  if (turn == 0) return backend.Compile(program, outputs, known, Aim::kLeastTime);
  return backend.Compile(Recomputation(program, live, turn).RewriteCheaply(), outputs, known,
                         Aim::kLeastTime);
}

std::unique_ptr<Executable> CompileWithin(int64_t limit, const Backend& backend, const Graph& graph,
                                          const Program& program, absl::Span<const Id> outputs,
                                          const KnownValues& known) {
  std::unique_ptr<Executable> executable =
      backend.Compile(program, outputs, known, Aim::kLeastMemory);
  const int64_t fixed = executable->given_bytes;
  int64_t least = executable->bytes();
  const Liveness live = FindLive(program, outputs, known);
  const Recomputation recomputation(program, live, Turn(graph, program, live));
  auto segment_bytes = static_cast<double>(recomputation.saved_bytes());
  for (int attempt = 0; least > limit && attempt < kMaxAttempts && segment_bytes >= 1; ++attempt) {
    segment_bytes *= kShortening;
    executable = backend.Compile(recomputation.Rewrite(static_cast<int64_t>(segment_bytes)),
                                 outputs, known, Aim::kLeastMemory);
    least = std::min(least, executable->bytes());
  }
  if (least > limit) {
    RefuseWith(absl::StatusCode::kResourceExhausted,
               absl::StrCat("the memory limit of ", limit, " bytes cannot be met. A limit of ",
                            SizeText(least), " would do: ", fixed,
                            " bytes for inputs, weights and results, and ", least - fixed,
                            " for intermediate values, which a smaller batch would lessen."));
  }
  return executable;
}

}  // namespace flatgrad::runtime
