// Fits line.json to points on the plane 2a + 3b, and saves it in the folder that its argument
// names.
#include <flatgrad/c_api.h>
#include <math.h>
#include <stdio.h>

enum { kSamples = 64 };

static int show(const flatgrad_progress* now, void* user_data) {
  (void)user_data;
  if (now->epoch_done) printf("epoch %d: loss %g\n", (int)now->epoch, now->loss);
  return !now->epoch_done || now->loss > 1e-8;  // Good enough is a reason to stop.
}

int main(int argc, char** argv) {
  float x[kSamples][2], target[kSamples];
  for (int i = 0; i < kSamples; ++i) {
    x[i][0] = sinf((float)i);
    x[i][1] = cosf((float)i);
    target[i] = 2 * x[i][0] + 3 * x[i][1];
  }
  int64_t shape[] = {kSamples, 2};
  const DLTensor x_tensor = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor target_tensor = {target, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const flatgrad_array data[] = {
      {"x", &x_tensor, sizeof x}, {"target", &target_tensor, sizeof target}, {0}};
  const flatgrad_option options[] = {FLATGRAD_STRING("optimizer", "sgd"),
                                     FLATGRAD_FLOAT("lr", 0.3),
                                     FLATGRAD_INT("batch", 8),
                                     FLATGRAD_INT("epochs", 50),
                                     {0}};
  char path[4096];
  snprintf(path, sizeof path, "%s/plane.fg", argc > 1 ? argv[1] : ".");

  flatgrad_model* model = NULL;
  flatgrad_train_result* trained = NULL;
  flatgrad_results* weights = NULL;
  flatgrad_error* error = flatgrad_load("line.json", NULL, &model);
  if (!error) error = flatgrad_train(model, data, options, show, NULL, &trained);
  if (!error) error = flatgrad_save(trained->model, path, NULL);
  if (!error) error = flatgrad_parameters(trained->model, &weights);

  int right = 0;
  if (error) {
    fprintf(stderr, "%s\n", flatgrad_error_message(error));
  } else {
    const float* w = flatgrad_results_find(weights, "w")->data;
    printf("w = %g, %g\n", w[0], w[1]);
    right = fabsf(w[0] - 2) < 1e-3 && fabsf(w[1] - 3) < 1e-3;
  }
  flatgrad_error_free(error);
  flatgrad_results_free(weights);
  flatgrad_train_result_free(trained);
  flatgrad_model_free(model);
  return right ? 0 : 1;
}
