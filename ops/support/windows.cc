#include "ops/support/windows.h"

#include <algorithm>
#include <limits>

namespace flatgrad::ops {
namespace {

// With every setting below 2^31 and every extent within kMaxElements, no coordinate overflows.
constexpr int64_t kLargestSetting = std::numeric_limits<int32_t>::max();

enum AutoPad : uint8_t { kExplicit, kValid, kSameUpper, kSameLower };

AutoPad AutoPadOf(const Call& call) {
  return static_cast<AutoPad>(
      call.Choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
}

// count * step, for a span along one axis.
int64_t CheckedSpan(int64_t count, int64_t step, absl::string_view what) {
  Require(count <= kMaxElements / step, what, " would span ", count, " steps of ", step,
          " elements, which is over the limit of 2^48.");
  return count * step;
}

// All but the sizes of the images.
PaddedWindow ReadSettings(const Call& call, IntSpan kernel) {
  const int rank = static_cast<int>(kernel.size());
  const Ints strides = WindowList(call, "strides", rank, 1, 1);
  const Ints dilations = WindowList(call, "dilations", rank, 1, 1);
  Ints pads = WindowList(call, "pads", 2 * rank, 0, 0);
  if (AutoPadOf(call) != kExplicit) std::ranges::fill(pads, 0);
  CheckShape(kernel);
  PaddedWindow padded = {.end_pads = {pads.begin() + rank, pads.end()}};
  for (int i = 0; i < rank; ++i) {
    Require(kernel[i] > 0, "the kernel's shape is ", ToString(kernel), ", which has no taps.");
    CheckedSpan(kernel[i], dilations[i], "the kernel");
    padded.window.axes[Window::kAxes - rank + i] = {
        .kernel = kernel[i], .stride = strides[i], .dilation = dilations[i], .pad = pads[i]};
  }
  return padded;
}

// An odd element of padding goes to the end for SAME_UPPER, and else to the start.
int64_t StartPad(int64_t total, AutoPad mode) {
  const int64_t smaller_half = total >> 1;  // Rounds down, also below zero.
  return mode == kSameUpper ? smaller_half : total - smaller_half;
}

void CheckSizes(const Window& window) {
  const auto& [depth, height, width] = window.axes;
  CheckShape({depth.input, height.input, width.input});
  CheckShape({depth.output, height.output, width.output});
}

Ints CheckedList(Ints list, absl::string_view name, int count, int64_t least, int64_t fallback) {
  if (list.empty()) return Ints(count, fallback);
  for (const int64_t value : list) {
    Require(value >= least && value <= kLargestSetting, name, " is ", ToString(list),
            ", but each must be from ", least, " to ", kLargestSetting, ".");
  }
  if (list.size() == 1) return Ints(count, list[0]);
  Require(std::ssize(list) == count, name, " is ", ToString(list), ", but must have ", count,
          " numbers to fit the spatial axes of x.");
  return list;
}

}  // namespace

std::vector<AttrSpec> WithWindowAttrs(std::vector<AttrSpec> own) {
  for (const char* name : {"strides", "pads", "dilations"}) {
    own.push_back(OptionalAttr(name, AttrType::kInts));
  }
  own.emplace_back("auto_pad", "NOTSET");
  return own;
}

int SpatialRank(Expr x) {
  Require(x.rank() >= 3 && x.rank() <= 2 + Window::kAxes, "x is ", ToString(x),
          ", but must be [batch, channels] followed by 1 to 3 spatial axes.");
  return x.rank() - 2;
}

Ints WindowList(const Call& call, absl::string_view name, int count, int64_t least,
                int64_t fallback) {
  return CheckedList(call.Has(name) ? call.IntList(name) : Ints(), name, count, least, fallback);
}

PaddedWindow SlideWindow(const Call& call, Expr x, IntSpan kernel, bool ceil_mode) {
  const int rank = SpatialRank(x);
  const AutoPad mode = AutoPadOf(call);
  PaddedWindow padded = ReadSettings(call, kernel);
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = padded.window.axes[Window::kAxes - rank + i];
    axis.input = x.dim(2 + i);
    if (mode == kSameUpper || mode == kSameLower) {
      axis.output = DivideRoundingUp(axis.input, axis.stride);
      const int64_t total =
          std::max<int64_t>((axis.output - 1) * axis.stride + axis.reach() - axis.input, 0);
      axis.pad = StartPad(total, mode);
      padded.end_pads[i] = total - axis.pad;
      continue;
    }
    const int64_t length = axis.pad + axis.input + padded.end_pads[i];
    const bool rounds_up = ceil_mode && mode == kExplicit;
    const int64_t slack = length - axis.reach() + (rounds_up ? axis.stride - 1 : 0);
    Require(slack >= 0, "the window spans ", axis.reach(), " elements along axis ", 2 + i,
            " of x: ", ToString(x), ", which has only ", length,
            " with its padding. Use a larger input or more padding.");
    axis.output = slack / axis.stride + 1;
    // Rounding up adds no window that starts past the input.
    if (rounds_up && axis.InputAt(axis.output - 1, 0) >= axis.input) --axis.output;
  }
  CheckSizes(padded.window);
  return padded;
}

Window TransposedWindow(const Call& call, Expr x, IntSpan kernel) {
  const int rank = SpatialRank(x);
  const AutoPad mode = AutoPadOf(call);
  PaddedWindow padded = ReadSettings(call, kernel);
  const Ints extra = WindowList(call, "output_padding", rank, 0, 0);
  // Some exporters put the batch and the channels before the spatial sizes.
  const Ints given = call.IntsFrom(3, "output_shape").value_or(Ints());
  const bool is_whole = std::ssize(given) == x.rank();
  const Ints sizes = CheckedList(given, "output_shape", is_whole ? x.rank() : rank, 0, -1);
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = padded.window.axes[Window::kAxes - rank + i];
    axis.output = x.dim(2 + i);
    const int64_t stretched = CheckedSpan(axis.output, axis.stride, "the result");
    const int64_t full = stretched - axis.stride + axis.reach() + extra[i];
    axis.input = sizes[sizes.size() - rank + i];
    if (axis.input < 0 && (mode == kSameUpper || mode == kSameLower)) axis.input = stretched;
    if (axis.input >= 0) {
      axis.pad = StartPad(std::max<int64_t>(full - axis.input, 0), mode);
      continue;
    }
    axis.input = full - axis.pad - padded.end_pads[i];
    Require(axis.input >= 0, "the pads take ", axis.pad + padded.end_pads[i],
            " elements from axis ", 2 + i, " of the result, which has only ", full, ".");
  }
  CheckSizes(padded.window);
  return padded.window;
}

