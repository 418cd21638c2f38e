// Cutting, padding, repeating and rearranging along axes.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/border.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// Bounds count from the end if negative, and are clamped to the axis.
Expr SliceAxis(Expr x, int axis, int64_t start, int64_t end, int64_t step) {
  Require(step != 0, "the step along axis ", axis, " is 0");
  const int64_t size = x.dim(axis);
  if (size == 0) return x;
  step = std::clamp(step, -size, size);
  const auto bound = [&](int64_t at, int64_t least) {
    return std::clamp(at < 0 ? at + size : at, least, step > 0 ? size : size - 1);
  };
  start = bound(start, 0);
  end = bound(end, step > 0 ? 0 : -1);
  const int64_t count = (end - start + step + (step > 0 ? -1 : 1)) / step;
  return Slice(x, axis, start, std::max<int64_t>(count, 0), step);
}

Expr SliceOp(const Call& call) {
  Expr x = call[0];
  const Ints starts = RequiredInts(call, 1, "starts");
  const Ints ends = RequiredInts(call, 2, "ends");
  const Ints axes = x.Axes(call.IntsFrom(3, "axes").value_or(Iota(std::ssize(starts))));
  const Ints steps = call.IntsFrom(4, "steps").value_or(Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    Refuse("starts ", ToString(starts), ", ends ", ToString(ends), ", axes ", ToString(axes),
           " and steps ", ToString(steps), " must have one length");
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    x = SliceAxis(x, static_cast<int>(axes[i]), starts[i], ends[i], steps[i]);
  }
  return x;
}

using primitives::PadMode;

bool IsModest(int64_t pad) { return pad >= -kMaxElements && pad <= kMaxElements; }

Expr PadAxis(Expr x, int axis, int64_t before, int64_t after, PadMode mode, Expr value) {
  const int64_t size = x.dim(axis);
  if (!IsModest(before) || !IsModest(after) || before + size + after < 0) {
    Refuse("cannot pad axis ", axis, " of ", ToString(x), " by ", before, " and ", after);
  }
  const int64_t total = before + size + after;
  const int64_t start = std::max<int64_t>(-before, 0);
  const int64_t kept = std::max<int64_t>(size - start + std::min<int64_t>(after, 0), 0);
  x = Slice(x, axis, start, kept);
  if (kept == total) return x;
  before = std::clamp<int64_t>(before, 0, total);
  const auto filled = [&](int64_t count) {
    return BroadcastTo(value, WithSize(x.shape(), axis, count));
  };
  if (mode == PadMode::kConstant) {
    return Concat({filled(before), x, filled(total - before - kept)}, axis);
  }
  Require(kept > 0, "axis ", axis, " has no elements to pad with; only constant mode can fill it");
  if (x.size() == 0) return filled(total);
  Tensor sources = Tensor::Uninitialized({kInt64, {total}});
  for (int64_t at = 0; at < total; ++at) {
    sources.mutable_data<int64_t>()[at] = PaddingSource(mode, at - before, kept);
  }
  return Gather(x, Constant(x, std::move(sources)), axis);
}

struct Pads {
  explicit Pads(const Call& call)
      : pads(RequiredInts(call, 1, "pads")),
        axes(call[0].Axes(call.IntsFrom(3, "axes").value_or(Iota(call[0].rank())))),
        mode(static_cast<PadMode>(
            call.Choice("mode", {"constant", "reflect", "edge", "wrap", "symmetric"}))) {
    Require(pads.size() == 2 * axes.size(), "pads ", ToString(pads), " must list ", axes.size(),
            " amounts to put before the axes and then as many to put after");
  }

  Ints pads;
  Ints axes;
  PadMode mode;
};

// One pass makes a border that repeats x, if it lies along two axes that are adjacent in memory.
Expr PadInOnePass(const Call& call) {
  const auto [pads, axes, mode] = Pads(call);
  const auto is_plain = [](int64_t pad) { return pad >= 0 && IsModest(pad); };
  if (mode == PadMode::kConstant || call[0].size() == 0 || call[0].rank() == kMaxRank ||
      !std::ranges::all_of(pads, is_plain)) {
    return {};
  }
  const Ints order = MemoryOrderOf(call[0]);
  const Ints places = InversePermutation(order);
  const Expr x = ExpandDims(Transpose(call[0], order), 0);  // So every axis has one before it.
  Shape shape = x.shape();
  Ints before(x.rank());
  int last = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = static_cast<int>(places[axes[i]]) + 1;
    before[axis] = pads[i];
    shape[axis] += pads[i] + pads[axes.size() + i];
    if (shape[axis] != x.dim(axis)) last = std::max(last, axis);
  }
  if (last == 0 || IntSpan(shape).first(last - 1) != IntSpan(x.shape()).first(last - 1)) return {};
  const auto after = [&](int axis) { return shape[axis] - before[axis] - x.dim(axis); };
  const Expr images =
      Reshape(x, {-1, x.dim(last - 1), x.dim(last), SizeOfAxes(x, last + 1, x.rank())});
  const Expr y = Emit(
      primitives::AddBorder{mode, before[last - 1], before[last], after(last - 1), after(last)},
      {images})[0];
  return Transpose(Reshape(y, IntSpan(shape).subspan(1)), places);
}

