// A convolution and then a batch norm with fixed statistics, whose weights and scale both want
// gradients. The scale's would need the convolution's whole result kept. With the norm applied to
// the weights and the bias instead, it follows from their gradients.
#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {

Fusion MatchConvNorm(Match& match, ValueId result) {
  const Node* norm = match.Take(result, {"batch_norm"}, 5);
  if (norm == nullptr || AttrOr(*norm, "training", false).AsBool() ||
      AttrOr(*norm, "axis", 1).AsInt() != 1)
    return {};
  const Node* conv = match.TakeUnshared(norm->inputs[0], {"conv"}, 2);
  if (conv == nullptr || !match.Varies(conv->inputs[1]) || !match.Varies(norm->inputs[1]))
    return {};
  return [conv = *conv, norm = *norm](const Values& values) {
    const ops::Expr w = values.at(conv.inputs[1]);
    // That takes five more passes over the weights, and saves three over the result.
    if (values.at(conv.outputs[0]).size() < 2 * w.size() || w.dtype() != kFloat32)
      return ops::Expr();
    const ops::Expr zeros = Full(w, {kFloat32, {w.dim(0)}}, 0);
    Attrs along_filters = norm.attrs;
    along_filters.Set("axis", 0);
    const auto normalize = [&](ops::Expr x, ops::Expr shift, ops::Expr mean) {
      return ops::Apply("batch_norm",
                        {x, values.at(norm.inputs[1]), shift, mean, values.at(norm.inputs[4])},
                        along_filters);
    };
    const bool has_bias = conv.inputs.size() > 2 && conv.inputs[2] != kNoValue;
    const ops::Expr bias = normalize(has_bias ? values.at(conv.inputs[2]) : zeros,
                                     values.at(norm.inputs[2]), values.at(norm.inputs[3]));
    return ops::Apply("conv", {values.at(conv.inputs[0]), normalize(w, {}, zeros), bias},
                      conv.attrs);
  };
}

}  // namespace flatgrad::runtime
