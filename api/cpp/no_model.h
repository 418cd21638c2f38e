// What Train gets in place of a model, so that it builds a perceptron. Internal.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad::api {

absl::StatusOr<Model> NoModel();

}  // namespace flatgrad::api
