// The tables of signal processing: windows and the mel filter bank.
#include <cmath>
#include <numbers>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// a0 - a1 cos(t) + a2 cos(2t), as t goes once around the circle.
Expr CosineSum(const Call& call, double a0, double a1, double a2) {
  const int64_t size = call[0].ReadInt();
  const Expr steps = Arange(call[0], size, kFloat64);
  const DType dtype = call.DTypeAttr("dtype");
  if (size == 1 && !call.Bool("periodic")) return Full(steps, {dtype, {1}}, 1);
  const auto period = static_cast<double>(call.Bool("periodic") ? size : size - 1);
  const Expr angle = steps * (2 * std::numbers::pi / period);
  return Cast(a0 - a1 * Apply("cos", {angle}) + a2 * Apply("cos", {2 * angle}), dtype);
}

Op Window(Op op) {
  op.inputs = {Index("size")};
  op.attrs.insert(op.attrs.begin(), {{"periodic", true}, {"dtype", kFloat32}});
  op.no_gradient = true;
  return op;
}

double Mel(double hertz) { return 2595 * std::log10(1 + hertz / 700); }

Expr MelWeights(const Call& call) {
  const int64_t bands = call[0].ReadInt();
  const int64_t length = call[1].ReadInt();
  const int64_t rate = call[2].ReadInt();
  Require(bands >= 0 && length > 0 && rate > 0, "the counts and the sample rate must be positive");
  CheckShape({length, bands});
  const double low = Mel(call[3].ReadFloat());
  const double step = (Mel(call[4].ReadFloat()) - low) / static_cast<double>(bands + 2);
  const Expr mels = Arange(call[0], bands + 2, kFloat64) * step + low;
  const Expr hertz = 700 * (Pow(10, mels / 2595) - 1);
  const Expr edges = Floor(hertz * static_cast<double>(length + 1) / static_cast<double>(rate));
  const Expr left = Slice(edges, 0, 0, bands);
  const Expr peak = Slice(edges, 0, 1, bands);
  const Expr right = Slice(edges, 0, 2, bands);
  const Expr bin = ExpandDims(Arange(call[0], length / 2 + 1, kFloat64), 1);
  const Expr slope =
      Where(bin < peak, (bin - left) / (peak - left), (right - bin) / (right - peak));
  return Cast(Where(Equal(bin, peak), 1, Relu(slope)), call.DTypeAttr("dtype"));
}

}  // namespace

void AddSignalWindowsOps(OpRegistry& registry) {
  registry.Add(Window({
      .name = "hann_window",
      .doc = "The Hann window, which is symmetric unless it is periodic.",
      .expand = [](const Call& call) { return CosineSum(call, 0.5, 0.5, 0); },
      .samples = {"int64[]{4} -> float32[4]{0,0.5,1,0.5}",
                  "int64[]{3} periodic=false -> float32[3]{0,1,0}"},
      .rejects = {{"int64[]{-1}", "negative"}},
  }));
  registry.Add(Window({
      .name = "hamming_window",
      .doc = "The Hamming window, alpha - beta * cos, by default with 25/46 and 21/46.",
      .attrs = {{"alpha", 25.0 / 46}, {"beta", 21.0 / 46}},
      .expand =
          [](const Call& call) {
            return CosineSum(call, call.Float("alpha"), call.Float("beta"), 0);
          },
      .samples = {"int64[]{2} -> float32[2]{0.08695652,1}",
                  "int64[]{2} alpha=0.54 beta=0.46 -> float32[2]{0.08,1}"},
  }));
  registry.Add(Window({
      .name = "blackman_window",
      .doc = "The Blackman window.",
      .expand = [](const Call& call) { return CosineSum(call, 0.42, 0.5, 0.08); },
      .samples = {"int64[]{4} -> float32[4]{0,0.34,1,0.34}"},
  }));
  registry.Add({
      .name = "mel_weight_matrix",
      .doc = "ONNX's triangular filters, [dft_length / 2 + 1, bands], which turn a spectrum into "
             "mel bands.",
      .inputs = {Index("bands"), Index("dft_length"), Index("sample_rate"),
                 Setting(Untyped("low_hertz")), Setting(Untyped("high_hertz"))},
      .attrs = {{"dtype", kFloat32}},
      .no_gradient = true,
      .expand = MelWeights,
      // The edges lie at 0, 620 and 1791 Hz, which are bins 0, 0 and 2.
      .samples = {"int64[]{1} int64[]{8} int64[]{8000} float32[]{0} float32[]{4000} "
                  "-> float32[5,1]{1,0.5,0,0,0}"},
  });
}

}  // namespace flatgrad::ops
