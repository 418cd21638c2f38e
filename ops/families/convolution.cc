// Convolution and its transpose.
//
// Beneath them are three internal ops on channels-last images: the forward pass and its gradients
// for the input and for the weights. Each is linear in both operands and has the other two as its
// partners, so every order of derivative exists.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/convolution.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

using primitives::Convolution;
using primitives::ConvPass;
using primitives::ConvShape;
using enum primitives::ConvPass;

// The internal ops have the names and the parameters of the primitives.
const char* NameOf(ConvPass pass) { return Convolution{.pass = pass}.name(); }

Expr ApplyPass(ConvPass pass, Expr first, Expr second, const Attrs& attrs) {
  return Apply(NameOf(pass), {first, second}, attrs);
}

Exprs ForwardBp(const Backward& call) {
  return {ApplyPass(kInputGradient, call.upstream(), call[1], call.attrs()),
          ApplyPass(kWeightGradient, call[0], call.upstream(), call.attrs())};
}

Exprs InputGradientBp(const Backward& call) {
  return {ApplyPass(kForward, call.upstream(), call[1], call.attrs()),
          ApplyPass(kWeightGradient, call.upstream(), call[0], call.attrs())};
}

Exprs WeightGradientBp(const Backward& call) {
  return {ApplyPass(kInputGradient, call[1], call.upstream(), call.attrs()),
          ApplyPass(kForward, call[0], call.upstream(), call.attrs())};
}

bool IsPointwise(const ConvShape& shape) {
  return shape.groups == 1 && std::ranges::all_of(shape.window.axes, [](const WindowAxis& axis) {
           return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 &&
                  axis.input == axis.output;
         });
}

// Drops the outer taps of `w` that only ever meet padding, as most do on a tiny image.
Expr WithoutIdleTaps(Expr w, Window& window) {
  for (int index = 2; index < w.rank(); ++index) {
    WindowAxis& axis = window.axes[Window::kAxes - w.rank() + index];
    const int64_t begin = std::min(axis.TapsInside(axis.output - 1).begin,
                                   std::max<int64_t>(axis.pad, 0) / axis.dilation);
    const int64_t count = axis.TapsInside(0).end - begin;
    if (count <= 0 || count == axis.kernel) continue;
    w = Slice(w, index, begin, count);
    axis.kernel = count;
    axis.pad -= begin * axis.dilation;
  }
  return w;
}

// The forward pass or the input gradient of channels-last images.
Expr Convolve(ConvShape shape, ConvPass pass, Expr images, Expr w) {
  const TensorType type = Convolution{shape, pass}.Infer({images.type()})[0];
  if (images.size() == 0 || w.size() == 0 || type.size() == 0) return Full(images, type, 0);
  w = WithoutIdleTaps(w, shape.window);
  if (!IsPointwise(shape)) return ApplyPass(pass, images, w, Convolution{shape}.Parameters());
  return Apply("matmul", {images, Reshape(w, {shape.out_channels, shape.in_channels})},
               {{"transpose_b", pass == kForward}});
}

Expr WithBias(Expr images, Expr bias) {
  if (!bias) return images;
  Require(bias.rank() == 1 && bias.dim(0) == images.dim(-1), "bias is ", ToString(bias),
          ", but must be [", images.dim(-1), "], one for each output channel.");
  return images + bias;
}

Expr Conv(const Call& call) {
  ConvShape shape = CheckWeights(call);
  CheckChannels(call, shape.groups * shape.in_channels);
  shape.window = SlideWindow(call, call[0], SpatialShape(call[1]), /*ceil_mode=*/false).window;
  return ChannelsFirst(
      WithBias(Convolve(shape, kForward, ChannelsLast(call[0]), call[1]), call[2]));
}

Expr ConvTranspose(const Call& call) {
  ConvShape shape = CheckWeights(call);
  CheckChannels(call, shape.groups * shape.out_channels);
  shape.window = TransposedWindow(call, call[0], SpatialShape(call[1]));
  return ChannelsFirst(
      WithBias(Convolve(shape, kInputGradient, ChannelsLast(call[0]), call[1]), call[2]));
}

void AddPass(OpRegistry& registry, ConvPass pass, Partner bp) {
  const auto expand = [pass](const Call& call) {
    const Ints sizes = call.IntList("sizes");
    const ConvShape shape = {sizes[0], sizes[1], sizes[2], sizes[3], DecodeWindow(call.attrs())};
    return Emit(Convolution{shape, pass}, call.inputs());
  };
  registry.Add({
      .name = NameOf(pass),
      .doc = "One pass of a convolution over channels-last images.",
      .inputs = {"first", "second"},
      .attrs = {RequiredAttr("sizes", AttrType::kInts), RequiredAttr("window", AttrType::kInts)},
      .internal = true,
      .expand = Expansion(expand),
      .bp = std::move(bp),
  });
}

}  // namespace