primitives::ConvShape CheckWeights(const Call& call) {
  const Expr x = call[0];
  const Expr w = call[1];
  const int rank = SpatialRank(x);
  Require(w.rank() == x.rank(), "x is ", ToString(x), " and w is ", ToString(w),
          ", but they must have the same number of axes.");
  const Ints stated = WindowList(call, "kernel_shape", rank, 1, 0);
  Require(stated[0] == 0 || IntSpan(stated) == SpatialShape(w), "kernel_shape is ",
          ToString(stated), ", but w is ", ToString(w), ". Leave kernel_shape out.");
  const int64_t groups = call.Int("group");
  Require(groups >= 1 && groups <= kMaxElements / std::max<int64_t>(w.dim(1), 1) &&
              w.dim(0) % groups == 0,
          "group is ", groups,
          ", but must be positive and divide the first axis of w: ", ToString(w), ".");
  return {x.dim(0), groups, w.dim(1), w.dim(0) / groups};
}

void CheckChannels(const Call& call, int64_t expected) {
  const Expr x = call[0];
  Require(x.dim(1) == expected, "x: ", ToString(x), " has ", x.dim(1),
          " channels, but w: ", ToString(call[1]), " with group=", call.Int("group"), " takes ",
          expected, ".",
          x.dim(-1) == expected ? " If its channels come last, transpose them to axis 1." : "");
}

Window DecodeWindow(const Attrs& attrs) {
  const Ints code = attrs.at("window").AsInts();
  Window window;
  const int64_t* next = code.data();
  for (WindowAxis& axis : window.axes) {
    axis = {next[0], next[1], next[2], next[3], next[4], next[5]};
    next += code.size() / Window::kAxes;
  }
  return window;
}

}  // namespace flatgrad::ops
