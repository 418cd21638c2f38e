// Weights in the block formats of other libraries: GGUF's, and the 4-bit floats of bitsandbytes.
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/memory.h"
#include "ops/language/registry.h"
#include "ops/support/codes.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// The fields of uint8[blocks, bytes]. Each is named by its offset, and is [blocks, count].
struct Blocks {
  Expr Bytes(int at, int count) const { return Slice(all, 1, at, count); }
  Expr Signed(int at, int count) const { return Cast(Cast(Bytes(at, count), kInt8), kFloat32); }

  // A little-endian float.
  Expr Real(int at, DType dtype = kFloat16) const {
    const DType word = dtype == kFloat16 ? kUInt16 : kUInt32;
    Expr bits = Cast(Bytes(at, 1), word);
    for (int byte = 1; byte < static_cast<int>(SizeOf(dtype)); ++byte)
      bits = bits + Shifted(Cast(Bytes(at + byte, 1), word), 8 * byte);
    return Cast(Apply("bitcast", {bits}, {{"dtype", dtype}}), kFloat32);
  }

  // Each run of bytes gives the codes in its lowest bits, then those above them, and so on.
  Expr Codes(int at, int count, int bits, int run) const {
    const Expr runs = Reshape(Bytes(at, count), {all.dim(0), count / run, run});
    return Cast(Reshape(CodesOfBytes(runs, bits, 2), {all.dim(0), -1}), kFloat32);
  }

  // Digits in base 3, of which each byte holds up to five as a fraction of 256.
  Expr Trits(int at, int count, int digits) const {
    const Expr powers = Slice(Cast(IntsConstant(all, {1, 3, 9, 27, 81}), kUInt8), 0, 0, digits);
    const Expr fractions = ExpandDims(Bytes(at, count), 1) * ExpandDims(powers, 1);
    return Floor(Cast(Reshape(fractions, {all.dim(0), -1}), kFloat32) * (3.0 / 256));
  }

  Expr all;
};

// One factor for each equal share of a block's elements.
Expr Spread(Expr factors, int64_t elements) {
  const Shape shares = {factors.dim(0), factors.dim(1), elements / factors.dim(1)};
  return Reshape(BroadcastTo(ExpandDims(factors, 2), shares), {factors.dim(0), elements});
}

Expr Scaled(Expr factors, Expr codes) { return Spread(factors, codes.dim(1)) * codes; }

Expr LookUp(const std::vector<double>& table, Expr codes) {
  const Tensor values = Tensor::FromDoubles({kFloat32, {std::ssize(table)}}, table);
  return Gather(Constant(codes, values), Cast(codes, kInt32), 0);
}

