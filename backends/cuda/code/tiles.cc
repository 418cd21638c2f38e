#include "backends/cuda/code/tiles.h"

#include <algorithm>
#include <bit>

#include "absl/strings/substitute.h"
#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;

// The model of a multiprocessor by which tiles are chosen. It is an H100's, on every GPU.
constexpr int64_t kMultiprocessors = 132;
constexpr double kLanes = 128;
constexpr double kCyclesPerNs = 1.7;
constexpr double kFetchCycles = 600;     // From asking for a slab until it is in shared memory.
constexpr double kCyclesPerProduct = 2;  // Half go to reading shared memory.
constexpr double kPassCycles = 3500;     // Of another launch that adds up parts.

constexpr int64_t kLeastSlabsInPart = 2;
constexpr int64_t kMostPartsForOneThread = 32;

}  // namespace

DType SummedAs(DType dtype) {
  if (IsFloat(dtype)) return dtype == kFloat64 ? kFloat64 : kFloat32;
  return SizeOf(dtype) == 8 ? kUInt64 : kUInt32;
}

Tiles::Tiles(const Job& job) : job_(job) {
  std::optional<Tiles> best;
  for (const auto& [rows, columns] : {std::pair(64, 64),
                                      {32, 64},
                                      {64, 32},
                                      {32, 32},
                                      {16, 64},
                                      {64, 16},
                                      {16, 32},
                                      {32, 16},
                                      {8, 64},
                                      {16, 16},
                                      {8, 32},
                                      {8, 16},
                                      {8, 8}}) {
    Arrange(rows, columns);
    for (const bool splits : {false, true}) {
      const int64_t slabs = DivideRoundingUp(job.depth, slab_);
      const int64_t parts = std::min(slabs / kLeastSlabsInPart, kBlocksThatFill / blocks());
      if (splits && (!job.may_split || parts < 2)) continue;
      if (splits) {
        part_depth_ = DivideRoundingUp(slabs, parts) * slab_;
        parts_ = DivideRoundingUp(job.depth, part_depth_);
      }
      // A larger tile wins unless a smaller is clearly faster: it reads less, and leaves room for
      // others.
      if (!best || serial_ns() < 0.9 * best->serial_ns() ||
          (blocks() <= best->blocks() && serial_ns() < best->serial_ns())) {
        best = *this;
      }
    }
  }
  *this = *best;
}

void Tiles::Arrange(int rows, int columns) {
  rows_ = rows;
  columns_ = columns;
  // A thread holds so many floats of the next slab, or fewer where finding each takes registers
  // too.
  const unsigned held = job_.read_cycles > 1 ? 12 : 24;
  const int most =
      static_cast<int>(std::bit_floor(held * kThreads * 4 / SizeOf(job_.sums) / (rows + columns)));
  const int teams = kThreads * 16 / (rows * columns);
  slab_ = PowerOfTwoFor(job_.depth, std::max(teams, 8), std::max(teams, most));
  row_tiles_ = DivideRoundingUp(job_.rows, rows);
  column_tiles_ = DivideRoundingUp(job_.columns, columns);
  parts_ = 1;
  part_depth_ = job_.depth;
}

double Tiles::serial_ns() const {
  const double work =
      slab_ * (kCyclesPerProduct * rows_ * columns_ + 4.0 * job_.read_cycles * (rows_ + columns_)) /
      kLanes;
  const auto waves = static_cast<double>(DivideRoundingUp(blocks(), kMultiprocessors));
  const auto slabs = static_cast<double>(DivideRoundingUp(part_depth_, slab_));
  return (kFetchCycles + slabs * std::max(kFetchCycles, waves * work) +
          (parts_ > 1 ? kPassCycles : 0)) /
         kCyclesPerNs;
}

std::string Tiles::Start(PieceWriter& writer, int64_t depth) const {
  writer.Needs(KernelFile::kTiles);
  writer.Shares(SizeOf(job_.sums) * std::max(16 * kThreads, slab_ * (rows_ + columns_ + 8)));
  return Substitute(
      "const Tiling tiling = {$0, $1, $2, $3, $4, $5, $6};\nconst Tile tile(tiling, block);\n",
      writer.By(column_tiles_), writer.By(row_tiles_), writer.By(job_.matrices),
      writer.Size(job_.rows), writer.Size(job_.columns), writer.Size(depth),
      writer.Size(part_depth_));
}

std::string Tiles::Multiply(int width, absl::string_view finish) const {
  return Substitute(
      "MultiplyTile<$0, $1, $2, $3, $4>(tiling, tile, left, right,\n"
      "[&](Index row, Index column, const Pack<$0, $4>& sums) { $5; });\n",
      TypeName(job_.sums), rows_, columns_, slab_, width, finish);
}

void Tiles::AddTo(Emission& emission, int width,
                  absl::FunctionRef<std::string(PieceWriter&)> operands) const {
  const TensorType& result = emission.output(0);
  PieceWriter writer = emission.NewPiece();
  std::string body = Start(writer, job_.depth);
  body += operands(writer);
  if (parts_ == 1) {
    absl::StrAppend(&body, "const auto finish = ", emission.Finish(writer, width), ";\n",
                    Multiply(width, Substitute("finish(place(row, column), CastEach<$0>(sums))",
                                               TypeName(result.dtype))));
    return emission.Add(std::move(writer), body, blocks(), serial_ns());
  }
  const Place parts = emission.list().Scratch(parts_ * result.size() * SizeOf(job_.sums));
  body += Multiply(width, Substitute("Store($0 + (tile.part * $1 + place(row, column)), sums)",
                                     writer.Writes(parts, job_.sums), writer.Size(result.size())));
  emission.Add(std::move(writer), body, blocks(), serial_ns() - kPassCycles / kCyclesPerNs);
  AddSumOfParts(emission, parts);
}

void Tiles::AddSumOfParts(Emission& emission, Place parts) const {
  const TensorType& result = emission.output(0);
  if (parts_ > kMostPartsForOneThread && result.dtype == job_.sums) {
    return AddRegion({{parts_, result.size()},
                      {{Term::kLoad, job_.sums, {}, parts, {result.size(), 1}},
                       {Term::kReduce, job_.sums, {0}, emission.Output(0), {0, 1}}}},
                     emission.list());
  }
  emission.AddMap(
      1,
      [&](PieceWriter& writer) {
        return Substitute(
            "$0 sum = $1[at];\n_Pragma(\"unroll 8\") for (Index part = 1; part < $2; ++part) sum "
            "+= $1[part * $3 + at];\n"
            "return {Cast<$4>(sum)};",
            TypeName(job_.sums), writer.Reads(parts, job_.sums), writer.Size(parts_),
            writer.Size(result.size()), TypeName(result.dtype));
      },
      0, 0);
}

std::string MatrixText::Write(PieceWriter& writer) const {
  const bool along_depth = steps != 1 && (step_stride == 1 || lines == 1 || line_stride != 1);
  const auto by_fours = [](int64_t count) { return count % 4 == 0; };
  const bool packs = (along_depth ? step_stride == 1 && by_fours(steps) && by_fours(line_stride)
                                  : line_stride == 1 && by_fours(lines) && by_fours(step_stride)) &&
                     place.Aligns(4, dtype) && std::ranges::all_of(other_strides, by_fours);
  return Substitute("Matrix<$0, $1>($2 + $3, $4, $5)", along_depth, packs ? 4 : 1,
                    writer.Reads(place, dtype), Offset(writer, other_strides),
                    writer.Size(line_stride), writer.Size(step_stride));
}

}  // namespace flatgrad::cuda
