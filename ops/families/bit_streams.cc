// Small integers that lie side by side in words, with no regard for the words' edges.
#include <bit>
#include <numeric>

#include "base/memory.h"
#include "ops/language/registry.h"
#include "ops/support/codes.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// Each group of `size` codes is one number in base `radix`, and takes `bits` bits.
struct Grouping {
  int64_t radix;
  int64_t size;
  int bits;

  // Holds a group, and a word, at any shift within it.
  DType dtype() const { return bits <= 32 ? kUInt32 : kUInt64; }
  int64_t Groups(int64_t codes) const { return DivideRoundingUp(codes, size); }
  int64_t Words(int64_t codes, int word_bits) const {
    return DivideRoundingUp(Groups(codes) * bits, word_bits);
  }
  // What each code of a group counts for.
  Expr Places(Expr beside) const {
    Ints places = {1};
    while (std::ssize(places) < size) places.push_back(places.back() * radix);
    return Cast(IntsConstant(beside, places), dtype());
  }
};

Grouping GroupingOf(const Call& call) {
  Require(call.Has("bits") != call.Has("radix") && call.Has("radix") == call.Has("group_size"),
          "it needs either bits, or both radix and group_size");
  if (call.Has("bits")) {
    const int64_t bits = call.Int("bits");
    Require(bits >= 1 && bits <= 8, "bits is ", bits, ", but must be from 1 to 8");
    return {int64_t{1} << bits, 1, static_cast<int>(bits)};
  }
  const int64_t radix = call.Int("radix");
  const int64_t size = call.Int("group_size");
  Require(radix >= 2 && radix <= 256 && size > 0, "radix is ", radix, " and group_size ", size,
          ", but they must be from 2 to 256, and positive");
  int64_t numbers = 1;
  for (int64_t code = 0; code < size; ++code, numbers *= radix)
    Require(numbers <= INT64_MAX / radix, "a group of ", size, " codes does not fit an int64");
  return {radix, size, static_cast<int>(std::bit_width(static_cast<uint64_t>(numbers - 1)))};
}

int WordBits(DType dtype) {
  Require(dtype == kUInt8 || dtype == kUInt32, "the words are ", NameOf(dtype),
          ", but must be uint8 or uint32");
  return dtype == kUInt8 ? 8 : 32;
}

// [lines, count] as [lines, groups, size], with zeros at the end.
Expr InGroupsOf(Expr x, int64_t size) {
  const int64_t groups = DivideRoundingUp(x.dim(1), size);
  return Reshape(Concat({x, FullAlong(x, 1, groups * size - x.dim(1), 0)}, 1),
                 {x.dim(0), groups, size});
}

Expr FirstOf(Expr groups, int64_t count) {
  return Slice(Reshape(groups, {groups.dim(0), -1}), 1, 0, count);
}

// Reads each line as a stream with `from` bits of each element, and cuts it into `count` elements
// of `to` bits. The cuts repeat after a common multiple of the two.
Expr Recut(Expr lines, int from, int to, int64_t count) {
  const int period = std::lcm(from, to);
  const Expr sources = InGroupsOf(lines, period / from);
  Exprs pieces;
  for (int first = 0; first < period; first += to) {
    Expr piece;
    for (int source = first / from; source * from < first + to; ++source) {
      const int shift = source * from - first;
      const Expr part = Shifted(Slice(sources, 2, source, 1), shift);
      piece = piece ? piece + part : part;
    }
    pieces.push_back(LowBits(piece, to));
  }
  return FirstOf(Concat(pieces, 2), count);
}

// Applies `work` to x as [lines, size along the axis], which makes that size `count`.
Expr AlongAxis(const Call& call, int64_t count, DType dtype, absl::FunctionRef<Expr(Expr)> work) {
  const int axis = call[0].Axis(call.Int("axis"));
  const Shape shape = WithSize(call[0].shape(), axis, count);
  CheckShape(shape);
  if (ElementCount(shape) == 0) return Full(call[0], {dtype, shape}, 0);
  const Expr x = MoveAxis(call[0], axis, -1);
  const Expr y = Cast(work(Reshape(x, {-1, x.dim(-1)})), dtype);
  return MoveAxis(Reshape(y, WithSize(x.shape(), x.rank() - 1, count)), -1, axis);
}

