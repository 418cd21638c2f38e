// Reading and writing at listed positions.
#include "ops/primitives/indexed.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/region_text.h"
#include "backends/cuda/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using primitives::Combine;
using primitives::Indexing;

std::string Declare(PieceWriter& writer, const Indexing& x) {
  writer.Needs(KernelFile::kIndexed);
  return Substitute("const Indexing indexing = {$0, $1, $2, $3, $4};\n", writer.By(x.outer),
                    writer.By(x.size), writer.By(x.count), writer.By(x.inner),
                    writer.By(x.index_per_element ? x.inner : 1));
}

int WidthOf(const Indexing& x, std::initializer_list<std::optional<Place>> arrays) {
  const auto aligns = [&](const std::optional<Place>& place) {
    return !place || place->Aligns(4, x.dtype);
  };
  return !x.index_per_element && x.inner % 4 == 0 && std::ranges::all_of(arrays, aligns) ? 4 : 1;
}

void LowerTake(const primitives::Take& /*take*/, Emission& emission) {
  const Indexing x = Indexing::Of(emission.input(0), emission.input(1).shape);
  const int width = WidthOf(x, {emission.Input(0)});
  emission.AddMap(width, [&](PieceWriter& writer) {
    const std::string flag = emission.Check(writer, 1);
    if (x.size == 0) return Substitute("*$0 = 1;\nreturn {};", flag);
    return Declare(writer, x) + Substitute("return indexing.Take<$0>(at, $1, $2, $3);", width,
                                           emission.Reads(writer, 0), emission.Reads(writer, 1),
                                           flag);
  });
}

// Returns where the sorted keys are.
Place AddSort(const Indexing& x, Emission& emission) {
  const int64_t total = emission.input(0).size();
  const int64_t blocks = DivideRoundingUp(total, kThreads);
  Place keys = emission.list().Scratch(total * SizeOf(kUInt64));
  PieceWriter first = emission.NewPiece();
  first.Shares(kThreads * SizeOf(kUInt64));
  std::string body = Declare(first, x);
  body +=
      Substitute("indexing.SortRuns(block, $0, $1, $2, $3);\n", first.Size(total),
                 emission.Reads(first, 0), first.Writes(keys, kUInt64), emission.Check(first, 0));
  emission.Add(std::move(first), body, blocks, /*serial_ns=*/1000);
  for (int shift = std::countr_zero<unsigned>(kThreads); int64_t{1} << shift < total; shift += 2) {
    PieceWriter writer = emission.NewPiece();
    writer.Needs(KernelFile::kIndexed);
    const std::string from = writer.Reads(keys, kUInt64);
    keys = emission.list().Scratch(total * SizeOf(kUInt64));
    body = Substitute(
        "const Index at = block * kThreads + threadIdx.x;\nif (at < $0) Indexing::Merge(at, $0, "
        "$1, $2, $3);\n",
        writer.Size(total), writer.Size(shift), from, writer.Writes(keys, kUInt64));
    emission.Add(std::move(writer), body, blocks, /*serial_ns=*/2000);
  }
  return keys;
}

std::string CombinationOf(Combine combine, DType dtype) {
  using enum ops::ReduceOp;
  if (combine == Combine::kReplace)
    return Substitute("[]($0, $0 update) { return update; }", TypeName(dtype));
  return Combination(combine == Combine::kAdd        ? kSum
                     : combine == Combine::kMultiply ? kProduct
                     : combine == Combine::kMaximum  ? kMaximum
                                                     : kMinimum,
                     dtype);
}

// Each element of the table looks up its own updates.
void LowerPut(const primitives::Put& put, Emission& emission) {
  const Indexing x = Indexing::Of(emission.output(0), emission.input(0).shape);
  if (x.count == 0) {
    return emission.AddMap(1, [&](PieceWriter& writer) {
      return emission.Input(2) ? Substitute("return Load<1>($0 + at);", emission.Reads(writer, 2))
                               : "return {};";
    });
  }
  const Place keys = AddSort(x, emission);
  const int width = WidthOf(x, {emission.Input(1), emission.Input(2)});
  emission.AddMap(
      width,
      [&](PieceWriter& writer) {
        return Declare(writer, x) +
               Substitute("return indexing.Put<$0>(at, $1, $2, $3, $4);", width,
                          emission.Reads(writer, 2), emission.Reads(writer, 1),
                          writer.Reads(keys, kUInt64), CombinationOf(put.combine, x.dtype));
      },
      /*serial_ns=*/1500);
}

void LowerFlatten(const primitives::FlattenIndices& flatten, Emission& emission) {
  emission.AddMap(1, [&](PieceWriter& writer) {
    writer.Needs(KernelFile::kIndexed);
    std::string text = Substitute(
        "const Int64* next = $0 + at * $1;\nint* const flag = $2;\nInt64 position = 0;\n",
        emission.Reads(writer, 0), flatten.shape.size(), emission.Check(writer, 0));
    for (const int64_t size : flatten.shape) {
      absl::SubstituteAndAppend(&text, "position = position * $0 + Resolve(*next++, $0, flag);\n",
                                writer.Size(size));
    }
    return text + "return {position};";
  });
}

}  // namespace

void AddIndexedLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Take>({.lower = LowerTake});
  lowerings.Add<primitives::Put>({.lower = LowerPut});
  lowerings.Add<primitives::FlattenIndices>({.lower = LowerFlatten});
}

}  // namespace flatgrad::cuda
