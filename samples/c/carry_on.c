// Learns from readings as they come, stops, and carries on later from its checkpoint. It ends with
// the very weights of a trainer that never stopped. The checkpoint goes in the folder that its
// argument names.
#include <flatgrad/c_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMostSamples = 8, kSteps = 300 };

static void must(flatgrad_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", flatgrad_error_message(error));
  exit(1);
}

// Takes steps until there are so many, each on a few new points of the plane 2a + 3b.
static void learn(flatgrad_trainer* trainer, int64_t steps) {
  double loss = 0;
  for (int64_t step = flatgrad_trainer_steps(trainer); step < steps; ++step) {
    float x[kMostSamples][2], target[kMostSamples];
    int64_t shape[] = {1 + step % kMostSamples, 2};
    for (int64_t i = 0; i < shape[0]; ++i) {
      x[i][0] = sinf((float)(step + i));
      x[i][1] = cosf((float)(step * i));
      target[i] = 2 * x[i][0] + 3 * x[i][1];
    }
    const DLTensor x_tensor = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
    const DLTensor target_tensor = {target, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
    const flatgrad_array batch[] = {
        {"x", &x_tensor, sizeof x}, {"target", &target_tensor, sizeof target}, {0}};
    must(flatgrad_trainer_step(trainer, batch, NULL, &loss));
  }
  printf("step %d: loss %g\n", (int)steps, loss);
}

// Frees the trainer.
static void take_weights(flatgrad_trainer* trainer, float w[2]) {
  flatgrad_model* trained;
  flatgrad_results* weights;
  must(flatgrad_trainer_model(trainer, &trained));
  must(flatgrad_parameters(trained, &weights));
  const float* found = flatgrad_results_find(weights, "w")->data;
  w[0] = found[0];
  w[1] = found[1];
  flatgrad_results_free(weights);
  flatgrad_model_free(trained);
  flatgrad_trainer_free(trainer);
}

int main(int argc, char** argv) {
  char path[4096];
  snprintf(path, sizeof path, "%s/plane.ckpt", argc > 1 ? argv[1] : ".");
  flatgrad_model* model;
  flatgrad_trainer* trainer;
  float at_once[2], in_two_goes[2];

  must(flatgrad_load("line.json", NULL, &model));
  const flatgrad_option options[] = {FLATGRAD_FLOAT("lr", 0.2), FLATGRAD_INT("warmup", 50), {0}};
  must(flatgrad_trainer_new(model, options, &trainer));
  learn(trainer, kSteps);
  take_weights(trainer, at_once);

  must(flatgrad_trainer_new(model, options, &trainer));
  learn(trainer, 20);
  must(flatgrad_trainer_save(trainer, path));
  flatgrad_trainer_free(trainer);
  flatgrad_model_free(model);

  // The checkpoint is all that a later process needs: it holds the model and the options too.
  const flatgrad_option resume[] = {FLATGRAD_STRING("checkpoint", path), {0}};
  must(flatgrad_load(path, NULL, &model));
  must(flatgrad_trainer_new(model, resume, &trainer));
  learn(trainer, kSteps);
  take_weights(trainer, in_two_goes);
  flatgrad_model_free(model);

  printf("w = %g, %g\n", in_two_goes[0], in_two_goes[1]);
  const int is_same = at_once[0] == in_two_goes[0] && at_once[1] == in_two_goes[1];
  return is_same && fabsf(at_once[0] - 2) < 1e-2 && fabsf(at_once[1] - 3) < 1e-2 ? 0 : 1;
}
