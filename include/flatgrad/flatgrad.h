// All of flatgrad's C++ API.
//
//   absl::StatusOr<flatgrad::Model> model = flatgrad::Model::Load("model.onnx");
//   std::vector<float> x = {1, 2};
//   absl::StatusOr<flatgrad::Arrays> results = model->Run({{"x", {x, {1, 2}}}});
//
// Nothing here prints, exits or throws, and there is no global state. Work is spread over the
// calling thread's tbb::task_arena.
#pragma once

#include "flatgrad/array.h"
#include "flatgrad/builder.h"
#include "flatgrad/check.h"
#include "flatgrad/custom_op.h"
#include "flatgrad/data_frame.h"
#include "flatgrad/evaluate.h"
#include "flatgrad/explain.h"
#include "flatgrad/generate.h"
#include "flatgrad/model.h"
#include "flatgrad/options.h"
#include "flatgrad/predict.h"
#include "flatgrad/training.h"
#include "flatgrad/version.h"
