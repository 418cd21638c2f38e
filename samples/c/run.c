// Loads a model, runs it into the program's own buffer, and takes a gradient.
//
//   cc -std=c99 run.c $(pkg-config --cflags --libs flatgrad)
#include <flatgrad/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void must(flatgrad_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", flatgrad_error_message(error));
  flatgrad_error_free(error);
  exit(1);
}

static DLTensor floats(float* data, int ndim, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
}

int main(void) {
  flatgrad_model* model;
  must(flatgrad_load("line.json", NULL, &model));

  float x[] = {1, 2, 3, 4}, target[] = {0, 0}, y[2];
  int64_t shape[] = {2, 2};
  const DLTensor tensors[] = {floats(x, 2, shape), floats(target, 1, shape), floats(y, 1, shape)};
  const flatgrad_array inputs[] = {
      {"x", &tensors[0], sizeof x}, {"target", &tensors[1], sizeof target}, {0}};
  const flatgrad_array outputs[] = {{"y", &tensors[2], sizeof y}, {0}};
  const flatgrad_option options[] = {FLATGRAD_ARRAYS("into", outputs), {0}};
  must(flatgrad_run(model, inputs, options, NULL));
  printf("flatgrad %s: y = %g, %g\n", flatgrad_version(), y[0], y[1]);

  flatgrad_results* gradients;
  must(flatgrad_grad(model, inputs, NULL, &gradients));
  const float* dw = flatgrad_results_find(gradients, "w")->data;
  printf("the gradient of w = %g, %g\n", dw[0], dw[1]);

  const int right = y[0] == -1.5 && y[1] == -2.5 && dw[0] == -9 && dw[1] == -13;
  flatgrad_results_free(gradients);
  flatgrad_model_free(model);
  return right ? 0 : 1;
}
