// The rules for the primitives that slide a window over channels-last images.
//
// ONNX's own ops serve for float32 and a window that they can state. All else gathers what each tap
// sees, or adds that back.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "io/exports/nodes/elements.h"
#include "io/exports/nodes/primitives.h"

namespace flatgrad::exporting {
namespace {

// As primitives::WindowAxis.
struct Axis {
  Size input;
  Size output;
  Size kernel;
  Size stride;
  Size dilation;
  Size pad;

  // How far the last window reaches past the image.
  Size overhang() const {
    return (output - 1) * stride + (kernel - 1) * dilation + 1 - pad - input;
  }
};

class Window {
 public:
  Window(const Use& use, size_t rank) : use_(use), sizes_(use.sizes) {
    for (size_t axis = 3 - rank; axis < 3; ++axis) {
      const auto entry = [&](size_t index) { return use.Parameter("window", 6 * axis + index); };
      axes_.push_back({entry(0), entry(1), entry(2), entry(3), entry(4), entry(5)});
    }
  }

  Size Product(Size Axis::*member) const {
    Size product = 1;
    for (const Axis& axis : axes_) product = product * (axis.*member);
    return product;
  }

  // int64 [outputs, taps]: the pixel under each tap, or -1 for the padding.
  Value Pixels() const {
    Value pixels;
    Value inside;
    for (size_t index = 0; index < axes_.size(); ++index) {
      const Axis& axis = axes_[index];
      const auto steps = [&](const Size& count, const Size& step, size_t place) {
        Ints shape(2 * axes_.size(), 1);
        shape[place] = -1;
        return Reshape(Range(sizes_.List({count})) * sizes_.List({step}), shape);
      };
      const Value at = steps(axis.output, axis.stride, index) - sizes_.List({axis.pad}) +
                       steps(axis.kernel, axis.dilation, axes_.size() + index);
      const Value size = sizes_.List({axis.input});
      const Value fits = And(0 <= at, at < size);
      pixels = pixels ? pixels * size + at : at;
      inside = inside ? And(inside, fits) : fits;
    }
    return sizes_.Reshaped(Where(inside, pixels, -1),
                           {Product(&Axis::output), Product(&Axis::kernel)});
  }

  // [batch, pixels + 1, channels], where the last pixel stands for the padding.
  Value Padded(Value images, const Size& channels, double padding = 0) const {
    return Op("Pad", {sizes_.Reshaped(images, {batch(), Product(&Axis::input), channels}),
                      use_.builder.List({0, 0, 0, 0, 1, 0}), Like(images, padding)});
  }

  // [batch, outputs, taps, channels]
  Value Taps(Value images, const Size& channels, double padding = 0) const {
    return OpAlong("Gather", 1, {Padded(images, channels, padding), Pixels()});
  }

  // The result, from terms [batch, count, channels] and their pixels.
  Value Summed(Value terms, Value pixels, const Size& channels) const {
    const Size count = Product(&Axis::input);
    const Value zeros = sizes_.Expanded(Like(terms, 0), {batch(), count + 1, channels});
    return use_.AsResult(sizes_.Sliced(Scatter(zeros, pixels, terms, 1), 1, 0, count));
  }

  // The transpose of Taps.
  Value Spread(Value taps, const Size& channels) const {
    const Size count = Product(&Axis::output) * Product(&Axis::kernel);
    return Summed(sizes_.Reshaped(taps, {batch(), count, channels}), Reshape(Pixels(), {1, -1, 1}),
                  channels);
  }

  // Whether ONNX's attributes can state it, with no pixel unseen past the reach of a stride.
  bool IsPlain() const {
    return use_.dtype == kFloat32 && std::ranges::all_of(axes_, [](const Axis& axis) {
             return axis.kernel.is_fixed() && axis.stride.is_fixed() && axis.dilation.is_fixed() &&
                    axis.pad.is_fixed() && axis.pad[0] >= 0 &&
                    axis.overhang().least() > -axis.stride[0];
           });
  }

  Ints Each(Size Axis::*member) const {
    Ints values;
    for (const Axis& axis : axes_) values.push_back((axis.*member).Fixed());
    return values;
  }

  // Enough for any size of image, so a result may need cropping.
  Ints Pads() const {
    Ints pads = Each(&Axis::pad);
    for (const Axis& axis : axes_) {
      const Size overhang = axis.overhang();
      pads.push_back(std::max<int64_t>(
          axis.input.is_fixed() ? overhang.most() : overhang.least() + axis.stride[0] - 1, 0));
    }
    return pads;
  }

