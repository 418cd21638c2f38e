// A plugin with one op, y = x * sigmoid(beta * x), and its partner.
//
//   cc -std=c99 -shared -fPIC $(pkg-config --cflags flatgrad) swish.c -lm -o libswish.so
//   flatgrad check swish.json --plugin libswish.so
#include <flatgrad/c_api.h>
#include <math.h>

static int64_t size_of(const DLTensor* tensor) {
  int64_t size = 1;
  for (int axis = 0; axis < tensor->ndim; ++axis) size *= tensor->shape[axis];
  return size;
}

// y has x's type, so there is nothing to correct.
static const char* infer(const flatgrad_op_call* call) {
  return call->inputs[0].dtype.code == kDLFloat ? NULL : "x must be floats";
}

static const char* forward(const flatgrad_op_call* call) {
  const float beta = (float)call->attributes[0].number;
  const float* x = call->inputs[0].data;
  float* y = call->outputs[0].data;
  for (int64_t i = size_of(call->inputs); i-- > 0;) y[i] = x[i] / (1 + expf(-beta * x[i]));
  return NULL;
}

static const char* backward(const flatgrad_op_call* call) {
  const float beta = (float)call->attributes[0].number;
  const float* x = call->inputs[0].data;
  const float* upstream = call->inputs[1].data;
  float* dx = call->outputs[0].data;
  for (int64_t i = size_of(call->inputs); i-- > 0;) {
    const float gate = 1 / (1 + expf(-beta * x[i]));
    dx[i] = upstream[i] * gate * (1 + beta * x[i] * (1 - gate));
  }
  return NULL;
}

const flatgrad_op* flatgrad_plugin_op(size_t index) {
  static const flatgrad_option attributes[] = {FLATGRAD_FLOAT("beta", 1), {0}};
  static const flatgrad_op swish = {.struct_size = sizeof swish,
                                    .name = "sample::Swish",
                                    .inputs = 1,
                                    .outputs = 1,
                                    .attributes = attributes,
                                    .infer = infer,
                                    .forward = forward,
                                    .backward = backward};
  return index == 0 ? &swish : NULL;
}
