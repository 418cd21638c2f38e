// What flatgrad._native has for tables: DataFrames, answers, explanations and scores.
#pragma once

#include "api/python/convert.h"

namespace flatgrad::python {

void DefineDataFrame(nb::module_& module);

// `data` is a DataFrame or a list of paths. Gives the fields of flatgrad.Predictions.
nb::tuple PredictRows(const Model& model, nb::handle data, const nb::dict& options);

// `data` may also be arrays by name. Gives the fields of flatgrad.Explanation.
nb::tuple ExplainSamples(const Model& model, nb::handle data, const nb::dict& options);

// Gives the scorecard's text and its JSON.
nb::tuple EvaluateModel(const Model& model, nb::handle data, const nb::dict& options);

}  // namespace flatgrad::python