  Value ChannelsFirst(Value images) const {
    Ints order = Iota(std::ssize(axes_) + 2);
    std::rotate(order.begin() + 1, order.end() - 1, order.end());
    return Transpose(images, order);
  }

  Value ChannelsLast(Value images) const {
    Ints order = Iota(std::ssize(axes_) + 2);
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    return Transpose(images, order);
  }

  // Cuts channels-first images to `side`, along the axes where they may be larger.
  Value Cropped(Value images, Size Axis::*side) const {
    for (int64_t index = 0; index < std::ssize(axes_); ++index) {
      const Axis& axis = axes_[index];
      if (axis.stride == 1 && axis.overhang().is_fixed()) continue;
      if (axis.input.is_fixed() && (side != &Axis::kernel || axis.overhang().least() >= 0))
        continue;
      images = sizes_.Sliced(images, 2 + index, 0, axis.*side);
    }
    return images;
  }

  Value Forward(Value x, Value w) const {
    const Value y = Op("Conv", {ChannelsFirst(x), w}, ConvAttrs(Pads()));
    return ChannelsLast(Cropped(y, &Axis::output));
  }

  Value InputGradient(Value dy, Value w) const {
    Ints pads = Each(&Axis::pad);
    Ints more;
    for (const Axis& axis : axes_) {
      const int64_t cut = axis.overhang().is_fixed() && (axis.input.is_fixed() || axis.stride == 1)
                              ? axis.overhang()[0]
                              : 1 - axis.stride[0];
      pads.push_back(std::max<int64_t>(cut, 0));
      more.push_back(std::max<int64_t>(-cut, 0));
    }
    Attrs attrs = ConvAttrs(pads);
    attrs.Set("output_padding", more);
    return ChannelsLast(Cropped(Op("ConvTranspose", {ChannelsFirst(dy), w}, attrs), &Axis::input));
  }

  // A convolution too, in which the samples are the channels and the upstream is the filter.
  Value WeightGradient(Value x, Value dy) const {
    const Size groups = use_.Parameter("sizes", 1);
    const Size channels = use_.Parameter("sizes", 2);
    const DimSpan image = DimSpan(use_.shapes[0]).subspan(1, axes_.size());
    Ints swap = Iota(std::ssize(axes_) + 2);
    std::swap(swap[0], swap[1]);
    if (groups == 1) {
      x = Transpose(ChannelsFirst(x), swap);
    } else {
      x = sizes_.Reshaped(ChannelsFirst(x), {batch(), groups, channels, Product(&Axis::input)});
      x = sizes_.Reshaped(Transpose(x, {2, 1, 0, 3}),
                          Joined(Dims{channels, groups * batch()}, image));
    }
    Attrs attrs = ConvAttrs(Pads());
    attrs.Set("strides", Each(&Axis::dilation));
    attrs.Set("dilations", Each(&Axis::stride));
    const Value dw = Op("Conv", {x, Transpose(ChannelsFirst(dy), swap)}, attrs);
    return Transpose(Cropped(dw, &Axis::kernel), swap);
  }

  // Each pass sums over what the third of x, w and y lacks.
  Value ByTaps(absl::string_view pass, Value first, Value second) const {
    const Size groups = use_.Parameter("sizes", 1);
    const Size in = use_.Parameter("sizes", 2);
    const Size out = use_.Parameter("sizes", 3);
    const Size outputs = Product(&Axis::output);
    const Size taps = Product(&Axis::kernel);
    const auto x = [&] {
      return sizes_.Reshaped(Taps(first, groups * in), {batch(), outputs, taps, groups, in});
    };
    const auto w = [&] { return sizes_.Reshaped(second, {groups, out, in, taps}); };
    const auto y = [&](Value dy) { return sizes_.Reshaped(dy, {batch(), outputs, groups, out}); };
    const auto sum = [](const char* equation, Value a, Value b) {
      return Op("Einsum", {a, b}, {{"equation", equation}});
    };
    if (pass == "conv_input_gradient")
      return Spread(sum("nogf,gfct->notgc", y(first), w()), groups * in);
    return use_.AsResult(pass == "conv_weight_gradient" ? sum("notgc,nogf->gfct", x(), y(second))
                                                        : sum("notgc,gfct->nogf", x(), w()));
  }

