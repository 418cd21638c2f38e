// What the opaque handles of c_api.h are, and how a C function reports. Internal.
#pragma once

#include <memory>
#include <vector>

#include "api/cpp/boundary.h"
#include "api/cpp/c_types.h"
#include "api/cpp/dlpack.h"
#include "flatgrad/flatgrad.h"

namespace flatgrad::c {

// A list that ends with NULL, and points into `strings`.
std::vector<const char*> ListOf(const std::vector<std::string>& strings);

}  // namespace flatgrad::c

// NOLINTBEGIN(readability-identifier-naming)
struct flatgrad_error {
  absl::StatusCode code;
  std::string message;
  std::shared_ptr<const flatgrad_model> unfinished;
  std::shared_ptr<const flatgrad_failed_step> failed_step;
};

// The lists point into the members before them, so a handle is never copied.
struct flatgrad_results {
  // A DLTensor cannot say that it is read-only, so such arrays are copied.
  explicit flatgrad_results(flatgrad::Arrays results);

  const flatgrad::Arrays arrays;
  std::vector<DLTensor> tensors;
  std::vector<flatgrad_array> list;
};

struct flatgrad_warnings {
  explicit flatgrad_warnings(std::vector<std::string> taken) : texts(std::move(taken)) {}

  const std::vector<std::string> texts;
  const std::vector<const char*> list = flatgrad::c::ListOf(texts);
};

struct flatgrad_model {
  explicit flatgrad_model(const flatgrad::Model& wrapped);

  const flatgrad::Model model;
  const std::vector<flatgrad::InputInfo> inputs = model.inputs();
  const std::vector<std::string> outputs = model.outputs();
  std::vector<DLTensor> input_types;
  std::vector<flatgrad_array> input_list;
  const std::vector<const char*> output_list = flatgrad::c::ListOf(outputs);
};
// NOLINTEND(readability-identifier-naming)

namespace flatgrad::c {

// What a flatgrad_bytes points into.
struct OwnedBytes : flatgrad_bytes {
  explicit OwnedBytes(std::string taken) : flatgrad_bytes{}, bytes(std::move(taken)) {
    data = bytes.data();
    size = bytes.size();
  }

  const std::string bytes;
};

// Null if `work` went well. Otherwise the error gets any model that it has left in `unfinished`.
flatgrad_error* Attempt(absl::FunctionRef<void()> work,
                        const std::optional<Model>& unfinished = std::nullopt);

// Sets `*result` to the new handle that `work` returns, or else to null.
template <typename Handle, typename Work>
flatgrad_error* Give(Handle** result, const Work& work,
                     const std::optional<Model>& unfinished = std::nullopt) {
  const auto give = [&] {
    *api::NonNull(result, "the place for the result") = nullptr;
    *result = work();
  };
  return Attempt(give, unfinished);
}

// The same for work that returns a StatusOr of what the handle holds.
template <typename Handle, typename Work>
flatgrad_error* Produce(Handle** result, const Work& work) {
  return Give(result, [&] { return new Handle(OrRefuse(work())); });
}

// Of a list that ends with NULL.
inline std::vector<std::string> StringsOf(const char* const* list) {
  std::vector<std::string> strings;
  for (; list != nullptr && *list != nullptr; ++list) strings.emplace_back(*list);
  return strings;
}

inline const Model& ModelOf(const flatgrad_model* handle) {
  return api::NonNull(handle, "the model")->model;
}

}  // namespace flatgrad::c

// For the C functions, which alone include this, and stand in no namespace.
using flatgrad::OrRefuse;
using flatgrad::api::FromC;
using flatgrad::api::NonNull;
using flatgrad::c::Attempt;
using flatgrad::c::Give;
using flatgrad::c::ModelOf;
using flatgrad::c::Produce;
