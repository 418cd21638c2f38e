// Ops that pass a value on, as it is or in another dtype.
#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {

void AddConversionsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "identity",
      .synonyms = {"linear"},
      .doc = "x itself.",
      .kind = OpKind::kCopy,
      .inputs = {"x"},
      .expand = [](Expr x) { return x; },
      .reference = [](Numbers x) { return x[0]; },
      .samples = {"[2,3]", "[]"},
  }));
  registry.Add(MovingData({
      .name = "stop_gradient",
      .doc = "x itself, with a gradient of 0.",
      .departs_from_slope = true,
      .inputs = {"x"},
      .expand = [](Expr x) { return x; },
      .bp = [](const Backward&) { return Exprs{}; },
      .samples = {"[2]{1,2} kink -> [2]{1,2} <- [2]{0,0}"},
  }));
  registry.Add(MovingData({
      .name = "cast",
      .synonyms = {"Cast"},
      .doc = "x in another dtype. Integers wrap. A float becomes an integer by truncation, "
             "saturating, with NaN as 0. Anything but zero is true.",
      .kind = OpKind::kCast,
      .inputs = {"x"},
      .attrs = {RequiredAttr("dtype", AttrType::kString)},
      .expand = [](const Call& call) { return EmitCast(call[0], call.DTypeAttr("dtype")); },
      .bp = [](const Backward& b) { return Exprs{b.upstream()}; },
      .samples = {R"([3]{-1.5,300,nan} dtype="int8" kink -> int8[3]{-1,127,0})",
                  R"([2]{1,2} dtype="float64" -> float64[2]{1,2})"},
      .rejects = {{R"([1] dtype="float")", "no dtype"}},
  }));
  registry.Add({
      .name = "cast_like",
      .doc = "x in the dtype of another value.",
      .kind = OpKind::kRounding,
      .inputs = {Untyped("x"), Setting(Untyped("like"))},
      .dtypes = kAllTypes,
      .expand = [](Expr x, Expr like) { return Cast(x, like.dtype()); },
      .samples = {"[2]{1,2} float64[0] -> float64[2]{1,2}"},
  });
  registry.Add(MovingData({
      .name = "as_float",
      .doc = "x itself if it is a float, and otherwise x as float32.",
      .inputs = {"x"},
      .expand = [](Expr x) { return IsFloat(x.dtype()) ? x : Cast(x, kFloat32); },
      .samples = {"[3]~0.1..0.9", "float64[1]{2} -> float64[1]{2}",
                  "int64[2]{1,2} -> float32[2]{1,2}"},
  }));
  registry.Add(MovingData({
      .name = "zeros_like",
      .synonyms = {"zeros_as"},
      .doc = "Zeros of x's dtype and shape.",
      .inputs = {"x"},
      .no_gradient = true,
      .expand = ZerosLike,
      .samples = {"[2] -> [2]{0,0}"},
  }));
  registry.Add(MovingData({
      .name = "ones_like",
      .synonyms = {"ones_as"},
      .doc = "Ones of x's dtype and shape.",
      .inputs = {"x"},
      .no_gradient = true,
      .expand = [](Expr x) { return Full(x, x.type(), 1); },
      .samples = {"[2] -> [2]{1,1}"},
  }));
}

}  // namespace flatgrad::ops
