// The checks of what a run is given. A value that fails one goes on as a harmless one.
#include "ops/primitives/checks.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;

void LowerAssert(const primitives::Assert& /*assertion*/, Emission& emission) {
  if (const int64_t count = emission.input(0).size(); count > 0) {
    PieceWriter writer = emission.NewPiece();
    const std::string body = Substitute(
        "const Index at = block * kThreads + threadIdx.x;\nif (at < $0 && !$1[at]) *$2 = 1;\n",
        writer.Size(count), emission.Reads(writer, 0), emission.Check(writer, 0));
    emission.Add(std::move(writer), body, DivideRoundingUp(count, kThreads));
  }
  emission.AddMap(1, [&](PieceWriter& writer) {
    return Substitute("return Load<1>($0 + at);", emission.Reads(writer, 1));
  });
}

// Statements that read `value`, and return if it is not from 0 to `most`.
std::string Within(PieceWriter& writer, Emission& emission, absl::string_view at, int64_t most,
                   absl::string_view unless = "") {
  return Substitute(
      "const Int64 value = $0[$1];\n$2if (value < 0 || value > $3) {\n*$4 = 1;\nreturn {};\n}\n",
      emission.Reads(writer, 0), at, unless, writer.Bits(most, kInt64), emission.Check(writer, 0));
}

void LowerRange(const primitives::CheckRange& range, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    return Within(writer, emission, "at", range.most) + "return {value};";
  });
}

void LowerLabels(const primitives::CheckLabels& labels, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    const std::string unless = labels.ignored ? Substitute("if (value == $0) return {-1};\n",
                                                           writer.Bits(*labels.ignored, kInt64))
                                              : "";
    return Within(writer, emission, "at", labels.classes - 1, unless) + "return {value};";
  });
}

void LowerActiveSteps(const primitives::ActiveSteps& active, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    const std::string row = writer.By(emission.input(0).size()) + ".Peel(at)";
    return Within(writer, emission, row, active.steps) + "return {at < value};";
  });
}

}  // namespace

void AddChecksLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Assert>({.lower = LowerAssert});
  lowerings.Add<primitives::CheckRange>({.lower = LowerRange});
  lowerings.Add<primitives::CheckLabels>({.lower = LowerLabels});
  lowerings.Add<primitives::ActiveSteps>({.lower = LowerActiveSteps});
}

}  // namespace flatgrad::cuda
