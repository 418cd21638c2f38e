// Weights that are quantised in blocks, to 2, 4 or 8 bits each.
#include <algorithm>

#include "base/memory.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/unblock.h"
#include "ops/support/codes.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

int64_t BitsOf(const Call& call) {
  const int64_t bits = call.Int("bits");
  Require(bits == 2 || bits == 4 || bits == 8, "bits is ", bits, ", but must be 2, 4 or 8");
  return bits;
}

int64_t BlockOf(const Call& call) {
  const int64_t block = call.Int("block_size");
  Require(block > 0 && block <= INT32_MAX, "block_size is ", block,
          ", but must be a positive int32");
  return block;
}

// The first `count` codes in the bytes along the last axis, lowest bits first.
Expr CodesIn(Expr bytes, int64_t bits, int64_t count) {
  const int64_t per_byte = 8 / bits;
  Require(bytes.dtype() == kUInt8 && bytes.dim(-1) == DivideRoundingUp(count, per_byte), count,
          " codes of ", bits, " bits take ", DivideRoundingUp(count, per_byte),
          " of uint8, but they are in ", ToString(bytes));
  if (per_byte == 1) return bytes;
  const Expr codes = CodesOfBytes(bytes, static_cast<int>(bits), -1);
  Shape shape = bytes.shape();
  shape.back() *= per_byte;
  return Slice(Reshape(codes, shape), -1, 0, count);
}

// The operands of dequantize_blocks, each with a row for each line.
struct Blocks {
  primitives::Unblock sizes;
  Expr bytes;
  Expr scales;
  Expr zero_points;
};

Blocks BlocksOf(const Call& call) {
  const int64_t bits = BitsOf(call);
  const int64_t block = BlockOf(call);
  const int64_t length = call.Int("length");
  Require(length >= 0 && length <= INT32_MAX && block * bits % 8 == 0,
          "length may not be negative, and a block must fill whole bytes");
  const int64_t count = DivideRoundingUp(length, block);
  const int64_t lines = call[0].dim(0);
  // Files give these as vectors too.
  const auto by_line = [&](Expr x, int64_t each, const char* what) {
    const bool fits =
        lines == 0 ? x.size() == 0 : x.size() % lines == 0 && x.size() / lines == each;
    Require(fits, lines, " lines of ", length, " codes in blocks of ", block, " need ", each, " ",
            what, " each, but there are ", ToString(x));
    return Reshape(x, {lines, each});
  };
  Require(call[0].dtype() == kUInt8, "the codes must be uint8, but are ", ToString(call[0]));
  Blocks blocks = {{bits, block, length, call.Bool("meets_bytes")},
                   by_line(call[0], count * block * bits / 8, "bytes")};
  blocks.scales = by_line(call[1], count, "scales");
  const Expr zeros = call[2];
  if (!zeros) {
    blocks.zero_points = Full(blocks.scales, blocks.scales.type(), 1 << (bits - 1));
  } else if (IsFloat(zeros.dtype())) {
    blocks.zero_points = Cast(by_line(zeros, count, "zero points"), call[1].dtype());
  } else {
    const Expr bytes = by_line(zeros, DivideRoundingUp(count * bits, 8), "bytes of zero points");
    blocks.zero_points = Cast(CodesIn(bytes, bits, count), call[1].dtype());
  }
  return blocks;
}

Expr DequantizeBlocks(const Call& call) {
  const auto [sizes, bytes, scales, zero_points] = BlocksOf(call);
  const Shape shape = {scales.dim(0), scales.dim(1), sizes.block};
  const Shape padded = {shape[0], shape[1] * shape[2]};
  const auto spread = [&, length = sizes.length](Expr factors) {
    if (!call[3])
      return Slice(Reshape(BroadcastTo(ExpandDims(factors, 2), shape), padded), 1, 0, length);
    Require(call[3].rank() == 1 && call[3].size() >= length, "the block of each of ", length,
            " codes is needed, but there are ", ToString(call[3]));
    return Apply("gather", {factors, Slice(call[3], 0, 0, length)}, {{"axis", 1}});
  };
  const Expr codes = Slice(CodesIn(bytes, sizes.bits, padded[1]), 1, 0, sizes.length);
  return (Cast(codes, scales.dtype()) - spread(zero_points)) * spread(scales);
}

Expr FastDequantizeBlocks(const Call& call) {
  const auto [sizes, bytes, scales, zero_points] = BlocksOf(call);
  if (call[3] || scales.size() == 0) return {};
  return Emit(sizes, {bytes, scales, zero_points})[0];
}

