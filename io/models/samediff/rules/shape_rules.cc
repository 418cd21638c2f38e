// Ops that make, reshape, cut and join.
#include "io/models/samediff/file/container.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// An axis that is the first argument, or else stored as an input.
int64_t AxisFrom(Translation& t, size_t input) {
  if (t.IntsFrom(0).empty()) return t.Has(input) ? t.StoredInt(input) : 0;
  t.IfAny(input);
  return t.Int(0);
}

Values IdentityN(Translation& t) { return t.Inputs(t.input_count()); }
Values ShapesOf(Translation& t) {
  Values shapes = t.Inputs(t.input_count());
  for (Value& shape : shapes) shape = ShapeOf(shape);
  return shapes;
}

Value CastRule(Translation& t) {
  const std::optional<DType> dtype =
      t.IntsFrom(0).empty() ? t.output_type() : DTypeOfCode(t.Int(0));
  if (!dtype) Unsupported("to a dtype that flatgrad lacks");
  return Cast(t[0], *dtype);
}

Value BitCast(Translation& t) {
  const std::optional<DType> from = t.DTypeOf(0);
  const std::optional<DType> to = DTypeOfCode(t.Int(0));
  if (!from || !to || SizeOf(*from) != SizeOf(*to)) Unsupported("to a dtype of another width");
  return Apply("bitcast", {t[0]}, {{"dtype", *to}});
}

template <DType kDType>
Value CastTo(Value x) {
  return Cast(x, kDType);
}

// A first argument of -'c' or -'f' is the order in which elements are counted.
Value ReshapeRule(Translation& t) {
  const int64_t order = t.Int(0, 0);
  const size_t first = order == -'c' || order == -'f' ? 1 : 0;
  if (order != -'f')
    return t.Has(1) ? Apply("reshape", {t[0], t.Index(1)}) : Reshape(t[0], t.IntsFrom(first));
  const Value backward = Apply("reverse", {t.ListFrom(1, first)});
  return Apply("transpose", {Apply("reshape", {Apply("transpose", {t[0]}), backward})});
}

// x, and a list that is an input or the arguments, as our op takes them too.
Value WithList(Translation& t, absl::string_view op, absl::string_view attribute) {
  return t.Has(1) ? Apply(op, {t[0], t.Index(1)}) : Apply(op, {t[0]}, {{attribute, t.IntsFrom(0)}});
}

Value ExpandDimsRule(Translation& t) {
  if (t.IntsFrom(0).empty()) return Apply("expand_dims", {t[0], t.Index(1)});
  return Apply("expand_dims", {t[0]}, {{"axes", AxisFrom(t, 1)}});
}

// A listed axis whose size is not 1 stays. The arguments come before the input, and with no axes
// all of size 1 go.
Value SqueezeRule(Translation& t) {
  const Value axes = t.IntsFrom(0).empty() ? t.ListFrom(1) : t.IntsConstant(t.IntsFrom(0));
  t.IfAny(1);
  const Value chosen = Apply("boolean_or", {IsListed(t[0], axes), Apply("size", {axes}) == 0});
  const Value goes = Apply("boolean_and", {chosen, ShapeOf(t[0]) == 1});
  return Apply("reshape", {t[0], Apply("compress", {ShapeOf(t[0]), Apply("boolean_not", {goes})})});
}

// A scalar counts as a vector of one element.
Value ConcatRule(Translation& t) {
  const bool axis_is_last = t.Bool(0) && t.Has(1);
  Values pieces = t.Inputs(t.input_count() - (axis_is_last ? 1 : 0));
  const Value one = t.IntsConstant({1});
  for (Value& x : pieces) x = Apply("broadcast_to", {x, one}, {{"both_ways", true}});
  return Concat(pieces, axis_is_last ? t.StoredInt(pieces.size()) : t.Int(0));
}

Value Stack(Translation& t) {
  return Apply("stack", t.Inputs(t.input_count()), {{"axis", t.Int(0, 0)}});
}
Values Unstack(Translation& t) {
  return t.ApplyAll("unstack", {t[0]}, {{"axis", t.Int(0)}}, t.output_count());
}

// The axis is the second argument, or a scalar input before or after x.
Values Split(Translation& t) {
  if (t.Int(0) != static_cast<int64_t>(t.output_count())) Unsupported("with unlisted pieces");
  size_t input = 0;
  int64_t axis = 0;
  if (t.Has(1)) {
    const Tensor& first = t.arguments().operands[0].stored;
    input = first && first.size() == 1 && IsInteger(first.dtype()) ? 1 : 0;
    axis = t.StoredInt(1 - input);
  }
  return t.ApplyAll("split", {t[input]}, {{"axis", t.Int(1, axis)}}, t.output_count());
}

