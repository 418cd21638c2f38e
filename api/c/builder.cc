// The model builder in C.
#include "api/c/handles.h"

using flatgrad::Builder;
using flatgrad::c::StringsOf;

// NOLINTNEXTLINE(readability-identifier-naming)
struct flatgrad_builder {
  Builder builder;
  absl::Status status;  // The first argument that could not be read.
};

namespace {

void Add(flatgrad_builder* handle, const char* name, absl::FunctionRef<void(Builder&)> work) {
  if (handle == nullptr) return;  // flatgrad_builder_build says so.
  handle->status.Update(flatgrad::api::Entry([&] {
    NonNull(name, "a name");
    const absl::Status status = flatgrad::Guarded([&] { work(handle->builder); });
    OrRefuse(flatgrad::Within(flatgrad::Quoted(name), status));
  }));
}

}  // namespace

flatgrad_error* flatgrad_builder_new(flatgrad_builder** builder) {
  return Give(builder, [] { return new flatgrad_builder; });
}

flatgrad_error* flatgrad_builder_from(const flatgrad_model* model, flatgrad_builder** builder) {
  return Give(builder, [&] { return new flatgrad_builder{Builder(ModelOf(model))}; });
}

void flatgrad_builder_input(flatgrad_builder* builder, const char* name,
                            const DLTensor* type_or_null) {
  Add(builder, name, [&](Builder& model) {
    if (type_or_null == nullptr) return model.Input(name);
    const flatgrad::ArrayType type = flatgrad::api::TypeOf(*type_or_null);
    return model.Input(name, type.dtype, type.shape);
  });
}

void flatgrad_builder_constant(flatgrad_builder* builder, const char* name,
                               const DLTensor* values) {
  Add(builder, name, [&](Builder& model) {
    model.Constant(name, flatgrad::api::FromDLPack(*NonNull(values, "its tensor")));
  });
}

void flatgrad_builder_parameter(flatgrad_builder* builder, const char* name,
                                const DLTensor* values) {
  Add(builder, name, [&](Builder& model) {
    model.Parameter(name, flatgrad::api::FromDLPack(*NonNull(values, "its tensor")));
  });
}

void flatgrad_builder_new_parameter(flatgrad_builder* builder, const char* name,
                                    const DLTensor* type, const char* initializer) {
  Add(builder, name, [&](Builder& model) {
    const auto [dtype, shape] = flatgrad::api::TypeOf(*NonNull(type, "its type"));
    model.NewParameter(name, dtype, shape, NonNull(initializer, "its initializer"));
  });
}

void flatgrad_builder_node(flatgrad_builder* builder, const char* op, const char* const* inputs,
                           const char* const* outputs, const flatgrad_option* attributes) {
  Add(builder, op, [&](Builder& model) {
    model.Node(op, StringsOf(inputs), StringsOf(outputs), FromC(attributes));
  });
}

void flatgrad_builder_origin(flatgrad_builder* builder, const char* source, const char* module,
                             const char* code) {
  const auto text = [](const char* part) { return part == nullptr ? "" : part; };
  Add(builder, text(source),
      [&](Builder& model) { model.SetOrigin(text(source), text(module), text(code)); });
}

void flatgrad_builder_gradient(flatgrad_builder* builder, const char* name, const char* value,
                               const char* wrt) {
  Add(builder, name, [&](Builder& model) {
    model.Gradient(NonNull(value, "its value"), NonNull(wrt, "what it is for"), name);
  });
}

void flatgrad_builder_output(flatgrad_builder* builder, const char* name) {
  Add(builder, name, [&](Builder& model) { model.Output(name); });
}

void flatgrad_builder_loss(flatgrad_builder* builder, const char* name) {
  Add(builder, name, [&](Builder& model) { model.Loss(name); });
}

flatgrad_error* flatgrad_builder_build(const flatgrad_builder* builder,
                                       const flatgrad_option* options, flatgrad_model** model) {
  return Produce(model, [&] {
    OrRefuse(NonNull(builder, "the builder")->status);
    return builder->builder.Build(FromC(options));
  });
}

void flatgrad_builder_free(flatgrad_builder* builder) { delete builder; }