Expr Pad(const Call& call) {
  Expr x = call[0];
  const auto [pads, axes, mode] = Pads(call);
  const Expr value = call[2] && call[2].size() > 0
                         ? Cast(AsScalar(call[2], "constant_value"), x.dtype())
                         : Scalar(x, call.Float("value"));
  // Last axis first: it is the slowest to pad, so it should meet the fewest rows.
  for (size_t i = axes.size(); i-- > 0;) {
    x = PadAxis(x, static_cast<int>(axes[i]), pads[i], pads[axes.size() + i], mode, value);
  }
  return x;
}

Expr CenterCropPad(const Call& call) {
  Expr x = call[0];
  const Ints shape = RequiredInts(call, 1, "shape");
  const Ints axes = call.Has("axes") ? x.Axes(call.IntList("axes")) : Iota(x.rank());
  Require(shape.size() == axes.size(), "shape ", ToString(shape), " must give a size for each of ",
          axes.size(), " axes");
  CheckShape(shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t extra = shape[i] - x.dim(axes[i]);
    x = PadAxis(x, static_cast<int>(axes[i]), extra / 2, extra - extra / 2, PadMode::kConstant,
                Scalar(x, 0));
  }
  return x;
}

Expr Tile(const Call& call) {
  const Expr x = call[0];
  const Ints repeats = RequiredInts(call, 1, "repeats");
  if (std::ssize(repeats) != x.rank() ||
      std::ranges::any_of(repeats, [](auto n) { return n < 0; })) {
    Refuse("repeats ", ToString(repeats), " must give a count for each axis of ", ToString(x));
  }
  Shape spaced;
  Shape repeated;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] != 1) {
      spaced.push_back(1);
      repeated.push_back(repeats[axis]);
    }
    spaced.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
  }
  const Expr copies = BroadcastTo(Reshape(x, spaced), repeated);  // This rules out an overflow.
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) shape[axis] *= repeats[axis];
  return Reshape(copies, shape);
}

Expr Reverse(const Call& call) {
  Expr x = call[0];
  for (const int64_t axis : x.Axes(call.IntsFrom(1, "axes").value_or(Iota(x.rank())))) {
    x = Slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1);
  }
  return x;
}

int64_t BlockSizeOf(const Call& call) {
  const int64_t block = call.Int("block_size");
  Require(call[0].rank() == 4, "x must be [batch, channels, height, width], but is ",
          ToString(call[0]));
  Require(block > 0 && block <= (1 << 14), "block_size is ", block,
          ", but must be from 1 to 16384");
  return block;
}

Expr DepthToSpace(const Call& call) {
  const Expr x = call[0];
  const int64_t block = BlockSizeOf(call);
  Require(x.dim(1) % (block * block) == 0, "the channels of ", ToString(x),
          " do not divide into blocks of ", block, " by ", block);
  const int64_t channels = x.dim(1) / (block * block);
  const Expr spread =
      call.Choice("mode", {"DCR", "CRD"}) == 0
          ? Transpose(Reshape(x, {x.dim(0), block, block, channels, x.dim(2), x.dim(3)}),
                      {0, 3, 4, 1, 5, 2})
          : Transpose(Reshape(x, {x.dim(0), channels, block, block, x.dim(2), x.dim(3)}),
                      {0, 1, 4, 2, 5, 3});
  return Reshape(spread, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Expr SpaceToDepth(const Call& call) {
  const Expr x = call[0];
  const int64_t block = BlockSizeOf(call);
  Require(x.dim(2) % block == 0 && x.dim(3) % block == 0, "the height and width of ", ToString(x),
          " do not divide into blocks of ", block);
  const int64_t height = x.dim(2) / block;
  const int64_t width = x.dim(3) / block;
  const Expr blocks = Reshape(x, {x.dim(0), x.dim(1), height, block, width, block});
  const bool place_first = call.Choice("mode", {"DCR", "CRD"}) == 0;
  return Reshape(Transpose(blocks, place_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}),
                 {x.dim(0), x.dim(1) * block * block, height, width});
}

AttrSpec List(const char* name) { return OptionalAttr(name, AttrType::kInts); }

}  // namespace

void AddSlicesOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "slice",
      .doc = "x[start:end:step] along each listed axis, by default the first ones. Negative bounds "
             "count from the end, and all are clamped to the axis.",
      .kind = OpKind::kCut,
      .inputs = {"x", Optional(Index("starts")), Optional(Index("ends")), Optional(Index("axes")),
                 Optional(Index("steps"))},
      .attrs = {List("starts"), List("ends"), List("axes"), List("steps")},
      .expand = SliceOp,
      .samples = {"[5]{0,1,2,3,4} int64[1]{1} int64[1]{99} _ int64[1]{2} -> [2]{1,3}",
                  "[5]{0,1,2,3,4} starts=[-1] ends=[-99] steps=[-2] -> [3]{4,2,0}",
                  "[3,4,5] starts=[1,0] ends=[-1,2] axes=[-1,0]", "[3] starts=[2] ends=[1]"},
      .rejects = {{"[3] starts=[0] ends=[1] steps=[0]", "is 0"},
                  {"[3] starts=[0] ends=[1,2]", "one length"}},
  }));
  registry.Add(MovingData({
      .name = "pad",
      .doc =
          "Extends the axes by pads, which lists all the amounts before and then all those after. "
          "A negative amount crops first. The mode is constant, reflect, edge, wrap or symmetric.",
      .kind = OpKind::kCut,
      .inputs = {"x", Optional(Index("pads")), Optional(Setting(Untyped("constant_value"))),
                 Optional(Index("axes"))},
      .attrs = {List("pads"), List("axes"), {"mode", "constant"}, {"value", 0.0}},
      .expand = Pad,
      .fast = PadInOnePass,
      .samples = {"[2]{1,2} int64[2]{1,2} []{7} -> [5]{7,1,2,7,7} <- [2]{1,1} _ []{3}",
                  "[3]{1,2,3} pads=[-1,1] value=5 -> [3]{2,3,5}",
                  "[2]{1,2} pads=[3,-3] -> [2]{0,0}",
                  R"([3]{1,2,3} pads=[3,1] mode="reflect" -> [7]{2,3,2,1,2,3,2})",
                  R"([3]{1,2,3} pads=[2,-1] mode="edge" -> [4]{1,1,1,2})",
                  R"([3]{1,2,3} pads=[1,4] mode="wrap" -> [8]{3,1,2,3,1,2,3,1})",
                  R"([2]{1,2} pads=[3,1] mode="symmetric" -> [6]{2,2,1,1,2,2})",
                  R"([2,3,4] pads=[1,2,2,0] axes=[-1,1] mode="reflect")"},
      .rejects = {{"[2] pads=[-2,-1]", "cannot pad"},
                  {"[2] pads=[1]", "must list"},
                  {R"([0] pads=[1,0] mode="edge")", "no elements"}},
  }));
  registry.Add(MovingData({
      .name = "center_crop_pad",
      .doc = "Crops the axes, or pads them with zeros, to a shape. An odd element is at the end.",
      .inputs = {"x", Optional(Index("shape"))},
      .attrs = {List("shape"), List("axes")},
      .expand = CenterCropPad,
      .samples = {"[1,5]{1,2,3,4,5} int64[2]{2,2} -> [2,2]{2,3,0,0}", "[2,3] shape=[6] axes=[-1]"},
  }));
  registry.Add(MovingData({
      .name = "tile",
      .doc = "x repeated along each axis.",
      .kind = OpKind::kRepeat,
      .inputs = {"x", Optional(Index("repeats"))},
      .attrs = {List("repeats")},
      .expand = Tile,
      .samples = {"[1,2]{1,2} int64[2]{2,2} -> [2,4]{1,2,1,2,1,2,1,2} <- [1,2]{4,4}",
                  "[2,3,2] repeats=[1,2,3]", "[2] repeats=[0]"},
      .rejects = {{"[2,3] repeats=[2]", "each axis"}},
  }));
  registry.Add(MovingData({
      .name = "reverse",
      .doc = "x backward along the listed axes, by default all.",
      .inputs = {"x", Optional(Index("axes"))},
      .attrs = {List("axes")},
      .expand = Reverse,
      .samples = {"[2,2]{1,2,3,4} axes=[-1] -> [2,2]{2,1,4,3}", "[2,3,4]", "[0,2]"},
  }));
  registry.Add(MovingData({
      .name = "depth_to_space",
      .doc = "Spreads channels over square blocks of pixels. In mode DCR the place in the block "
             "varies slowest among the channels, and in CRD fastest.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("block_size", AttrType::kInt), {"mode", "DCR"}},
      .expand = DepthToSpace,
      .samples = {"[1,8,1,1]{0,1,2,3,4,5,6,7} block_size=2 -> [1,2,2,2]{0,2,4,6,1,3,5,7}",
                  R"([1,4,1,2]{0,1,2,3,4,5,6,7} block_size=2 mode="CRD" )"
                  "-> [1,1,2,4]{0,2,1,3,4,6,5,7}"},
      .rejects = {{"[1,3,1,1] block_size=2", "do not divide"}},
  }));
  registry.Add(MovingData({
      .name = "space_to_depth",
      .doc = "Undoes depth_to_space.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("block_size", AttrType::kInt), {"mode", "DCR"}},
      .expand = SpaceToDepth,
      .samples = {"[1,2,2,2]{0,2,4,6,1,3,5,7} block_size=2 -> [1,8,1,1]{0,1,2,3,4,5,6,7}",
                  R"([1,2,2,2]{0,1,2,3,4,5,6,7} block_size=2 mode="CRD" )"
                  "-> [1,8,1,1]{0,1,2,3,4,5,6,7}",
                  "[2,1,4,6] block_size=2"},
      .rejects = {{"[1,1,2,3] block_size=2", "do not divide"}},
  }));
}

}  // namespace flatgrad::ops