Expr NonLinear(Expr codes) {
  return LookUp({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, codes);
}

// Twice the value of a float with 2 bits of exponent and 1 of fraction.
Expr DoubledFp4(Expr codes) {
  return LookUp({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes);
}

Expr LookUpBytes(Expr bytes, double (*value)(int byte)) {
  std::vector<double> table(256);
  for (int byte = 0; byte < 256; ++byte) table[byte] = value(byte);
  return LookUp(table, bytes);
}

double HalfOfE8M0(int byte) { return std::ldexp(1, byte - 128); }

// It has no sign, and its NaN counts as 0.
double HalfOfE4M3(int byte) {
  const int exponent = byte >> 3 & 15;
  if (byte == 127) return 0;
  return std::ldexp((byte & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 11);
}

Expr FiveBits(const Blocks& b, int at) {
  return b.Codes(at + 4, 16, 4, 16) + 16 * b.Codes(at, 4, 1, 1);
}

// Q4_K and Q5_K have 8 scales and 8 minima of 6 bits. The first four of each fill the low bits of
// a byte, and lend its top bits to the last four.
Expr WithSixBitFactors(const Blocks& b, Expr codes) {
  const auto factors = [&](int which) {
    const Expr bytes = b.Bytes(4 + 4 * which, 4);
    const Expr low = LowBits(Shifted(b.Bytes(12, 4), -4 * which), 4);
    const Expr all = Concat({LowBits(bytes, 6), low + Shifted(Shifted(bytes, -6), 4)}, 1);
    return b.Real(2 * which) * Cast(all, kFloat32);
  };
  return Scaled(factors(0), codes) - Spread(factors(1), 256);
}

Expr Q2K(const Blocks& b) {
  const Expr factors = b.Codes(0, 16, 4, 16);
  return Scaled(b.Real(80) * Slice(factors, 1, 0, 16), b.Codes(16, 64, 2, 32)) -
         Spread(b.Real(82) * Slice(factors, 1, 16, 16), 256);
}

Expr Q3K(const Blocks& b) {
  const Expr scales = b.Codes(96, 8, 4, 8) + 16 * b.Codes(104, 4, 2, 4) - 32;
  return Scaled(b.Real(108) * scales, b.Codes(32, 64, 2, 32) + 4 * b.Codes(0, 32, 1, 32) - 4);
}

Expr Q4K(const Blocks& b) { return WithSixBitFactors(b, b.Codes(16, 128, 4, 32)); }

Expr Q5K(const Blocks& b) {
  return WithSixBitFactors(b, b.Codes(48, 128, 4, 32) + 16 * b.Codes(16, 32, 1, 32));
}

Expr Q6K(const Blocks& b) {
  return Scaled(b.Real(208) * b.Signed(192, 16),
                b.Codes(0, 128, 4, 64) + 16 * b.Codes(128, 64, 2, 32) - 32);
}

Expr Iq4Xs(const Blocks& b) {
  const Expr scales = b.Codes(4, 4, 4, 1) + 16 * b.Codes(2, 2, 2, 1) - 32;
  return Scaled(b.Real(0) * scales, NonLinear(b.Codes(8, 128, 4, 16)));
}

Expr Tq1(const Blocks& b) {
  return b.Real(52) * (Concat({b.Trits(0, 32, 5), b.Trits(32, 16, 5), b.Trits(48, 4, 4)}, 1) - 1);
}

Expr MxFp4(const Blocks& b) {
  return LookUpBytes(b.Bytes(0, 1), HalfOfE8M0) * DoubledFp4(b.Codes(1, 16, 4, 16));
}

Expr NvFp4(const Blocks& b) {
  return Scaled(LookUpBytes(b.Bytes(0, 4), HalfOfE4M3), DoubledFp4(b.Codes(4, 32, 4, 8)));
}

struct Format {
  absl::string_view name;
  int64_t elements;  // In a block,
  int64_t bytes;     // which takes so many.
  Expr (*decode)(const Blocks& b);
};

constexpr Format kFormats[] = {
    {"gguf:q1_0", 128, 18, [](auto& b) { return b.Real(0) * (2 * b.Codes(2, 16, 1, 1) - 1); }},
    {"gguf:q2_0", 64, 18, [](auto& b) { return b.Real(0) * (b.Codes(2, 16, 2, 1) - 1); }},
    {"gguf:q4_0", 32, 18, [](auto& b) { return b.Real(0) * (b.Codes(2, 16, 4, 16) - 8); }},
    {"gguf:q4_1", 32, 20, [](auto& b) { return b.Real(0) * b.Codes(4, 16, 4, 16) + b.Real(2); }},
    {"gguf:q5_0", 32, 22, [](auto& b) { return b.Real(0) * (FiveBits(b, 2) - 16); }},
    {"gguf:q5_1", 32, 24, [](auto& b) { return b.Real(0) * FiveBits(b, 4) + b.Real(2); }},
    {"gguf:q8_0", 32, 34, [](auto& b) { return b.Real(0) * b.Signed(2, 32); }},
    {"gguf:q8_1", 32, 36, [](auto& b) { return b.Real(0) * b.Signed(4, 32); }},
    {"gguf:q2_k", 256, 84, Q2K},
    {"gguf:q3_k", 256, 110, Q3K},
    {"gguf:q4_k", 256, 144, Q4K},
    {"gguf:q5_k", 256, 176, Q5K},
    {"gguf:q6_k", 256, 210, Q6K},
    {"gguf:q8_k", 256, 292, [](auto& b) { return b.Real(0, kFloat32) * b.Signed(4, 256); }},
    {"gguf:iq4_nl", 32, 18, [](auto& b) { return b.Real(0) * NonLinear(b.Codes(2, 16, 4, 16)); }},
    {"gguf:iq4_xs", 256, 136, Iq4Xs},
    {"gguf:tq1_0", 256, 54, Tq1},
    {"gguf:tq2_0", 256, 66, [](auto& b) { return b.Real(64) * (b.Codes(0, 64, 2, 32) - 1); }},
    {"gguf:mxfp4", 32, 17, MxFp4},
    {"gguf:nvfp4", 64, 36, NvFp4},
};

const Format& FormatNamed(absl::string_view name) {
  std::vector<absl::string_view> names;
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
    names.push_back(format.name);
  }
  RefuseWith(absl::StatusCode::kUnimplemented,
             absl::StrCat("format ", Quoted(name), " is not supported. Quantise to one of ",
                          absl::StrJoin(names, ", "), "."));
}

Expr DequantizeGguf(const Call& call) {
  const Format& format = FormatNamed(call.String("format"));
  const DType dtype = call.DTypeAttr("dtype");
  Require(IsFloat(dtype), "dtype is ", NameOf(dtype), ", but must be a float");
  const Shape shape = call.IntList("shape");
  CheckShape(shape);
  Require(!shape.empty() && shape.back() % format.elements == 0, "shape is ", ToString(shape),
          ", but must end in whole blocks of ", format.elements);
  const int64_t blocks = ElementCount(shape) / format.elements;
  Require(call[0].shape() == Shape{blocks * format.bytes}, ToString(shape), " in ", format.name,
          " takes ", blocks * format.bytes, " bytes, but there are ", ToString(call[0]));
  if (blocks == 0) return Full(call[0], {dtype, shape}, 0);
  return Cast(Reshape(format.decode({Reshape(call[0], {blocks, format.bytes})}), shape), dtype);
}

Expr DequantizeNibbles(const Call& call) {
  const std::vector<double> tables[] = {
      {0, 1.0 / 192, 2.0 / 3, 1, 1.0 / 3, 0.5, 1.0 / 6, 0.25,  //
       -0.0, -1.0 / 192, -2.0 / 3, -1, -1.0 / 3, -0.5, -1.0 / 6, -0.25},
      // Quantiles of the normal distribution.
      {-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
       0.079580300, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1}};
  const Shape shape = call.IntList("shape");
  CheckShape(shape);
  const int64_t count = ElementCount(shape);
  const int64_t block = call.Int("block_size");
  Require(block > 0 && block <= INT32_MAX, "block_size is ", block,
          ", but must be a positive int32");
  const Expr bytes = call[0];
  const Expr scales = call[1];
  Require(bytes.dtype() == kUInt8 && bytes.size() == DivideRoundingUp(count, 2) &&
              scales.size() == DivideRoundingUp(count, block),
          ToString(shape), " takes ", DivideRoundingUp(count, 2), " of uint8 and ",
          DivideRoundingUp(count, block), " scales, but there are ", ToString(bytes), " and ",
          ToString(scales));
  const std::vector<double>& table = tables[call.Choice("format", {"fp4", "nf4"})];
  if (count == 0) return Full(scales, {scales.dtype(), shape}, 0);
  // A table of pairs takes half as many look-ups as one of codes.
  std::vector<double> pairs;
  for (int byte = 0; byte < 256; ++byte)
    pairs.insert(pairs.end(), {table[byte / 16], table[byte % 16]});
  const Expr values =
      Gather(call.Constant(Tensor::FromDoubles({scales.dtype(), {256, 2}}, pairs)), bytes, 0);
  const Expr factors = Spread(Reshape(scales, {1, -1}), scales.size() * block);
  return Reshape(Slice(Reshape(values, {1, -1}), 1, 0, count) * Slice(factors, 1, 0, count), shape);
}

}  // namespace

void AddForeignBlocksOps(OpRegistry& registry) {
  registry.Add({
      .name = "dequantize_gguf",
      .doc = "Decodes the bytes of a GGUF tensor, in float32, and casts the result. format is "
             "\"gguf:\" and then q1_0, q2_0, q4_0, q4_1, q5_0, q5_1, q8_0, q8_1, q2_k to q6_k, "
             "q8_k, iq4_nl, iq4_xs, tq1_0, tq2_0, mxfp4 or nvfp4.",
      .inputs = {"bytes"},
      .attrs = {RequiredAttr("format", AttrType::kString),
                RequiredAttr("shape", AttrType::kInts),
                {"dtype", "float32"}},
      .dtypes = Only(kUInt8),
      .no_gradient = true,
      .expand = DequantizeGguf,
      .samples =
          {R"([17]{128,33,247,0,0,0,0,0,0,0,0,0,0,0,0,0,0} format="gguf:mxfp4" shape=[32] )"
           "-> float32[32]{1,12,0,0,0,0,0,0,0,0,0,0,0,0,0,0,2,-12,0,0,0,0,0,0,0,0,0,0,0,0,0,0}",
           R"([420]~0..60 format="gguf:q6_k" shape=[2,256] dtype="float64")",
           R"([0] format="gguf:q4_0" shape=[0,32])"},
      .rejects = {{R"(uint8[18] format="gguf:q4_0" shape=[2,32])", "takes 36 bytes"},
                  {R"(uint8[50] format="gguf:iq1_s" shape=[256])", "is not supported"}},
  });
  registry.Add({
      .name = "dequantize_nibbles",
      .doc = "Decodes the 4-bit floats of bitsandbytes, whose format is fp4 or nf4. The high half "
             "of a byte comes first, and each block_size elements in a row share a scale.",
      .inputs = {Index("codes"), Setting("scales")},
      .attrs = {RequiredAttr("format", AttrType::kString), RequiredAttr("shape", AttrType::kInts),
                RequiredAttr("block_size", AttrType::kInt)},
      .expand = DequantizeNibbles,
      .samples = {R"(uint8[2]{61,112} [2]{2,8} format="fp4" shape=[1,3] block_size=2 )"
                  "-> [1,3]{2,-1,2} <- _ [2]{0.5,0.25}",
                  R"(uint8[9]~0..255 [2] format="nf4" shape=[3,6] block_size=16)"},
      .rejects = {{R"(uint8[2] [1] format="nf4" shape=[4] block_size=2)", "2 scales"}},
  });
}

}  // namespace flatgrad::ops