void AddConvolutionOps(OpRegistry& registry) {
  AddPass(registry, kForward, ForwardBp);
  AddPass(registry, kInputGradient, InputGradientBp);
  AddPass(registry, kWeightGradient, WeightGradientBp);
  registry.Add({
      .name = "conv",
      .doc = "Slides the filters w [filters, channels / group, kernel...] over x [batch, channels, "
             "1 to 3 spatial axes] without flipping them, and adds a bias for each filter. `pads` "
             "lists the zeros before each axis and then those after; `auto_pad` may be VALID, "
             "SAME_UPPER or SAME_LOWER instead. In a list, one number stands for all.",
      .kind = OpKind::kLayer,
      .inputs = {"x", Weight("w", Port::kFilters), Optional(Weight("bias"))},
      .attrs = WithWindowAttrs({{"group", 1}, OptionalAttr("kernel_shape", AttrType::kInts)}),
      .expand = Conv,
      .samples = {("[1,1,4]{1,2,3,4} [1,1,2]{10,1} [1]{5} -> [1,1,3]{17,28,39} "
                   "<- [1,1,4]{10,11,11,1} [1,1,2]{6,9} [1]{3}"),
                  ("[1,1,2,2]{1,2,3,4} [1,1,2,2]{1,2,3,4} auto_pad=\"SAME_UPPER\" "
                   "-> [1,1,2,2]{30,14,11,4}"),
                  ("[1,1,2,2]{1,2,3,4} [1,1,2,2]{1,2,3,4} auto_pad=\"SAME_LOWER\" "
                   "-> [1,1,2,2]{4,11,14,30}"),
                  "[1,2,3]{1,2,3,4,5,6} [2,1,2]{1,1,1,-1} group=2 dilations=[2] -> [1,2,1]{4,-2}",
                  "[1,2,2]{1,2,3,4} [1,2,1]{10,1} -> [1,1,2]{13,24}",
                  "[1,0,2] [1,0,1] [1]{3} -> [1,1,2]{3,3}", "[0,2,4] [3,2,2]",
                  "[2,3,5,4] [4,3,3,2] [4] strides=[2,1] pads=[1,0,2,1]",
                  "[1,4,6,5] [6,2,2,2] group=2 dilations=[2,1] strides=[3,2]",
                  "[2,3,4,4] [3,1,3,3] group=3 pads=[1]", "[2,3,3,3] [2,3,1,1] strides=[2]",
                  "[1,2,3,3,4] [2,2,2,2,3] pads=[1,0,1,0,0,1]",
                  // Some taps meet only padding.
                  "[1,1,1]{2} [1,1,3]{5,7,9} pads=[1] -> [1,1,1]{14} <- [1,1,1]{7} [1,1,3]{0,2,0}",
                  "[1,1,2]{1,2} [1,1,5]{1,10,100,1000,7} pads=[2] strides=[2] -> [1,1,1]{2100}",
                  "[1,1,2]{1,2} [1,1,3]{1,10,100} pads=[3] dilations=[2] -> [1,1,4]{200,10,20,1}"},
      .rejects = {{"[4,4] [2,2]", "1 to 3 spatial axes"},
                  {"[1,5,5,3] [2,3,2,2]", "If its channels come last"},
                  {"[1,1,2] [1,1,3]", "the window spans 3 elements"},
                  {"[1,2,4] [3,1,2] group=2", "divide the first axis of w"},
                  {"[1,1,4] [1,1,2] strides=[0]", "each must be from 1"},
                  {"[1,1,4,4] [1,1,2,2] pads=[1,1]", "must have 4 numbers"},
                  {"[1,1,4] [1,1,2] kernel_shape=[3]", "kernel_shape is [3]"},
                  {"[1,1,4] [2,1,2] [3]", "one for each output channel"}},
  });
  registry.Add({
      .name = "conv_transpose",
      .doc = "The gradient of conv with respect to its input, plus a bias, for weights w "
             "[channels, filters / group, kernel...]. `pads` are cut from the result, and "
             "`output_padding` lengthens its end. `output_shape` gives its spatial sizes instead, "
             "and the pads follow from them.",
      .kind = OpKind::kLayer,
      .inputs = {"x", Weight("w", Port::kTransposedFilters), Optional(Weight("bias")),
                 Optional(Index("output_shape"))},
      .attrs = WithWindowAttrs({{"group", 1},
                                OptionalAttr("kernel_shape", AttrType::kInts),
                                OptionalAttr("output_padding", AttrType::kInts),
                                OptionalAttr("output_shape", AttrType::kInts)}),
      .expand = ConvTranspose,
      .samples = {"[1,1,2]{1,2} [1,1,3]{1,10,100} strides=[2] -> [1,1,5]{1,10,102,20,200} "
                  "<- [1,1,2]{111,111} [1,1,3]{3,3,3}",
                  "[1,1,2]{1,2} [1,1,3]{1,10,100} strides=[2] auto_pad=\"SAME_UPPER\" "
                  "-> [1,1,4]{1,10,102,20}",
                  "[1,1,2]{1,2} [1,1,3]{1,10,100} strides=[2] output_shape=[4] "
                  "-> [1,1,4]{10,102,20,200}",
                  "[1,1,2]{1,2} [1,1,3]{1,10,100} _ int32[1]{6} strides=[2] "
                  "-> [1,1,6]{1,10,102,20,200,0}",
                  "[1,1,2]{1,2} [1,1,1]{3} [1]{1} strides=[2] output_padding=[1] "
                  "-> [1,1,4]{4,1,7,1}",
                  "[2,4,3,2] [4,3,3,2] [6] group=2 strides=[2,3] pads=[1,0,0,1] dilations=[1,2]",
                  "[1,2,2,2,2] [2,1,2,2,2] strides=[2]", "[2,3,4] [3,2,1]"},
      .rejects = {{"[1,2,4] [3,2,2]", "has 2 channels"},
                  {"[1,1,2] [1,1,2] pads=[2,2]", "the pads take 4 elements"}},
  });
}

}  // namespace flatgrad::ops