Expr Pack(const Call& call) {
  const Grouping grouping = GroupingOf(call);
  const DType dtype = call.DTypeAttr("dtype");
  const int bits = WordBits(dtype);
  const int64_t words = grouping.Words(call[0].dim(call.Int("axis")), bits);
  return AlongAxis(call, words, dtype, [&](Expr lines) {
    const Expr codes = InGroupsOf(Cast(lines, grouping.dtype()), grouping.size);
    const Expr groups = Cast(Sum(codes * grouping.Places(codes), {2}), grouping.dtype());
    return Recut(groups, grouping.bits, bits, words);
  });
}

Expr Unpack(const Call& call) {
  const Grouping grouping = GroupingOf(call);
  const int bits = WordBits(call[0].dtype());
  const int64_t count = call[1].ReadInt();
  Require(count >= 0 && count <= kMaxElements, "count is ", count, ", but must be from 0 to 2^48");
  const int64_t words = grouping.Words(count, bits);
  Require(call[0].dim(call.Int("axis")) == words, count, " codes take ", words,
          " words along the axis, but x is ", ToString(call[0]));
  return AlongAxis(call, count, kUInt8, [&](Expr lines) {
    const Expr groups =
        Recut(Cast(lines, grouping.dtype()), bits, grouping.bits, grouping.Groups(count));
    if (grouping.size == 1) return groups;
    const Expr from_each = ExpandDims(groups, 2) / grouping.Places(groups);
    return FirstOf(
        Apply("floormod", {from_each, Scalar(groups, static_cast<double>(grouping.radix))}), count);
  });
}

std::vector<AttrSpec> WithGrouping(std::vector<AttrSpec> own) {
  for (const char* name : {"bits", "radix", "group_size"})
    own.push_back(OptionalAttr(name, AttrType::kInt));
  own.emplace_back("axis", -1);
  return own;
}

}  // namespace

void AddBitStreamsOps(OpRegistry& registry) {
  registry.Add({
      .name = "pack_codes",
      .doc = "Packs each line of codes along the axis into words of uint8 or uint32, lowest bits "
             "first. A code takes `bits` bits. Or else each group_size codes are the digits of a "
             "number in base radix, lowest first, which takes as few bits as hold any such number.",
      .inputs = {"codes"},
      .attrs = WithGrouping({{"dtype", "uint8"}}),
      .dtypes = Only(kUInt8),
      .no_gradient = true,
      .expand = Pack,
      .samples = {"[2,3]{1,2,3,31,0,16} bits=5 -> [2,2]{65,12,31,64}",
                  R"([3,1]{1,2,3} bits=5 axis=0 dtype="uint32" -> uint32[1,1]{3137})",
                  "[7]{0,1,2,0,1,1,2} radix=3 group_size=5 -> [2]{102,7}",
                  "[6]{1,2,3,4,5,6} radix=256 group_size=5 -> [10]{1,2,3,4,5,6,0,0,0,0}",
                  "[0,9] bits=1"},
      .rejects = {{"uint8[2] radix=3", "either bits"},
                  {"uint8[2] radix=256 group_size=8", "does not fit"}},
  });
  registry.Add({
      .name = "unpack_codes",
      .doc = "The first `count` codes of each line that pack_codes made, as uint8.",
      .inputs = {"words", Index("count")},
      .attrs = WithGrouping({}),
      .dtypes = Only(kUInt8) | Only(kUInt32),
      .no_gradient = true,
      .expand = Unpack,
      .samples = {"uint8[3]{136,198,250} int64[]{8} bits=3 -> uint8[8]{0,1,2,3,4,5,6,7}",
                  "[1]{7} int64[]{2} radix=3 group_size=5 -> uint8[2]{1,2}",
                  "uint32[1,1]{3137} int64[]{3} bits=5 axis=0 -> uint8[3,1]{1,2,3}"},
      .rejects = {{"uint8[2] int64[]{8} bits=3", "take 3 words"}},
  });
}

}  // namespace flatgrad::ops