// Only what is gathered is dequantised.
Expr GatherBlocks(const Call& call) {
  const Expr table = call[0];
  const int axis = table.Axis(call.Int("gather_axis"));
  const int blocked = table.Axis(call.Int("quantize_axis"));
  const int64_t block = BlockOf(call);
  const bool in_bytes = table.dtype() == kUInt8;
  const int64_t bits = in_bytes ? BitsOf(call) : 8;
  Require(bits == 8 || (axis != blocked && axis != table.rank() - 1),
          "codes that share bytes cannot be gathered along their last or their quantised axis");
  Shape shape = table.shape();
  shape.back() *= 8 / bits;
  Shape factors = shape;
  factors[blocked] = DivideRoundingUp(shape[blocked], block);
  Require(call[2].shape() == factors, "the scales of ", ToString(shape), " must be ",
          ToString(factors), ", but are ", ToString(call[2]));

  const int64_t count = table.dim(axis);
  const auto size = static_cast<double>(count);
  const Expr given = Cast(Reshape(call[1], {call[1].size()}), kInt64);
  const Expr inside = And(given >= -size, given < size);
  const Expr at = Where(inside, Where(given < 0, given + size, given), 0);
  const auto gather = [&](Expr from, Expr where) {
    return Apply("gather", {from, where}, {{"axis", axis}});
  };
  const Expr block_at = axis == blocked ? at / static_cast<double>(block) : at;
  const Expr scales = gather(call[2], block_at);
  Expr codes = gather(table, at);
  Expr zeros = call[3] ? gather(call[3], block_at) : Expr();
  Expr values;
  if (bits < 8 && blocked == table.rank() - 1 && shape.back() % block == 0 &&
      block * bits % 8 == 0) {
    const Expr lines = Reshape(codes, {SizeOfAxes(codes, 0, blocked), codes.dim(-1)});
    values = Reshape(Apply("dequantize_blocks", {lines, scales, zeros},
                           {{"bits", bits}, {"block_size", block}, {"length", shape.back()}}),
                     primitives::WithSize(shape, axis, given.size()));
  } else {
    if (bits < 8) codes = CodesIn(codes, bits, shape.back());
    if (bits < 8 && zeros) zeros = CodesIn(zeros, bits, factors.back());
    if (in_bytes && !zeros) zeros = Scalar(codes, 1 << (bits - 1));
    values = Apply("dequantize", {codes, scales, zeros},
                   {{"axis", blocked}, {"block_size", axis == blocked ? 1 : block}});
  }
  Shape column(table.rank(), 1);
  column[axis] = given.size();
  shape.insert(shape.erase(shape.begin() + axis), call[1].shape().begin(), call[1].shape().end());
  return Reshape(Where(Reshape(inside, column), values, 0), shape);
}

}  // namespace

void AddBlockWeightsOps(OpRegistry& registry) {
  registry.Add({
      .name = "dequantize_blocks",
      .doc =
          "(code - zero_point) * scale, as a matrix with `length` columns. Each line has whole "
          "blocks of codes, lowest bits first, and a scale for each block. Zero points are "
          "floats, or share bytes as codes do, and default to half of the codes' range. `blocks` "
          "may say which block each column belongs to. A matmul reads the codes themselves. With "
          "meets_bytes, it may round each block of its other operand to 8 bits.",
      .inputs = {Index("codes"), Setting("scales"), Optional(Setting(Untyped("zero_points"))),
                 Optional(Index("blocks"))},
      .attrs = {{"bits", 4},
                RequiredAttr("block_size", AttrType::kInt),
                RequiredAttr("length", AttrType::kInt),
                {"meets_bytes", false}},
      .expand = DequantizeBlocks,
      .fast = FastDequantizeBlocks,
      .samples =
          {"uint8[1,2]{152,7} [2]{2,3} block_size=2 length=3 -> [1,3]{0,2,-3} <- _ [2]{1,-1}",
           "uint8[1,1]{228} [1]{2} uint8[1]{1} bits=2 block_size=4 length=4 -> [1,4]{-2,0,2,4}",
           ("uint8[1,2]{3,5} [2]{1,2} [2]{0.5,1} int32[2]{1,0} bits=8 block_size=1 length=2 "
            "-> [1,2]{4,4.5}"),
           "uint8[3,2,8]~0..255 [3,2] uint8[3,1]~0..255 block_size=16 length=19"},
      .rejects = {{"uint8[2,2] [3] block_size=2 length=4", "need 2 scales each"},
                  {"uint8[2,2] [4] bits=3 block_size=2 length=4", "2, 4 or 8"}},
  });
  registry.Add({
      .name = "gather_blocks",
      .doc =
          "gather from a table that is quantised in blocks along quantize_axis, and then "
          "dequantize. A table of uint8 holds codes of `bits` bits along its last axis, as do its "
          "zero points, which default to half of the codes' range. An index outside the table "
          "gives zeros.",
      .inputs = {Index("table"), Index("indices"), Setting("scales"),
                 Optional(Index("zero_points"))},
      .attrs = {{"gather_axis", 0}, {"quantize_axis", 1}, {"block_size", 128}, {"bits", 4}},
      .expand = GatherBlocks,
      .samples = {("uint8[2,1]{152,7} int64[3]{-1,0,2} [2,1]{2,3} block_size=2 "
                   "-> [3,2]{-3,-24,0,2,0,0}"),
                  ("int8[1,3]{1,2,3} int32[2]{2,1} [1,2]{2,10} int8[1,2]{0,1} gather_axis=1 "
                   "block_size=2 -> [1,2]{20,4}"),
                  "uint8[5,3]~0..255 int64[2,2]~0..4 [5,3] uint8[5,1]~0..255 bits=2 block_size=4",
                  "uint8[5,3]~0..255 int64[2]~0..4 [5,2] uint8[5,1]~0..255 block_size=4"},
      .rejects = {{"int8[2,4] int64[1]{0} [2,1] block_size=2", "must be [2,2]"}},
  });
}

}  // namespace flatgrad::ops
