// A program of version 1 of the C API. Its argument is the plugin.
#include <flatgrad/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) expect(condition, #condition)
#define MUST(call) expect((call) == NULL, #call)

static void expect(int holds, const char* text) {
  if (holds) return;
  fprintf(stderr, "this does not hold: %s\n", text);
  exit(1);
}

// What a binary for a 64-bit machine has built in.
static void check_layouts(void) {
  EXPECT(sizeof(flatgrad_array) == 24 && offsetof(flatgrad_array, bytes) == 16);
  EXPECT(sizeof(flatgrad_option) == 40 && offsetof(flatgrad_option, number) == 24);
  EXPECT(FLATGRAD_KIND_BOOL == 1 && FLATGRAD_KIND_INTS == 5 && FLATGRAD_KIND_CANCELLATION == 9);
  EXPECT(offsetof(flatgrad_progress, loss) == 32 && offsetof(flatgrad_progress, accuracy) == 64);
  EXPECT(offsetof(flatgrad_train_result, warnings) == 24 &&
         offsetof(flatgrad_finding, message) == 40);
  EXPECT(offsetof(flatgrad_answer, number_count) == 32 && FLATGRAD_MAX_RANK >= 32);
  EXPECT(offsetof(flatgrad_op_call, attributes) == 24 && offsetof(flatgrad_op, user_data) == 64);
}

static float take(flatgrad_results* results, const char* name) {
  const float first = *(const float*)flatgrad_results_find(results, name)->data;
  flatgrad_results_free(results);
  return first;
}

static int stop_after_epoch(const flatgrad_progress* now, void* loss) {
  *(double*)loss = now->loss;
  return !now->epoch_done;
}

int main(int argc, char** argv) {
  EXPECT(argc == 2 && atoi(flatgrad_version()) >= 1);
  check_layouts();
  float x = 2, w = 3;
  int64_t shape[] = {1};
  const DLTensor x_tensor = {&x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor w_tensor = {&w, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const flatgrad_array inputs[] = {{"x", &x_tensor, sizeof x}, {0}};

  // loss = (w x)^2
  flatgrad_builder* builder;
  flatgrad_model *bare, *model;
  MUST(flatgrad_builder_new(&builder));
  flatgrad_builder_input(builder, "x", &x_tensor);
  flatgrad_builder_parameter(builder, "w", &w_tensor);
  flatgrad_builder_node(builder, "multiply", (const char*[]){"w", "x", NULL},
                        (const char*[]){"y", NULL}, NULL);
  flatgrad_builder_node(builder, "kept::power", (const char*[]){"y", NULL},
                        (const char*[]){"loss", NULL}, NULL);
  flatgrad_builder_output(builder, "y");
  flatgrad_builder_loss(builder, "loss");
  MUST(flatgrad_builder_build(builder, NULL, &bare));
  flatgrad_builder_free(builder);
  MUST(flatgrad_with_plugin(bare, argv[1], &model));
  flatgrad_model_free(bare);
  EXPECT(!strcmp(flatgrad_inputs(model)[0].name, "x") && !strcmp(flatgrad_outputs(model)[0], "y"));

  flatgrad_results* results;
  MUST(flatgrad_run(model, inputs, NULL, &results));
  EXPECT(take(results, "y") == 6);
  MUST(flatgrad_grad(model, inputs, NULL, &results));
  EXPECT(take(results, "w") == 24);
  flatgrad_error* error = flatgrad_run(model, NULL, NULL, &results);
  EXPECT(flatgrad_error_code(error) == 3 && results == NULL);
  flatgrad_error_free(error);

  flatgrad_report* report;
  MUST(flatgrad_check(model, inputs, NULL, &report));
  EXPECT(flatgrad_report_fault(report, 0) == NULL && flatgrad_report_warning(report, 0) == NULL);
  flatgrad_report_free(report);

  const flatgrad_option options[] = {FLATGRAD_STRING("optimizer", "sgd"),
                                     FLATGRAD_FLOAT("lr", 0.0625),
                                     FLATGRAD_INT("epochs", 5),
                                     FLATGRAD_BOOL("shuffle", 0),
                                     {0}};
  flatgrad_train_result* trained;
  double loss = 0;
  MUST(flatgrad_train(model, inputs, options, stop_after_epoch, &loss, &trained));
  MUST(flatgrad_parameters(trained->model, &results));
  EXPECT(take(results, "w") == 1.5 && loss == 36);
  EXPECT(trained->stopped && trained->best_epoch == 0 && trained->warnings[0] == NULL);
  flatgrad_train_result_free(trained);
  flatgrad_model_free(model);

  flatgrad_predictions* predictions;
  MUST(flatgrad_load("trained.fg", NULL, &model));
  MUST(flatgrad_predict(model, (const char*[]){"table.csv", NULL}, NULL, &predictions));
  EXPECT(!strcmp(flatgrad_predictions_answer(predictions, 1)->label, "high"));
  EXPECT(flatgrad_predictions_warnings(predictions)[0] == NULL);
  flatgrad_predictions_free(predictions);
  flatgrad_model_free(model);
  return 0;
}
