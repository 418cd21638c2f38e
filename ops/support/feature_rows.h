// What the classical models share, as ONNX's ai.onnx.ml defines them.
#pragma once

#include "ops/language/op.h"

namespace flatgrad::ops {

// x as [rows, features]. A vector is one row.
Expr FeatureRows(Expr x);
// A flat table as a matrix with a column for each feature of `rows`.
Expr TableFor(Expr rows, Expr table, const char* name);
// The scores after the call's attribute "post_transform".
Expr PostTransform(const Call& call, Expr scores);
// For each row, the label of its first highest score.
Expr BestLabels(Expr scores, IntSpan labels);

}  // namespace flatgrad::ops
