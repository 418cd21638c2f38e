// A model's answers for a table or for pictures, as text. Internal.
#pragma once

#include <string>

#include "io/data/inputs/predict.h"

namespace flatgrad::api {

// A line for each, to read.
std::string AnswerLines(const runtime::Predictions& predictions);

// A CSV table, none of whose cells a spreadsheet would run. There must be an answer.
std::string AnswerTable(const runtime::Predictions& predictions);

}  // namespace flatgrad::api
