// All of flatgrad's C API, in C99. It mirrors the C++ one; docs/c.md is the guide.
//
// A function that can fail returns NULL, or an error that the caller frees. It then leaves its
// result NULL and its handles usable. Nothing prints or exits, and there is no global state. Models
// and results never change, so threads may share them. The _free functions take NULL too.
//
// Its binary form is kept. flatgrad_array, flatgrad_column, flatgrad_option and flatgrad_batches
// never change. flatgrad_op states its size. The other structs come only from the library, which
// may append fields to them.
#pragma once

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#include "flatgrad/version.h"

// NOLINTBEGIN(readability-identifier-naming, modernize-use-nullptr)
#ifdef __cplusplus
extern "C" {
#endif

// Of the library that is loaded. FLATGRAD_VERSION is that of this header.
FLATGRAD_API const char* flatgrad_version(void);

// ---- Errors

typedef struct flatgrad_error flatgrad_error;

// As absl::StatusCode: 1 cancelled, 3 invalid argument, 5 not found, 8 out of memory, ...
FLATGRAD_API int flatgrad_error_code(const flatgrad_error* error);
FLATGRAD_API const char* flatgrad_error_message(const flatgrad_error* error);
FLATGRAD_API void flatgrad_error_free(flatgrad_error* error);

// ---- Arrays

#define FLATGRAD_MAX_RANK 32
#define FLATGRAD_DL_BOOL 6  // DLPack's kDLBool, which its older headers lack.

// A tensor on the CPU, dense and row-major, that a call uses in place. A list of them ends with a
// NULL name, and NULL is an empty list.
typedef struct flatgrad_array {
  const char* name;
  const DLTensor* tensor;
  size_t bytes;  // How many there are at tensor->data, or 0 to trust the shape.
} flatgrad_array;

// Arrays that the library holds for the caller, who may write to them.
typedef struct flatgrad_results flatgrad_results;

// These last as long as the results. The list is sorted by name; a name it lacks gives NULL.
FLATGRAD_API const flatgrad_array* flatgrad_results_list(const flatgrad_results* results);
FLATGRAD_API const DLTensor* flatgrad_results_find(const flatgrad_results* results,
                                                   const char* name);
// Shares one array with a DLPack consumer, who calls its deleter. It may outlive the results.
FLATGRAD_API flatgrad_error* flatgrad_results_export(const flatgrad_results* results,
                                                     const char* name, DLManagedTensor** tensor);
FLATGRAD_API void flatgrad_results_free(flatgrad_results* results);

FLATGRAD_API flatgrad_error* flatgrad_load_arrays(const char* path, flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_save_arrays(const flatgrad_array* arrays, const char* path);

// Bytes that the library holds for the caller.
typedef struct flatgrad_bytes {
  const void* data;
  size_t size;
} flatgrad_bytes;

FLATGRAD_API void flatgrad_bytes_free(flatgrad_bytes* bytes);

// ---- Options, which docs/options.md lists, and attributes

enum {
  FLATGRAD_KIND_BOOL = 1,
  FLATGRAD_KIND_INT,
  FLATGRAD_KIND_FLOAT,
  FLATGRAD_KIND_STRING,
  FLATGRAD_KIND_INTS,
  FLATGRAD_KIND_FLOATS,
  FLATGRAD_KIND_STRINGS,
  FLATGRAD_KIND_ARRAYS,
  FLATGRAD_KIND_CANCELLATION,
  FLATGRAD_KIND_COLUMNS,
  FLATGRAD_KIND_BATCHES
};

// A column of a table in memory, which has either `numbers` or `texts` for each of its rows. An
// empty cell is NaN, NULL or "". A list of them ends with a NULL name.
typedef struct flatgrad_column {
  const char* name;
  size_t rows;
  const double* numbers;
  const char* const* texts;
} flatgrad_column;

// A list of them ends with a NULL name, and NULL is an empty list:
//   flatgrad_option options[] = {FLATGRAD_INT("epochs", 3), FLATGRAD_FLOAT("lr", 0.1), {0}};
typedef struct flatgrad_option {
  const char* name;
  int kind;
  int64_t integer;  // Also a bool, and the length of a list of numbers or strings.
  double number;
  const void* pointer;
} flatgrad_option;

// clang-format off
#define FLATGRAD_BOOL(name, flag) {name, FLATGRAD_KIND_BOOL, flag, 0, NULL}
#define FLATGRAD_INT(name, integer) {name, FLATGRAD_KIND_INT, integer, 0, NULL}
#define FLATGRAD_FLOAT(name, number) {name, FLATGRAD_KIND_FLOAT, 0, number, NULL}
#define FLATGRAD_STRING(name, text) {name, FLATGRAD_KIND_STRING, 0, 0, text}
#define FLATGRAD_INTS(name, int64s, count) {name, FLATGRAD_KIND_INTS, count, 0, int64s}
#define FLATGRAD_FLOATS(name, doubles, count) {name, FLATGRAD_KIND_FLOATS, count, 0, doubles}
#define FLATGRAD_STRINGS(name, texts, count) {name, FLATGRAD_KIND_STRINGS, count, 0, texts}
#define FLATGRAD_ARRAYS(name, list) {name, FLATGRAD_KIND_ARRAYS, 0, 0, list}
#define FLATGRAD_COLUMNS(name, list) {name, FLATGRAD_KIND_COLUMNS, 0, 0, list}
#define FLATGRAD_CANCEL(cancellation) {"cancel", FLATGRAD_KIND_CANCELLATION, 0, 0, cancellation}
#define FLATGRAD_BATCHES(name, batches) {name, FLATGRAD_KIND_BATCHES, 0, 0, batches}
// clang-format on

typedef struct flatgrad_cancellation flatgrad_cancellation;

FLATGRAD_API flatgrad_error* flatgrad_cancellation_new(flatgrad_cancellation** cancellation);
// Stops the calls that have it as an option. Safe from any thread, and from a signal handler.
FLATGRAD_API void flatgrad_cancel(const flatgrad_cancellation* cancellation);
FLATGRAD_API void flatgrad_cancellation_free(flatgrad_cancellation* cancellation);

// ---- Models. See flatgrad/model.h for what each call does.

typedef struct flatgrad_model flatgrad_model;

FLATGRAD_API flatgrad_error* flatgrad_load(const char* path, const flatgrad_option* options,
                                           flatgrad_model** model);
FLATGRAD_API flatgrad_error* flatgrad_load_from_memory(const void* data, size_t bytes,
                                                       const flatgrad_option* options,
                                                       flatgrad_model** model);
FLATGRAD_API flatgrad_error* flatgrad_save(const flatgrad_model* model, const char* path,
                                           const flatgrad_option* options);
FLATGRAD_API flatgrad_error* flatgrad_save_to_memory(const flatgrad_model* model,
                                                     flatgrad_bytes** bytes);
FLATGRAD_API void flatgrad_model_free(flatgrad_model* model);

// Lists that last as long as the model. An input's tensor has no data, and holds what is declared:
// -1 for any size, an ndim of -1 for any shape, and 0 bits for any dtype. The names end with NULL.
FLATGRAD_API const flatgrad_array* flatgrad_inputs(const flatgrad_model* model);
FLATGRAD_API const char* const* flatgrad_outputs(const flatgrad_model* model);
// Copies, since a model never changes.
FLATGRAD_API flatgrad_error* flatgrad_parameters(const flatgrad_model* model,
                                                 flatgrad_results** results);

typedef struct flatgrad_warnings flatgrad_warnings;

// Takes the warnings of the call that made the model, and of the calls on it since the last time.
FLATGRAD_API flatgrad_error* flatgrad_take_warnings(const flatgrad_model* model,
                                                    flatgrad_warnings** warnings);
// They last as long as the handle, and end with NULL.
FLATGRAD_API const char* const* flatgrad_warnings_list(const flatgrad_warnings* warnings);
FLATGRAD_API void flatgrad_warnings_free(flatgrad_warnings* warnings);

// `results` may be NULL, if the option "into" has a buffer for all that is wanted.
FLATGRAD_API flatgrad_error* flatgrad_run(const flatgrad_model* model, const flatgrad_array* inputs,
                                          const flatgrad_option* options,
                                          flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_grad(const flatgrad_model* model,
                                           const flatgrad_array* inputs,
                                           const flatgrad_option* options,
                                           flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_jvp(const flatgrad_model* model, const flatgrad_array* inputs,
                                          const flatgrad_array* tangents,
                                          const flatgrad_option* options,
                                          flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_hvp(const flatgrad_model* model, const flatgrad_array* inputs,
                                          const flatgrad_array* tangents,
                                          const flatgrad_option* options,
                                          flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_jacobian(const flatgrad_model* model,
                                               const flatgrad_array* inputs,
                                               const flatgrad_option* options,
                                               flatgrad_results** results);
FLATGRAD_API flatgrad_error* flatgrad_hessian(const flatgrad_model* model,
                                              const flatgrad_array* inputs,
                                              const flatgrad_option* options,
                                              flatgrad_results** results);

// Each of these gives a further model, and either one may be freed first.
FLATGRAD_API flatgrad_error* flatgrad_with_gradients(const flatgrad_model* model,
                                                     const flatgrad_option* options,
                                                     flatgrad_model** result);
FLATGRAD_API flatgrad_error* flatgrad_with_weights(const flatgrad_model* model,
                                                   const flatgrad_array* weights,
                                                   flatgrad_model** result);
FLATGRAD_API flatgrad_error* flatgrad_with_weights_file(const flatgrad_model* model,
                                                        const char* path, flatgrad_model** result);
FLATGRAD_API flatgrad_error* flatgrad_with_loss(const flatgrad_model* model, const char* kind,
                                                const flatgrad_option* options,
                                                flatgrad_model** result);
FLATGRAD_API flatgrad_error* flatgrad_with_function(const flatgrad_model* model, const char* name,
                                                    const flatgrad_model* body,
                                                    flatgrad_model** result);

// ---- Training. See flatgrad/training.h.

typedef struct flatgrad_progress {
  int epoch_done;
  int64_t epoch;
  int64_t step;
  int64_t samples;
  double loss;
  double lr;
  double seconds;
  double validation_loss;  // NaN if there is none.
  double accuracy;         // Likewise.
  double step_loss;
  int64_t epochs;
  double part;                      // NaN if it is unknown.
  const char* const* metric_names;  // Ends with NULL. It is empty unless there are several losses.
  const double* metrics;            // One for each of those.
} flatgrad_progress;

// For a callback, with the very pointer that it got: a model with a copy of the present weights.
FLATGRAD_API flatgrad_error* flatgrad_progress_model(const flatgrad_progress* progress,
                                                     flatgrad_model** model);

// For FLATGRAD_BATCHES. See Batches in flatgrad/options.h.
typedef struct flatgrad_batches {
  // Sets `*batch`, or leaves it NULL if the epoch has no more. Returns NULL, or an error's message.
  // Both must last until its next call.
  const char* (*at)(int64_t epoch, int64_t index, const flatgrad_array** batch, void* user_data);
  void* user_data;
  int64_t count;
} flatgrad_batches;

// A step that was not finite, for flatgrad_check.
typedef struct flatgrad_failed_step {
  const flatgrad_model* model;
  const flatgrad_array* batch;
} flatgrad_failed_step;

// That of an error of flatgrad_train or flatgrad_trainer_step, or NULL. It lasts as long as the
// error.
FLATGRAD_API const flatgrad_failed_step* flatgrad_error_failed_step(const flatgrad_error* error);

// Called after each step and each epoch. It returns 0 to stop the run, which is no error.
typedef int (*flatgrad_train_callback)(const flatgrad_progress* progress, void* user_data);

typedef struct flatgrad_train_result {
  const flatgrad_model* model;  // It lasts as long as the result.
  int64_t best_epoch;           // 0 without validation.
  int stopped;                  // By the callback, a cancellation or a failure.
  const char* const* warnings;  // They end with NULL.
  const char* settings;         // The optimizer, rate and batch that were used, in words.
  const char* failure;          // What cut the run short after it had trained, or NULL.
  const flatgrad_failed_step* failed_step;  // If that was a step that was not finite, or NULL.
} flatgrad_train_result;

// `callback` may be NULL.
FLATGRAD_API flatgrad_error* flatgrad_train(const flatgrad_model* model, const flatgrad_array* data,
                                            const flatgrad_option* options,
                                            flatgrad_train_callback callback, void* user_data,
                                            flatgrad_train_result** result);
// The same with no model, for the table in the option "data".
FLATGRAD_API flatgrad_error* flatgrad_train_perceptron(const flatgrad_option* options,
                                                       flatgrad_train_callback callback,
                                                       void* user_data,
                                                       flatgrad_train_result** result);
FLATGRAD_API void flatgrad_train_result_free(flatgrad_train_result* result);
// If flatgrad_train took some steps before it gave `error`, the model as they left it, and
// otherwise NULL. It lasts as long as the error.
FLATGRAD_API const flatgrad_model* flatgrad_error_unfinished(const flatgrad_error* error);

typedef struct flatgrad_trainer flatgrad_trainer;

FLATGRAD_API flatgrad_error* flatgrad_trainer_new(const flatgrad_model* model,
                                                  const flatgrad_option* options,
                                                  flatgrad_trainer** trainer);
FLATGRAD_API flatgrad_error* flatgrad_trainer_new_from_memory(const flatgrad_model* model,
                                                              const void* checkpoint, size_t bytes,
                                                              const flatgrad_option* options,
                                                              flatgrad_trainer** trainer);
FLATGRAD_API flatgrad_error* flatgrad_trainer_step(flatgrad_trainer* trainer,
                                                   const flatgrad_array* batch,
                                                   const flatgrad_option* options,
                                                   double* loss_or_null);
FLATGRAD_API flatgrad_error* flatgrad_trainer_apply_gradients(flatgrad_trainer* trainer,
                                                              const flatgrad_array* gradients,
                                                              const flatgrad_option* options);
FLATGRAD_API flatgrad_error* flatgrad_trainer_end_epoch(flatgrad_trainer* trainer,
                                                        const double* validation_loss_or_null);
// These three give 0 for NULL.
FLATGRAD_API int64_t flatgrad_trainer_steps(const flatgrad_trainer* trainer);
FLATGRAD_API int64_t flatgrad_trainer_epochs(const flatgrad_trainer* trainer);
FLATGRAD_API double flatgrad_trainer_lr(const flatgrad_trainer* trainer);
FLATGRAD_API flatgrad_error* flatgrad_trainer_save(const flatgrad_trainer* trainer,
                                                   const char* path);
FLATGRAD_API flatgrad_error* flatgrad_trainer_save_to_memory(const flatgrad_trainer* trainer,
                                                             flatgrad_bytes** bytes);
FLATGRAD_API flatgrad_error* flatgrad_trainer_model(const flatgrad_trainer* trainer,
                                                    flatgrad_model** model);
FLATGRAD_API flatgrad_error* flatgrad_trainer_take_warnings(flatgrad_trainer* trainer,
                                                            flatgrad_warnings** warnings);
FLATGRAD_API void flatgrad_trainer_free(flatgrad_trainer* trainer);

// ---- The gradient debugger. See flatgrad/check.h.

typedef struct flatgrad_report flatgrad_report;

typedef struct flatgrad_finding {
  const char* kind;
  const char* node;
  const char* op;
  int input;  // -1 if it is about none.
  const char* pattern;
  const char* message;
  const char* source;  // "FILE:LINE". This and the next two are "" where the model does not say.
  const char* module;
  const char* code;
} flatgrad_finding;

FLATGRAD_API flatgrad_error* flatgrad_check(const flatgrad_model* model,
                                            const flatgrad_array* inputs,
                                            const flatgrad_option* options,
                                            flatgrad_report** report);
// These last as long as the report. An index past the last one gives NULL.
FLATGRAD_API const flatgrad_finding* flatgrad_report_fault(const flatgrad_report* report,
                                                           size_t index);
FLATGRAD_API const flatgrad_finding* flatgrad_report_warning(const flatgrad_report* report,
                                                             size_t index);
FLATGRAD_API const char* flatgrad_report_text(const flatgrad_report* report);
FLATGRAD_API const char* flatgrad_report_json(const flatgrad_report* report);
FLATGRAD_API void flatgrad_report_free(flatgrad_report* report);

// ---- Answers for tables and pictures. See flatgrad/predict.h.

typedef struct flatgrad_predictions flatgrad_predictions;

typedef struct flatgrad_answer {
  const char* file;
  const char* label;
  double probability;
  const double* numbers;
  size_t number_count;
  const char* const* ids;  // One for each of the id columns, and then NULL.
} flatgrad_answer;

// `paths` end with NULL.
FLATGRAD_API flatgrad_error* flatgrad_predict(const flatgrad_model* model, const char* const* paths,
                                              const flatgrad_option* options,
                                              flatgrad_predictions** predictions);
FLATGRAD_API flatgrad_error* flatgrad_predict_columns(const flatgrad_model* model,
                                                      const flatgrad_column* columns,
                                                      const flatgrad_option* options,
                                                      flatgrad_predictions** predictions);
// These last as long as the predictions. An index past the last answer gives NULL.
FLATGRAD_API const flatgrad_answer* flatgrad_predictions_answer(
    const flatgrad_predictions* predictions, size_t index);
FLATGRAD_API const flatgrad_results* flatgrad_predictions_outputs(
    const flatgrad_predictions* predictions);
// These lists end with NULL.
FLATGRAD_API const char* const* flatgrad_predictions_id_columns(
    const flatgrad_predictions* predictions);
FLATGRAD_API const char* const* flatgrad_predictions_targets(
    const flatgrad_predictions* predictions);
FLATGRAD_API const char* const* flatgrad_predictions_classes(
    const flatgrad_predictions* predictions);
FLATGRAD_API const char* const* flatgrad_predictions_warnings(
    const flatgrad_predictions* predictions);
FLATGRAD_API void flatgrad_predictions_free(flatgrad_predictions* predictions);

// ---- What predictions depend on. See flatgrad/explain.h.

typedef struct flatgrad_explanation flatgrad_explanation;

typedef struct flatgrad_explained {
  const char* file;
  const char* const* ids;  // They end with NULL.
  int64_t target_class;
  const char* label;
  double score;
  double baseline_score;
  int64_t steps;
  // The columns and then the tokens, in their own order, each with its weight.
  size_t part_count;
  const char* const* parts;
  const double* weights;
} flatgrad_explained;

FLATGRAD_API flatgrad_error* flatgrad_explain(const flatgrad_model* model,
                                              const flatgrad_array* inputs,
                                              const flatgrad_option* options,
                                              flatgrad_explanation** explanation);
// `paths` end with NULL.
FLATGRAD_API flatgrad_error* flatgrad_explain_files(const flatgrad_model* model,
                                                    const char* const* paths,
                                                    const flatgrad_option* options,
                                                    flatgrad_explanation** explanation);
FLATGRAD_API flatgrad_error* flatgrad_explain_columns(const flatgrad_model* model,
                                                      const flatgrad_column* columns,
                                                      const flatgrad_option* options,
                                                      flatgrad_explanation** explanation);
// These last as long as the explanation. An index past the last sample gives NULL.
FLATGRAD_API const flatgrad_explained* flatgrad_explanation_sample(
    const flatgrad_explanation* explanation, size_t index);
FLATGRAD_API const flatgrad_results* flatgrad_explanation_maps(
    const flatgrad_explanation* explanation);
FLATGRAD_API const char* flatgrad_explanation_method(const flatgrad_explanation* explanation);
FLATGRAD_API const char* flatgrad_explanation_text(const flatgrad_explanation* explanation);
// The list ends with NULL.
FLATGRAD_API const char* const* flatgrad_explanation_warnings(
    const flatgrad_explanation* explanation);
FLATGRAD_API void flatgrad_explanation_free(flatgrad_explanation* explanation);

// ---- How well a model does. See flatgrad/evaluate.h.

typedef struct flatgrad_scorecard {
  int64_t samples;
  double loss;
  double accuracy;  // NaN unless the model is a classifier.
  size_t class_count;
  const char* const* classes;  // They end with NULL, as the warnings do.
  const int64_t* confusion;    // At [true * class_count + predicted]; or NULL.
  const char* text;
  const char* json;
  const char* const* warnings;
  double perplexity;  // NaN unless the loss is that of the next tokens.
} flatgrad_scorecard;

typedef struct flatgrad_errors {
  const char* target;
  double mae;
  double rmse;
  double max_error;
  double r2;
} flatgrad_errors;

FLATGRAD_API flatgrad_error* flatgrad_evaluate(const flatgrad_model* model,
                                               const flatgrad_array* data,
                                               const flatgrad_option* options,
                                               flatgrad_scorecard** scorecard);
// Of a regression's targets. They last as long as the scorecard; an index past the last gives NULL.
FLATGRAD_API const flatgrad_errors* flatgrad_scorecard_errors(const flatgrad_scorecard* scorecard,
                                                              size_t index);
FLATGRAD_API void flatgrad_scorecard_free(flatgrad_scorecard* scorecard);

// ---- Text from a language model. See flatgrad/generate.h.

// A list of them ends with one whose role is NULL.
typedef struct flatgrad_message {
  const char* role;
  const char* content;
} flatgrad_message;

typedef struct flatgrad_generation {
  const char* text;
  size_t text_size;  // In bytes, since a model may write a NUL too.
  const int64_t* tokens;
  size_t token_count;
  const char* end;
  int64_t prompt_tokens;
  int64_t seed;
  double planning_seconds;
  double prompt_seconds;
  double tokens_per_second;
  const char* json;
  const char* const* warnings;
} flatgrad_generation;

// Gets each token's text, which ends with a NUL and lasts for the call. It returns 0 to stop.
typedef int (*flatgrad_text_callback)(const char* text, size_t size, void* user_data);

// `callback` may be NULL.
FLATGRAD_API flatgrad_error* flatgrad_generate(const flatgrad_model* model, const char* prompt,
                                               const flatgrad_option* options,
                                               flatgrad_text_callback callback, void* user_data,
                                               flatgrad_generation** generation);
FLATGRAD_API flatgrad_error* flatgrad_chat(const flatgrad_model* model,
                                           const flatgrad_message* messages,
                                           const flatgrad_option* options,
                                           flatgrad_text_callback callback, void* user_data,
                                           flatgrad_generation** generation);
FLATGRAD_API void flatgrad_generation_free(flatgrad_generation* generation);

// ---- Custom ops. See flatgrad/custom_op.h and docs/custom-ops.md.

// Nothing in it outlives the call.
typedef struct flatgrad_op_call {
  void* user_data;
  const DLTensor* inputs;
  DLTensor* outputs;
  const flatgrad_option* attributes;  // In the order and the kinds of the op's own.
} flatgrad_op_call;

// Returns NULL, or a message that lasts until this thread's next call.
typedef const char* (*flatgrad_op_function)(const flatgrad_op_call* call);

// The library copies all of it. Fields that a later version appends count as zeros.
typedef struct flatgrad_op {
  size_t struct_size;  // sizeof(flatgrad_op)
  const char* name;
  int inputs;
  int outputs;
  int float64;                        // Whether the kernels take it, beside float32.
  const flatgrad_option* attributes;  // With their defaults.
  // Optional. It gets no data, and corrects each output's dtype, ndim and shape, which start as the
  // first input's. A shape has room for FLATGRAD_MAX_RANK sizes.
  flatgrad_op_function infer;
  flatgrad_op_function forward;
  flatgrad_op_function backward;  // Optional.
  void* user_data;                // It must outlive every model with this op.
} flatgrad_op;

FLATGRAD_API flatgrad_error* flatgrad_with_op(const flatgrad_model* model, const flatgrad_op* op,
                                              flatgrad_model** result);
FLATGRAD_API flatgrad_error* flatgrad_with_plugin(const flatgrad_model* model, const char* path,
                                                  flatgrad_model** result);

// A plugin defines this, and need not link to the library. It gives each op, and then NULL.
FLATGRAD_API const flatgrad_op* flatgrad_plugin_op(size_t index);

// ---- Building a model. See flatgrad/builder.h. Lists of names end with NULL.

typedef struct flatgrad_builder flatgrad_builder;

FLATGRAD_API flatgrad_error* flatgrad_builder_new(flatgrad_builder** builder);
FLATGRAD_API flatgrad_error* flatgrad_builder_from(const flatgrad_model* model,
                                                   flatgrad_builder** builder);
// These leave their errors for flatgrad_builder_build. Of a `type`, the data is not looked at.
FLATGRAD_API void flatgrad_builder_input(flatgrad_builder* builder, const char* name,
                                         const DLTensor* type_or_null);
FLATGRAD_API void flatgrad_builder_constant(flatgrad_builder* builder, const char* name,
                                            const DLTensor* values);
FLATGRAD_API void flatgrad_builder_parameter(flatgrad_builder* builder, const char* name,
                                             const DLTensor* values);
FLATGRAD_API void flatgrad_builder_new_parameter(flatgrad_builder* builder, const char* name,
                                                 const DLTensor* type, const char* initializer);
FLATGRAD_API void flatgrad_builder_node(flatgrad_builder* builder, const char* op,
                                        const char* const* inputs, const char* const* outputs,
                                        const flatgrad_option* attributes);
// Of the nodes that are added from now on. Any part may be NULL.
FLATGRAD_API void flatgrad_builder_origin(flatgrad_builder* builder, const char* source,
                                          const char* module, const char* code);
FLATGRAD_API void flatgrad_builder_gradient(flatgrad_builder* builder, const char* name,
                                            const char* value, const char* wrt);
FLATGRAD_API void flatgrad_builder_output(flatgrad_builder* builder, const char* name);
FLATGRAD_API void flatgrad_builder_loss(flatgrad_builder* builder, const char* name);
FLATGRAD_API flatgrad_error* flatgrad_builder_build(const flatgrad_builder* builder,
                                                    const flatgrad_option* options,
                                                    flatgrad_model** model);
FLATGRAD_API void flatgrad_builder_free(flatgrad_builder* builder);

#ifdef __cplusplus
}
#endif
// NOLINTEND(readability-identifier-naming, modernize-use-nullptr)
