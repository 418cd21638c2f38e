// Models in C.
#include "api/c/handles.h"

using flatgrad::Model;

namespace {

template <typename Method, typename... Lists>
flatgrad_error* Call(Method method, const flatgrad_model* model, const flatgrad_option* options,
                     flatgrad_results** results, Lists... lists) {
  return Attempt([&] {
    if (results != nullptr) *results = nullptr;
    const flatgrad::Options given = FromC(options);
    flatgrad::Require(results != nullptr || given.contains("into"),
                      "the place for the results is a null pointer, and there is no \"into\".");
    flatgrad::Arrays arrays = OrRefuse((ModelOf(model).*method)(FromC(lists)..., given));
    if (results != nullptr) *results = new flatgrad_results(std::move(arrays));
  });
}

}  // namespace

flatgrad_model::flatgrad_model(const Model& wrapped) : model(wrapped) {
  input_types.reserve(inputs.size());
  for (const flatgrad::InputInfo& input : inputs) {
    DLTensor& type = input_types.emplace_back(DLTensor{.device = {kDLCPU, 0}, .ndim = -1});
    if (input.dtype) type.dtype = flatgrad::api::ToDLPack(*input.dtype);
    if (input.shape) {
      type.ndim = static_cast<int>(input.shape->size());
      type.shape = const_cast<int64_t*>(input.shape->data());
    }
    input_list.push_back({input.name.c_str(), &type, 0});
  }
  input_list.push_back({});
}

flatgrad_error* flatgrad_load(const char* path, const flatgrad_option* options,
                              flatgrad_model** model) {
  return Produce(model, [&] { return Model::Load(NonNull(path, "the path"), FromC(options)); });
}

flatgrad_error* flatgrad_load_from_memory(const void* data, size_t bytes,
                                          const flatgrad_option* options, flatgrad_model** model) {
  return Produce(model, [&] {
    return Model::LoadFromMemory({static_cast<const char*>(data), data ? bytes : 0},
                                 FromC(options));
  });
}

flatgrad_error* flatgrad_save(const flatgrad_model* model, const char* path,
                              const flatgrad_option* options) {
  return Attempt([&] { OrRefuse(ModelOf(model).Save(NonNull(path, "the path"), FromC(options))); });
}

flatgrad_error* flatgrad_save_to_memory(const flatgrad_model* model, flatgrad_bytes** bytes) {
  return Give(bytes,
              [&] { return new flatgrad::c::OwnedBytes(OrRefuse(ModelOf(model).SaveToMemory())); });
}

void flatgrad_bytes_free(flatgrad_bytes* bytes) {
  delete static_cast<flatgrad::c::OwnedBytes*>(bytes);
}

void flatgrad_model_free(flatgrad_model* model) { delete model; }

const flatgrad_array* flatgrad_inputs(const flatgrad_model* model) {
  return model == nullptr ? nullptr : model->input_list.data();
}

const char* const* flatgrad_outputs(const flatgrad_model* model) {
  return model == nullptr ? nullptr : model->output_list.data();
}

flatgrad_error* flatgrad_parameters(const flatgrad_model* model, flatgrad_results** results) {
  return Give(results, [&] { return new flatgrad_results(ModelOf(model).parameters()); });
}

flatgrad_error* flatgrad_take_warnings(const flatgrad_model* model, flatgrad_warnings** warnings) {
  return Give(warnings, [&] { return new flatgrad_warnings(ModelOf(model).TakeWarnings()); });
}

flatgrad_error* flatgrad_run(const flatgrad_model* model, const flatgrad_array* inputs,
                             const flatgrad_option* options, flatgrad_results** results) {
  return Call(&Model::Run, model, options, results, inputs);
}

flatgrad_error* flatgrad_grad(const flatgrad_model* model, const flatgrad_array* inputs,
                              const flatgrad_option* options, flatgrad_results** results) {
  return Call(&Model::Grad, model, options, results, inputs);
}

flatgrad_error* flatgrad_jvp(const flatgrad_model* model, const flatgrad_array* inputs,
                             const flatgrad_array* tangents, const flatgrad_option* options,
                             flatgrad_results** results) {
  return Call(&Model::Jvp, model, options, results, inputs, tangents);
}

flatgrad_error* flatgrad_hvp(const flatgrad_model* model, const flatgrad_array* inputs,
                             const flatgrad_array* tangents, const flatgrad_option* options,
                             flatgrad_results** results) {
  return Call(&Model::Hvp, model, options, results, inputs, tangents);
}

flatgrad_error* flatgrad_jacobian(const flatgrad_model* model, const flatgrad_array* inputs,
                                  const flatgrad_option* options, flatgrad_results** results) {
  return Call(&Model::Jacobian, model, options, results, inputs);
}

flatgrad_error* flatgrad_hessian(const flatgrad_model* model, const flatgrad_array* inputs,
                                 const flatgrad_option* options, flatgrad_results** results) {
  return Call(&Model::Hessian, model, options, results, inputs);
}

flatgrad_error* flatgrad_with_gradients(const flatgrad_model* model, const flatgrad_option* options,
                                        flatgrad_model** result) {
  return Produce(result, [&] { return ModelOf(model).WithGradients(FromC(options)); });
}

flatgrad_error* flatgrad_with_weights(const flatgrad_model* model, const flatgrad_array* weights,
                                      flatgrad_model** result) {
  return Produce(result, [&] { return ModelOf(model).WithWeights(FromC(weights)); });
}

flatgrad_error* flatgrad_with_weights_file(const flatgrad_model* model, const char* path,
                                           flatgrad_model** result) {
  return Produce(result, [&] { return ModelOf(model).WithWeightsFile(NonNull(path, "the path")); });
}

flatgrad_error* flatgrad_with_loss(const flatgrad_model* model, const char* kind,
                                   const flatgrad_option* options, flatgrad_model** result) {
  return Produce(result, [&] {
    return ModelOf(model).WithLoss(NonNull(kind, "the kind of loss"), FromC(options));
  });
}

flatgrad_error* flatgrad_with_function(const flatgrad_model* model, const char* name,
                                       const flatgrad_model* body, flatgrad_model** result) {
  return Produce(result, [&] {
    return ModelOf(model).WithFunction(NonNull(name, "the function's name"), ModelOf(body));
  });
}

flatgrad_error* flatgrad_with_op(const flatgrad_model* model, const flatgrad_op* op,
                                 flatgrad_model** result) {
  return Produce(result, [&] { return ModelOf(model).WithOp(FromC(*NonNull(op, "the op"))); });
}

flatgrad_error* flatgrad_with_plugin(const flatgrad_model* model, const char* path,
                                     flatgrad_model** result) {
  return Produce(result, [&] { return ModelOf(model).WithPlugin(NonNull(path, "the path")); });
}
