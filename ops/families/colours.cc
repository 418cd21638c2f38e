// The colours of images, whose three channels lie along the axis dim_c.
#include "ops/language/registry.h"
#include "ops/support/settings.h"

namespace flatgrad::ops {
namespace {

Exprs ChannelsOf(const Call& call) {
  const int64_t axis = call.Int("dim_c");
  Require(call[0].dim(axis) == 3, "axis ", axis, " of ", ToString(call[0]),
          " must hold 3 channels. dim_c says which axis that is.");
  return Split(call[0], axis, {1, 1, 1});
}

Expr JoinChannels(const Call& call, ExprSpan channels) {
  return Concat(channels, call.Int("dim_c"));
}
Expr Fraction(Expr x) { return x - Floor(x); }
Expr UnitClip(Expr x) { return Apply("clip", {x}, {{"min", 0.0}, {"max", 1.0}}); }
Expr Share(Expr part, Expr whole) {
  return Where(Equal(whole, 0), 0, part / Where(Equal(whole, 0), 1, whole));
}

Exprs ToHsv(ExprSpan rgb) {
  const Expr value = Maximum(Maximum(rgb[0], rgb[1]), rgb[2]);
  const Expr range = value - Minimum(Minimum(rgb[0], rgb[1]), rgb[2]);
  const auto by_largest = [&](Term red, Term green, Expr blue) {
    return Where(Equal(rgb[0], value), red, Where(Equal(rgb[1], value), green, blue));
  };
  const Expr hue = (Share(by_largest(rgb[1] - rgb[2], rgb[2] - rgb[0], rgb[0] - rgb[1]), range) +
                    by_largest(0, 2, Scalar(value, 4))) /
                   6;
  return {Where(hue < 0, hue + 1, hue), Share(range, value), value};
}

Exprs ToRgb(ExprSpan hsv) {
  const Expr sixths = 6 * Fraction(hsv[0]);
  Exprs rgb = {Abs(sixths - 3) - 1, 2 - Abs(sixths - 2), 2 - Abs(sixths - 4)};
  for (Expr& channel : rgb) channel = hsv[2] * (1 - hsv[1] * (1 - UnitClip(channel)));
  return rgb;
}

Expr AdjustHue(const Call& call) {
  Exprs hsv = ToHsv(ChannelsOf(call));
  hsv[0] = hsv[0] + NumberFrom(call, 1, "delta");
  return JoinChannels(call, ToRgb(hsv));
}

// With hue and value fixed, each channel's distance from the largest grows as the saturation does.
Expr AdjustSaturation(const Call& call) {
  Exprs rgb = ChannelsOf(call);
  const Exprs hsv = ToHsv(rgb);
  const Expr factor = Relu(NumberFrom(call, 1, "factor"));
  const Expr clips = hsv[1] * factor > 1;
  const Expr gain = Where(clips, 1 / Where(clips, hsv[1], 1), factor);
  for (Expr& channel : rgb) channel = MulAdd(channel - hsv[2], gain, hsv[2]);
  return JoinChannels(call, rgb);
}

// It works on whole rows of pixels, since three channels would leave vectors nearly empty.
template <bool kEachImage>
Expr AdjustContrast(const Call& call) {
  const Expr x = call[0];
  Require(x.rank() >= 3, "x must end in [height, width, channels], but is ", ToString(x));
  if (x.size() == 0) return x;
  const int64_t images = kEachImage ? SizeOfAxes(x, 0, x.rank() - 3) : 1;
  const Expr rows = Reshape(x, {images, -1, x.dim(-2) * x.dim(-1)});
  const Expr columns = Reshape(Mean(rows, {1}), {images, x.dim(-2), x.dim(-1)});
  const Expr mean = Reshape(BroadcastTo(Mean(columns, {1}, /*keep_dims=*/true), columns.shape()),
                            {images, 1, -1});
  return Reshape(MulAdd(rows - mean, NumberFrom(call, 1, "factor"), mean), x.shape());
}

struct LinearMap {
  const char* name;
  const char* doc;
  const char* sample;
  int count;
  double rows[3][3];
};

constexpr LinearMap kLinearMaps[] = {
    {"rgb_to_grs",
     "Grey, as 0.2989 r + 0.587 g + 0.114 b. The axis stays, with size 1.",
     "[3]{1,1,1} -> [1]{0.9999}",
     1,
     {{0.2989, 0.587, 0.114}}},
    {"rgb_to_yuv",
     "Luma and the two differences of colour, as in PAL. Nothing is clipped.",
     "[3]{0,0,1} -> [3]{0.114,0.4360104,-0.1000103}",
     3,
     {{0.299, 0.587, 0.114},
      {-0.14714119, -0.2888691, 0.43601035},
      {0.61497538, -0.51496512, -0.10001026}}},
    {"yuv_to_rgb",
     "Undoes rgb_to_yuv.",
     "[3]{0.299,-0.14714119,0.61497538} -> [3]{1,0,0}",
     3,
     {{1, 0, 1.13988303}, {1, -0.394642334, -0.58062185}, {1, 2.03206185, 0}}},
    {"rgb_to_yiq",
     "Luma and the two parts of chroma, as in NTSC. Nothing is clipped.",
     "[3]{0,0,1} -> [3]{0.114,-0.3213439,0.3111996}",
     3,
     {{0.299, 0.587, 0.114},
      {0.59590059, -0.27455667, -0.32134392},
      {0.2115, -0.52273617, 0.31119955}}},
    {"yiq_to_rgb",
     "Undoes rgb_to_yiq.",
     "[3]{1,1,0} -> [3]{1.9559863,0.7279872,-0.1067402}",
     3,
     {{1, 0.95598634, 0.6208248}, {1, -0.27201283, -0.64720424}, {1, -1.10674021, 1.70423049}}},
};

Exprs Mixed(const Call& call, const LinearMap& map) {
  const Exprs given = ChannelsOf(call);
  Exprs mixed(map.count);
  for (int row = 0; row < map.count; ++row) {
    for (int column = 0; column < 3; ++column) {
      const double weight = map.rows[row][column];
      if (weight == 0) continue;
      mixed[row] = mixed[row] ? MulAdd(given[column], weight, mixed[row]) : given[column] * weight;
    }
  }
  return {JoinChannels(call, mixed)};
}

// It may have one setting, which is an operand or an attribute.
Op OnColours(Op op, const char* setting = nullptr) {
  op.inputs = {"x"};
  if (setting != nullptr) op = WithSetting(std::move(op), setting);
  op.attrs.emplace_back("dim_c", -1);
  return op;
}

}  // namespace

void AddColoursOps(OpRegistry& registry) {
  registry.Add(OnColours({
      .name = "rgb_to_hsv",
      .doc = "Hue, from 0 up to 1, saturation and value, for three channels along dim_c. Grey has "
             "hue 0, and black saturation 0.",
      .expand = [](const Call& call) { return JoinChannels(call, ToHsv(ChannelsOf(call))); },
      .samples = {"[2,3]{4,1,2.5,1,2,1.25} -> [2,3]{0.9166667,0.75,4,0.375,0.5,2}",
                  "[3,2]{0,1,0,1,0,1} dim_c=0 kink -> [3,2]{0,0,0,0,0,1}"},
      .rejects = {{"[3,2]", "3 channels"}},
  }));
  registry.Add(OnColours({
      .name = "hsv_to_rgb",
      .doc = "Undoes rgb_to_hsv.",
      .expand = [](const Call& call) { return JoinChannels(call, ToRgb(ChannelsOf(call))); },
      .samples = {"[3]{0.375,0.5,2} -> [3]{1,2,1.25}", "[7,3]~0..1"},
  }));
  for (const LinearMap& map : kLinearMaps) {
    registry.Add(OnColours({
        .name = map.name,
        .doc = map.doc,
        .expand = Expansion(std::function([&map](const Call& call) { return Mixed(call, map); })),
        .samples = {map.sample, "[3,4] dim_c=0"},
    }));
  }
  registry.Add(OnColours(
      {.name = "adjust_hue",
       .doc = "Adds delta to the hue of an RGB image, modulo 1.",
       .expand = AdjustHue,
       .samples = {"[3]{1,2,1.25} delta=-0.5 -> [3]{2,1,1.75}", "[3]{1,0.5,0.25} []{0.25}"},
       .rejects = {{"[3]", "delta"}}},
      "delta"));
  registry.Add(
      OnColours({.name = "adjust_saturation",
                 .doc = "Multiplies the saturation of an RGB image, and clips it to 0..1.",
                 .expand = AdjustSaturation,
                 .samples = {"[3]{1,2,1.25} factor=4 -> [3]{0,2,0.5}", "[3]{1,0.5,0.25} []{0.5}"}},
                "factor"));
  registry.Add(WithSetting({.name = "adjust_contrast_v2",
                            .doc = "Multiplies each element's distance from the mean of its "
                                   "channel in its image. The channels come last.",
                            .inputs = {"x"},
                            .expand = AdjustContrast<true>,
                            .samples = {"[2,1,2,1]{1,3,5,7} factor=2 -> [2,1,2,1]{0,4,4,8}"}},
                           "factor"));
  registry.Add(WithSetting({.name = "adjust_contrast",
                            .doc = "adjust_contrast_v2 with the means of the whole batch.",
                            .inputs = {"x"},
                            .expand = AdjustContrast<false>,
                            .samples = {"[2,1,2,1]{1,3,5,7} []{2} -> [2,1,2,1]{-2,2,6,10}"}},
                           "factor"));
}

}  // namespace flatgrad::ops
