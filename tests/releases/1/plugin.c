// A plugin of version 1: y = x^exponent.
#include <flatgrad/c_api.h>
#include <math.h>

static const char* infer(const flatgrad_op_call* call) {
  return call->inputs[0].ndim == 1 && call->user_data != NULL ? NULL : "x must be a vector";
}

static const char* forward(const flatgrad_op_call* call) {
  const float* x = call->inputs[0].data;
  float* y = call->outputs[0].data;
  for (int64_t i = 0; i < call->inputs[0].shape[0]; ++i) {
    y[i] = (float)pow(x[i], call->attributes[0].number);
  }
  return NULL;
}

static const char* backward(const flatgrad_op_call* call) {
  const double exponent = call->attributes[0].number;
  const float *x = call->inputs[0].data, *upstream = call->inputs[1].data;
  float* dx = call->outputs[0].data;
  for (int64_t i = 0; i < call->inputs[0].shape[0]; ++i) {
    dx[i] = (float)(upstream[i] * exponent * pow(x[i], exponent - 1));
  }
  return NULL;
}

const flatgrad_op* flatgrad_plugin_op(size_t index) {
  static const flatgrad_option attributes[] = {FLATGRAD_FLOAT("exponent", 2), {0}};
  // The size and the order of the fields are those that a binary of version 1 holds.
  static flatgrad_op op = {offsetof(flatgrad_op, user_data) + sizeof(void*),
                           "kept::power",
                           1,
                           1,
                           0,
                           attributes,
                           infer,
                           forward,
                           backward,
                           &op};
  return index == 0 ? &op : NULL;
}