// One size may be -1, for the rest.
Values SplitBySizes(Translation& t) {
  const int64_t axis = AxisFrom(t, 2);
  const Value sizes = AsList(t[1]);
  const Value rest = SizeAt(t[0], axis) - (Apply("reduce_sum", {sizes}) + 1);
  return t.ApplyAll("split", {t[0], Where(sizes == -1, rest, sizes)}, {{"axis", axis}},
                    t.output_count());
}

// The lists of a slice: the inputs after x, or else equal parts of the arguments from `first` on.
Values SliceLists(Translation& t, size_t first, size_t lists) {
  const size_t length = t.IntsFrom(first).size() / lists;
  Values values;
  for (size_t list = 0; list < lists; ++list) {
    values.push_back(!t.Has(1)         ? t.IntsConstant(t.IntList(first + list * length, length))
                     : t.Has(1 + list) ? t.Index(1 + list)
                                       : Value());
  }
  if (!values[1]) Unsupported("without input 2");
  return values;
}

// Starts and sizes, of which -1 is the rest.
Value Slice(Translation& t) {
  const Values lists = SliceLists(t, 0, 2);
  const Value starts = AsList(lists[0]);
  const Value sizes = AsList(lists[1]);
  return Apply("slice", {t[0], starts, Where(sizes == -1, ShapeOf(t[0]), starts + sizes)});
}

Value StridedSlice(Translation& t) {
  const Values lists = SliceLists(t, 5, 3);
  return Apply("strided_slice", {t[0], lists[0], lists[1], lists[2]},
               {{"begin_mask", t.Int(0)},
                {"ellipsis_mask", t.Int(1)},
                {"end_mask", t.Int(2)},
                {"new_axis_mask", t.Int(3)},
                {"shrink_axis_mask", t.Int(4)}});
}

// Paddings are [rank, 2], and ours list all those before first.
Value PadAs(Translation& t, int64_t mode) {
  constexpr const char* kModes[] = {"constant", "reflect", "symmetric"};
  return Apply("pad", {t[0], Apply("transpose", {t.Index(1)}), t.IfAny(2)},
               {{"mode", kModes[mode]}, {"value", t.Real(0, 0)}});
}

Value ReverseSequence(Translation& t) {
  return Apply("reverse_sequence", {t[0], t.Index(1)},
               {{"time_axis", t.Int(0)}, {"batch_axis", t.Int(1, 0)}});
}

// The arguments are the block size, and whether channels come last.
Value MoveBlocks(Translation& t, absl::string_view op) {
  const Attrs attrs = {{"block_size", t.Int(0)}};
  if (t.Int(1) != 1) return Apply(op, {t[0]}, attrs);
  return Transpose(Apply(op, {Transpose(t[0], {0, 3, 1, 2})}, attrs), {0, 2, 3, 1});
}
Value SquareBlocks(Translation& t, absl::string_view op) {
  return Apply(op, {t[0], t.IntsConstant({t.Int(0), t.Int(0)}), t[1]});
}

// Up to three bounds, as inputs, integers or reals: limit; start and limit; or those and a step.
Value Range(Translation& t) {
  Values bounds = t.Has(0) ? t.Inputs(std::min<size_t>(t.input_count(), 3)) : Values();
  if (bounds.empty()) {
    for (const int64_t bound : t.IntsFrom(0)) bounds.push_back(t.IntsConstant({bound}));
  }
  if (bounds.empty()) {
    for (const double bound : t.arguments().reals) bounds.push_back(t.Number(bound));
  }
  if (bounds.empty() || bounds.size() > 3) Unsupported("with ", bounds.size(), " bounds");
  if (bounds.size() == 1) bounds.insert(bounds.begin(), Like(bounds[0], 0));
  if (bounds.size() == 2) bounds.push_back(Like(bounds[0], 1));
  return Apply("range", bounds);
}

// A start, an end or a step, and a count, as inputs or as arguments. The flag says that the second
// is the end, which by default it is only among inputs.
Value LinSpace(Translation& t) {
  const Value start = t.Has(0) ? Cast(t[0], kFloat64) : t.Number(t.Real(0));
  const Value second = t.Has(0) ? Cast(t[1], kFloat64) : t.Number(t.Real(1));
  const Value count = t.Has(0) ? t.Index(2) : t.IntConstant(t.Int(0));
  const Value end = t.Bool(0, t.Has(0)) ? second : start + second * CastLike(count + -1, start);
  return Cast(Apply("linspace", {start, end, count}), t.output_type().value_or(kFloat32));
}

Value Fill(Translation& t) {
  return Apply("fill", {t.Index(0), t.Has(1) ? t[1] : t.Number(t.Real(0))});
}

Value FillAs(Translation& t) { return Apply("fill", {ShapeOf(t[0]), Like(t[0], t.Real(0))}); }

