#include "backends/cuda/code/rows.h"

#include "absl/strings/substitute.h"
#include "base/memory.h"

namespace flatgrad::cuda {

// Four packs each keep memory busy. Few rows are done sooner with one each.
int LanesFor(int64_t rows, int64_t packs) {
  const bool fills = rows * packs >= 4 * kBlocksThatFill * kThreads;
  return PowerOfTwoFor(DivideRoundingUp(packs, fills ? 4 : 1), 1, kThreads);
}

void AddRows(Emission& emission, int64_t columns, absl::FunctionRef<std::string(PieceWriter&)> call,
             bool one_each) {
  const DType dtype = emission.input(0).dtype;
  const int64_t rows = emission.input(0).size() / columns;
  int width = columns % 4 == 0 ? 4 : 1;
  for (size_t index = 0; index < emission.input_count(); ++index) {
    if (!emission.Input(index).value().Aligns(4, dtype)) width = 1;
  }
  const int lanes = LanesFor(rows, columns / width);
  PieceWriter writer = emission.NewPiece();
  writer.Needs(KernelFile::kRows);
  writer.Shares(kThreads * sizeof(double));
  std::string body =
      absl::Substitute("const Row<$0, $1, $2> row(block, $3, $4);\n$5", TypeName(dtype), lanes,
                       width, writer.Size(rows), writer.Size(columns), call(writer));
  absl::StrAppend(&body, ", ", emission.Finish(writer, one_each ? 1 : width), ");\n");
  emission.Add(std::move(writer), body, DivideRoundingUp(rows * lanes, kThreads),
               /*serial_ns=*/500);
}

void AddLines(Emission& emission, const primitives::Lines& lines, int lanes,
              absl::FunctionRef<std::string(PieceWriter&)> call) {
  constexpr double kElementNs = 30;
  PieceWriter writer = emission.NewPiece();
  writer.Needs(KernelFile::kIndexed);
  writer.Shares(kThreads * sizeof(double));
  const int64_t count = lines.outer * lines.inner;
  const std::string body =
      absl::Substitute("Line<$0>(block, $1, $2, $3).$4;\n", lanes, writer.Size(count),
                       writer.Size(lines.size), writer.By(lines.inner), call(writer));
  emission.Add(std::move(writer), body, DivideRoundingUp(count * lanes, kThreads),
               kElementNs * static_cast<double>(lines.size) / lanes);
}

}  // namespace flatgrad::cuda