  // Nothing if ONNX Runtime would not take it, or would give another size.
  Value Pooled(const char* op, Attrs attrs) const {
    if (!IsPlain()) return {};
    for (const Axis& axis : axes_) {
      if (axis.dilation != 1 || !axis.input.is_fixed() ||
          std::max(axis.pad[0], axis.overhang().most()) >= axis.kernel[0]) {
        return {};
      }
    }
    attrs.Set("kernel_shape", Each(&Axis::kernel));
    attrs.Set("strides", Each(&Axis::stride));
    attrs.Set("pads", Pads());
    return ChannelsLast(Op(op, {ChannelsFirst(use_[0])}, attrs));
  }

  const Size& batch() const { return use_.shapes[0][0]; }

 private:
  Attrs ConvAttrs(const Ints& pads) const {
    return {{"group", use_.Fixed("sizes", 1)},
            {"strides", Each(&Axis::stride)},
            {"dilations", Each(&Axis::dilation)},
            {"pads", pads}};
  }

  const Use& use_;
  Sizes& sizes_;
  std::vector<Axis> axes_;
};

}  // namespace

Value WriteConvolution(const Use& use) {
  const Window window(use, use.shapes[0].size() - 2);
  const absl::string_view pass = use.by_trial[0]->name();
  if (!window.IsPlain()) return window.ByTaps(pass, use[0], use[1]);
  if (pass == "conv_forward") return window.Forward(use[0], use[1]);
  return pass == "conv_input_gradient" ? window.InputGradient(use[0], use[1])
                                       : window.WeightGradient(use[0], use[1]);
}

// float64 holds the sums exactly.
Value WriteByteConvolution(const Use& use) {
  Ints by_filter(use.shapes[1].size(), 1);
  by_filter[0] = -1;
  const Value x = Cast(use[0], kFloat64) - Reshape(Cast(use[2], kFloat64), {1});
  const Value w = Cast(use[1], kFloat64) - Reshape(Cast(use[3], kFloat64), by_filter);
  return Cast(Cast(Window(use, by_filter.size() - 2).ByTaps("conv_forward", x, w), kInt64), kInt32);
}

Value WriteFold(const Use& use) { return Window(use, 3).Spread(Transpose(use[0], {0, 2, 1}), 1); }

Values WritePooling(const Use& use) {
  const Window window(use, use.shapes[0].size() - 2);
  const absl::string_view step = use.by_trial[0]->name();
  const Size& channels = use.shapes[0].back();
  const Size taps = window.Product(&Axis::kernel);
  const Dims flat = {window.batch(), window.Product(&Axis::output), channels};
  const auto flattened = [&](size_t index) { return use.sizes.Reshaped(use[index], flat); };
  const auto picked = [&](Value winners, double padding) {
    return use.AsResult(
        OpAlong("GatherElements", 1, {window.Padded(use[0], channels, padding), winners}));
  };
  if (step == "window_pick") return {picked(flattened(1), 0)};
  if (step == "window_route") return {window.Summed(flattened(0), flattened(1), channels)};
  if (step == "window_spread") {
    return {window.Spread(use.sizes.Expanded(Unsqueeze(flattened(0), {2}), {taps, 1}), channels)};
  }
  if (step == "window_sum") {
    const Value mean = window.Pooled("AveragePool", {{"count_include_pad", 1}});
    return {mean ? mean * static_cast<double>(taps[0])
                 : use.AsResult(Sum(window.Taps(use[0], channels), {2}))};
  }
  // Even a pixel of -inf beats the padding.
  const double lowest = use.dtype == kFloat32 ? std::numeric_limits<float>::lowest()
                                              : std::numeric_limits<double>::lowest();
  const Value seen = window.Taps(Op("Max", {SortKeys(use[0]), lowest}), channels, -HUGE_VAL);
  const Value first_taps =
      Unsqueeze(Range(use.sizes.List({flat[1]})) * use.sizes.List({taps}), {1});
  const Value winners =
      Op("Gather", {Reshape(window.Pixels(), {-1}),
                    use.sizes.Reshaped(OpAlong("ArgMax", 2, {seen}), flat) + first_taps});
  const Value maxima = window.Pooled("MaxPool", {});
  return {maxima ? maxima : picked(winners, -HUGE_VAL),
          Cast(use.AsResult(winners), use.dtype == kFloat64 ? kInt64 : kInt32)};
}

}  // namespace flatgrad::exporting
