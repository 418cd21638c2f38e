#include "io/exports/nodes/primitives.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "io/exports/nodes/elements.h"
#include "ops/primitives/resample.h"

namespace flatgrad::exporting {
namespace {

Value Zeros(const Use& use, DimSpan shape) {
  return use.sizes.Expanded(use.builder.Constant(Tensor::Scalar(use.dtype, 0)), shape);
}

Value Counting(const Use& use, const Size& count) { return Range(use.sizes.List({count})); }
Value Within(Value x, Value end) { return And(0 <= x, x < end); }

// Checks of what a run is given.

Value Assert(const Use& use) {
  return Checked(use[1], use[0],
                 "failed: " + use.by_trial[0]->Parameters().at("message").AsString());
}

Value CheckRange(const Use& use) {
  return Checked(use[0], Within(use[0], use.sizes.List({use.Parameter("most") + 1})),
                 use.by_trial[0]->Parameters().at("noun").AsString() + " out of range");
}

Value CheckLabels(const Use& use) {
  const Value is_class = Within(use[0], use.sizes.List({use.Parameter("classes")}));
  const Ints ignored = use.by_trial[0]->Parameters().at("ignored").AsInts();
  if (ignored.empty()) return Checked(use[0], is_class, "label out of range");
  const Value skips = Equal(use[0], Reshape(use.builder.List({use.Fixed("ignored")}), {}));
  return Checked(Where(skips, -1, use[0]), Or(skips, is_class), "label out of range");
}

Value ActiveSteps(const Use& use) {
  const Size steps = use.Parameter("steps");
  const Value lengths =
      Checked(use[0], Within(use[0], use.sizes.List({steps + 1})), "length out of range");
  return Unsqueeze(Counting(use, steps), {1, 2}) < Reshape(lengths, {1, -1, 1});
}

// Indexing.

Value Take(const Use& use) {
  if (use.shapes[1][0] == 1 && use.shapes[1][3] == 1) {
    return OpAlong("Gather", 2, {use[0], use.sizes.Reshaped(use[1], {use.shapes[1][2]})});
  }
  return OpAlong("GatherElements", 2, {use[0], use.sizes.Expanded(use[1], use.result())});
}

Value Put(const Use& use) {
  constexpr const char* kReductions[] = {nullptr, "add", "max", "min", "mul"};
  const int64_t combine = use.Fixed("combine");
  const Value table = use.operands.size() > 2 ? use[2] : Zeros(use, use.result());
  if (use.dtype != kUInt64 || (combine != 2 && combine != 3))
    return Scatter(table, use[0], use[1], 2, kReductions[combine]);
  // It would be compared as if it had a sign.
  return Cast(Scatter(SortKeys(table), use[0], SortKeys(use[1]), 2, kReductions[combine]) + -0x1p63,
              kUInt64);
}

Value FlattenIndices(const Use& use) {
  Dims shape;
  Dims strides;
  for (int64_t axis = 0; axis < use.shapes[0].back().Fixed(); ++axis) {
    shape.push_back(use.Parameter("shape", axis));
    for (Size& stride : strides) stride = stride * shape.back();
    strides.emplace_back(1);
  }
  const Value sizes = use.sizes.List(shape);
  const Value at = Where(use[0] < 0, use[0] + sizes, use[0]);
  return Op("ReduceSum",
            {Checked(at, Within(at, sizes), "index out of range") * use.sizes.List(strides),
             use.builder.List({-1})},
            {{"keepdims", 0}});
}

Value FindTrue(const Use& use) { return Reshape(Op("NonZero", {Reshape(use[0], {-1})}), {-1}); }

Value Blend(const Use& use) {
  const int64_t part = use.Fixed("part");  // The table, the weights or the rows.
  const Dims& taps = use.shapes[0];
  const Size width = use.shapes[part == 0 ? 2 : 1][2];
  const Dims flat = {taps[0], taps[1] * taps[2], width};
  const Value inside = Within(use[0], use.sizes.List({use.Parameter("size")}));
  const Value indices = Reshape(Where(inside, use[0], 0), {0, -1, 1});
  const Value first =
      part == 0 ? Unsqueeze(use[1], {3})
                : use.sizes.Reshaped(
                      OpAlong("GatherElements", 1, {use[1], use.sizes.Expanded(indices, flat)}),
                      {taps[0], taps[1], taps[2], width});
  const Value terms =
      Where(Unsqueeze(inside, {3}), first * Unsqueeze(use[2], {part == 2 ? 3 : 2}), 0);
  if (part > 0) return use.AsResult(Sum(terms, {part == 2 ? 2 : 3}));
  return Scatter(Zeros(use, use.result()), indices, use.sizes.Reshaped(terms, flat), 1);
}

// Each result is a weighted sum of a few elements of its line, whichever way the matrix is turned.
Value Resample(const Use& use) {
  const auto& [how, axis, transposed] = use.by_trial[0]->as<primitives::Resample>();
  use.Fixed("sizes", 0);
  use.Fixed("sizes", 1);
  std::vector<std::vector<std::pair<int64_t, double>>> terms(transposed ? axis.from : axis.to);
  int64_t taps = 1;
  for (int64_t index = 0; index < axis.to; ++index) {
    ForEachSource(how, axis, index, [&, flips = transposed](int64_t source, double weight) {
      auto& row = terms[flips ? source : index];
      row.emplace_back(flips ? index : source, weight);
      taps = std::max(taps, std::ssize(row));
    });
  }
  Ints sources;
  std::vector<double> weights;
  for (auto& row : terms) {
    row.resize(taps, {-1, 0});  // That is a row of zeros.
    for (const auto& [source, weight] : row) {
      sources.push_back(source);
      weights.push_back(weight);
    }
  }
  const Shape table = {std::ssize(terms), taps};
  const Value taken = OpAlong("Gather", 2,
                              {Op("Pad", {use[0], use.builder.List({0, 0, 0, 0, 0, 0, 1, 0})}),
                               use.builder.Constant(Tensor::FromInts({kInt64, table}, sources))});
  const Tensor factors = Tensor::FromDoubles({use.dtype, {table[0], taps, 1}}, weights);
  return use.AsResult(Sum(taken * use.builder.Constant(factors), {3}));
}

// All rows go down all trees at once, a level in each iteration.
Value FindLeaves(const Use& use) {
  Builder& builder = use.builder;
  const Value roots =
      use.sizes.Expanded(Reshape(use[3], {1, -1}), DimSpan(use.result()).subspan(1));
  const auto any_branch = [](Value links) {
    return 0 <= Op("ReduceMax", {links}, {{"keepdims", 0}});
  };
  if (use.shapes[2][0] == 0) return use.AsResult(-1 - roots);
  const Shape shape(2, kAnySize);
  builder.Begin();
  builder.Input(kInt64, {});
  builder.Input(kBool, {});
  const Value links = builder.Input(kInt64, shape);
  const Value at = Op("Max", {links, 0});
  const auto field = [&](double index) {
    return Op("Gather", {OpAlong("Gather", 1, {Reshape(use[1], {-1, 5}), Like(at, index)}), at});
  };
  const Value x = Cast(OpAlong("GatherElements", 1, {use[0], field(0)}), kFloat64);
  const Value split = Op("Gather", {use[2], at});
  Value passes = And(IsNan(x), Cast(field(2), kBool));
  double test = 0;
  for (const Value result :
       {x <= split, x < split, split <= x, split < x, Equal(x, split), Not(Equal(x, split))}) {
    passes = Or(passes, And(Equal(field(1), test++), result));
  }
  const Value next = Where(links < 0, links, Where(passes, field(3), field(4)));
  const Value body = builder.End({{any_branch(next)}, {next, shape}});
  const Value most = Reshape(use.sizes.List({use.shapes[2][0]}), {});
  return use.AsResult(-1 -
                      builder.Add("Loop", {most, any_branch(roots), roots, body}, {}, {kInt64})[0]);
}

// Order.

Value Extreme(const Use& use) {
  return FindExtreme(use[0], 2, use.Fixed("largest") != 0, use.Fixed("last") != 0);
}

Value Rank(const Use& use) {
  // In float64 there is room to keep infinity below NaN.
  const Value keys = SortKeys(IsFloat(use[0].dtype())
                                  ? Where(Equal(use[0], HUGE_VAL), DBL_MAX, Cast(use[0], kFloat64))
                                  : use[0]);
  return use.builder.Add("TopK", {keys, use.sizes.List({use.Parameter("count")})},
                         {{"axis", 2}, {"largest", use.Fixed("largest")}},
                         {keys.dtype(), kInt64})[1];
}

Value Bisect(const Use& use) {
  const Value passed = Unsqueeze(SortKeys(use[0]), {1}) <= Unsqueeze(SortKeys(use[1]), {2});
  return use.AsResult(Sum(Cast(passed, kInt64), {2}));
}

// Arithmetic.

Value Product(const Use& use) { return Op("MatMul", {use[0], use[1]}); }

// ONNX Runtime's MatMulInteger may saturate.
Value ByteProduct(const Use& use) {
  return Op("MatMul", {Cast(use[0], kInt32) - Reshape(Cast(use[2], kInt32), {-1}),
                       Cast(use[1], kInt32) - Cast(use[3], kInt32)});
}

Value Quantize(const Use& use) {
  return WriteCast(Op("Round", {use[0] / use[1]}) + Cast(use[2], kFloat32), use.dtype);
}

Value CopyBits(const Use& use) {
  Require(!IsFloat(use.dtype) && !IsFloat(use[0].dtype()), "ONNX cannot read a float's bits.");
  return Cast(use[0], use.dtype);
}

// All but a sum take in twice as many elements in each round.
Value Scan(const Use& use) {
  const int64_t op = use.Fixed("op");  // A sum, a product, or both.
  const bool reverse = use.Fixed("reverse") != 0;
  if (op == 0) {
    return Op("CumSum", {use[0], Like(ShapeOf(use[0]), 2)}, {{"reverse", reverse ? 1 : 0}});
  }
  Value y = use[0];
  Value factors = use.operands.back();
  const int64_t size = use.result()[2].Fixed();
  for (int64_t gap = 1; gap < size; gap *= 2) {
    const auto part = [&](Value x, int64_t start, int64_t count) {
      return use.sizes.Sliced(x, 2, reverse ? size - start - count : start, count);
    };
    const auto updated = [&](Value x, Value rest) {
      const Value done = part(x, 0, gap);
      return OpAlong("Concat", 2, {reverse ? rest : done, reverse ? done : rest});
    };
    const Value own = part(factors, gap, size - gap);
    y = updated(y, part(y, 0, size - gap) * own + part(y, gap, size - gap));
    factors = updated(factors, part(factors, 0, size - gap) * own);
  }
  return op == 1 ? factors : y;
}

Value Fourier(const Use& use) {
  const Value length = use.sizes.List({use.Parameter("length")});
  const Value turns = Op(
      "Mod",
      {Unsqueeze(Counting(use, use.shapes[0][1]), {1}) * Counting(use, use.result()[1]), length});
  const Value angles = Cast(turns, kFloat64) / Cast(length, kFloat64) *
                       ((use.Fixed("inverse") != 0 ? 2 : -2) * std::numbers::pi);
  const auto times = [&](double part, const char* wave) {
    const Value x = OpAlong("Gather", 2, {use[0], Like(length, part)});
    return Unsqueeze(Op("MatMul", {x, Cast(Op(wave, {angles}), use.dtype)}), {2});
  };
  const bool is_complex = use.shapes[0][2] == 2;
  const Value real = is_complex ? times(0, "Cos") - times(1, "Sin") : times(0, "Cos");
  if (use.result()[2] == 1) return real;
  return OpAlong("Concat", 2,
                 {real, is_complex ? times(0, "Sin") + times(1, "Cos") : times(0, "Sin")});
}

// A cofactor is the determinant of the matrix with one row replaced by a unit vector.
Value Eliminate(const Use& use) {
  if (use.Fixed("cofactors") == 0) return Op("Det", {use[0]});
  const Value places = Counting(use, use.shapes[0][1]);
  const Value unit = Equal(Unsqueeze(places, {1}), places);
  return Op("Det", {Where(Unsqueeze(unit, {1, 3}), Cast(Unsqueeze(unit, {1}), use.dtype),
                          Unsqueeze(use[0], {1, 2}))});
}

// RandomBits of base/random.h, so the file draws what the graph does.
Value RandomUnits(const Use& use) {
  const auto number = [&](uint64_t bits) { return use.builder.List({static_cast<int64_t>(bits)}); };
  const auto shifted = [](Value z, double count) {
    return Cast(Op("BitShift", {Cast(z, kUInt64), count}, {{"direction", "RIGHT"}}), kInt64);
  };
  const auto bits = [&](Value key, Value counter) {
    Value z = key + (counter + 1) * number(0x9E3779B97F4A7C15U);
    z = Op("BitwiseXor", {z, shifted(z, 30)}) * number(0xBF58476D1CE4E5B9U);
    z = Op("BitwiseXor", {z, shifted(z, 27)}) * number(0x94D049BB133111EBU);
    return Op("BitwiseXor", {z, shifted(z, 31)});
  };
  Size keys = 1;
  for (const Size& size : use.shapes[0]) keys = keys * size;
  Require(keys == 1, "a key for part of a batch cannot be saved as ONNX.");
  Size count = 1;
  for (const Size& size : use.result()) count = count * size;
  const Value key =
      bits(bits(Reshape(use[0], {1}), number(use.Fixed("seed"))), number(use.Fixed("stream")));
  return use.AsResult(Cast(shifted(bits(key, Counting(use, count)), 40), kInt32));
}

struct Rule {
  const char* primitive;
  Value (*write)(const Use&);  // It may give nothing.
};

constexpr Rule kRules[] = {
    {"active_steps", ActiveSteps},
    {"assert", Assert},
    {"bisect", Bisect},
    {"blend", Blend},
    {"byte_conv", WriteByteConvolution},
    {"byte_matmul", ByteProduct},
    {"check_labels", CheckLabels},
    {"check_range", CheckRange},
    {"conv_forward", WriteConvolution},
    {"conv_input_gradient", WriteConvolution},
    {"conv_weight_gradient", WriteConvolution},
    {"copy_bits", CopyBits},
    {"eliminate", Eliminate},
    {"find_extreme", Extreme},
    {"find_leaves", FindLeaves},
    {"find_true", FindTrue},
    {"flatten_indices", FlattenIndices},
    {"fold", WriteFold},
    {"fourier", Fourier},
    {"matmul", Product},
    {"put", Put},
    {"quantize", Quantize},
    {"random_units", RandomUnits},
    {"rank", Rank},
    {"resample", Resample},
    {"scan", Scan},
    {"special", WriteGamma},
    {"take", Take},
};

}  // namespace

Size Use::Parameter(const char* name, size_t index) const {
  std::vector<int64_t> values;
  for (const ops::Primitive* primitive : by_trial) {
    const Attr value = primitive->Parameters().at(name);
    values.push_back(value.type() == AttrType::kBool ? int64_t{value.AsBool()}
                                                     : value.AsInts()[index]);
  }
  return Size(std::move(values));
}

Value Scatter(Value table, Value indices, Value updates, int64_t axis, const char* reduction) {
  Attrs attrs = {{"axis", axis}};
  if (reduction != nullptr) attrs.Set("reduction", reduction);
  return Op("ScatterElements", {table, Op("Expand", {indices, ShapeOf(updates)}), updates}, attrs);
}

Values WritePrimitive(const Use& use) {
  const absl::string_view name = use.by_trial[0]->name();
  if (name.rfind("window_", 0) == 0) return WritePooling(use);
  for (const Rule& rule : kRules) {
    if (name != rule.primitive) continue;
    if (const Value result = rule.write(use)) return {result};
  }
  RefuseWith(
      absl::StatusCode::kUnimplemented,
      absl::StrCat("its step ", Quoted(name), " has no form in ONNX. Save the graph as .fg."));
}

}  // namespace flatgrad::exporting