// The first argument is the order in which each input's elements are counted.
Value FlattenAll(Translation& t) {
  Values pieces = t.Inputs(t.input_count());
  for (Value& x : pieces) x = Reshape(t.Int(0) == 'f' ? Apply("transpose", {x}) : x, {-1});
  return Concat(pieces, 0);
}

Value Flatten(Translation& t) { return Apply("flatten", {t[0]}, {{"axis", t.Int(0)}}); }

// The first two axes swap, as Cartesian coordinates do, unless the argument is 0.
Values MeshGrid(Translation& t) {
  Values grids = t.Inputs(t.input_count());
  if (grids.size() > kMaxRank) Unsupported("with ", grids.size(), " inputs");
  Ints order = Iota(std::ssize(grids));
  if (t.Int(0, 1) != 0 && order.size() > 1) std::swap(order[0], order[1]);
  Values sizes;
  for (const int64_t input : order) sizes.push_back(Apply("size", {grids[input]}));
  const Value shape = Apply("stack", sizes);
  for (size_t input = 0; input < grids.size(); ++input) {
    Ints line(grids.size(), 1);
    line[order[input]] = -1;
    grids[input] = Apply("broadcast_to", {Reshape(grids[input], line), shape});
  }
  return grids;
}

Value BroadcastTo(Translation& t) { return Apply("broadcast_to", {t[0], t.Index(1)}); }

constexpr CustomRule kCustom[] = {
    {"identity_n", IdentityN},
    {"cast Cast", CastRule},
    {"bitcast BitCast", BitCast},
    {"to_double", CastTo<kFloat64>},
    {"to_float32", CastTo<kFloat32>},
    {"to_float16", CastTo<kFloat16>},
    {"to_int32", CastTo<kInt32>},
    {"to_int64", CastTo<kInt64>},
    {"to_uint32", CastTo<kUInt32>},
    {"to_uint64", CastTo<kUInt64>},
    {"shape_of shape", +[](Translation& t) { return ShapeOf(t[0]); }},
    {"shapes_of shape_n", ShapesOf},
    {"size", "size"},
    {"size_at", +[](Translation& t) { return SizeAt(t[0], t.Int(0)); }},
    {"rank", +[](Value x) { return Apply("size", {ShapeOf(x)}); }},
    {"zeros_as zeroslike zeros_like", "zeros_like"},
    {"ones_as oneslike ones_like", "ones_like"},
    {"fill", Fill},
    {"fill_as", FillAs},
    {"create", +[](Translation& t) { return Apply("fill", {t[0]}); }},
    {"meshgrid", MeshGrid},
    {"range", Range},
    {"lin_space", LinSpace},

    {"reshape", ReshapeRule},
    {"reshapeas", +[](Translation& t) { return ReshapeLike(t[0], t[1]); }},
    {"flatten", FlattenAll},
    {"flatten_2d", Flatten},
    {"transpose permute", +[](Translation& t) { return WithList(t, "transpose", "permutation"); }},
    {"expand_dims", ExpandDimsRule},
    {"squeeze", SqueezeRule},
    {"broadcast_to", BroadcastTo},
    {"tile", +[](Translation& t) { return WithList(t, "tile", "repeats"); }, kLast},
    {"reverse reverse_v2", +[](Translation& t) { return WithList(t, "reverse", "axes"); }, kLast},
    {"reverse_sequence", ReverseSequence},
    {"concat concat_v2 concatv2 ParallelConcat", ConcatRule, kBetween},
    {"stack pack Pack parallel_stack", Stack},
    {"unstack unpack", Unstack},
    {"split", Split},
    {"split_v", SplitBySizes},
    {"slice", Slice, kLast},
    {"strided_slice stridedslice", StridedSlice, kSecond},
    {"pad", +[](Translation& t) { return PadAs(t, t.Mode(0, 3)); }},
    {"mirror_pad", +[](Translation& t) { return PadAs(t, t.Int(0) != 0 ? 2 : 1); }},
    {"depth_to_space", +[](Translation& t) { return MoveBlocks(t, "depth_to_space"); }},
    {"space_to_depth", +[](Translation& t) { return MoveBlocks(t, "space_to_depth"); }},
    {"space_to_batch", +[](Translation& t) { return SquareBlocks(t, "space_to_batch_nd"); }},
    {"batch_to_space", +[](Translation& t) { return SquareBlocks(t, "batch_to_space_nd"); }},
    {"space_to_batch_nd", +[](Translation& t) { return Apply("space_to_batch_nd", t.Inputs(3)); }},
    {"batch_to_space_nd", +[](Translation& t) { return Apply("batch_to_space_nd", t.Inputs(3)); }},
};

}  // namespace

RuleTable ShapeRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
