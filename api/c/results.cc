// Errors, warnings, results and cancellations in C.
#include <algorithm>

#include "api/c/handles.h"

using flatgrad::api::ToDLPack;

namespace {

// For when there is no memory left to describe an error. Its message fits in the string itself.
const flatgrad_error kOutOfMemory{absl::StatusCode::kResourceExhausted, "out of memory"};

struct Export {
  flatgrad::Array array;
  flatgrad::Ints strides = flatgrad::DenseStrides(array.shape());
  DLManagedTensor managed = {ToDLPack(array)};
};

flatgrad::Arrays Writable(flatgrad::Arrays arrays) {
  for (auto& [name, array] : arrays) {
    if (array.mutable_data() == array.data()) continue;
    array =
        flatgrad::api::WritableArray(flatgrad::api::BorrowedBuffer(array, "array", name).Clone());
  }
  return arrays;
}

}  // namespace

flatgrad_error* flatgrad::c::Attempt(absl::FunctionRef<void()> work,
                                     const std::optional<Model>& unfinished) {
  const absl::Status status = api::Entry(work);
  if (status.ok()) return nullptr;
  return Guarded([&] {
           return new flatgrad_error{
               status.code(), std::string(status.message()),
               unfinished ? std::make_shared<flatgrad_model>(*unfinished) : nullptr};
         })
      .value_or(const_cast<flatgrad_error*>(&kOutOfMemory));
}

std::vector<const char*> flatgrad::c::ListOf(const std::vector<std::string>& strings) {
  std::vector<const char*> list(strings.size() + 1);
  std::ranges::transform(strings, list.begin(),
                         [](const std::string& text) { return text.c_str(); });
  return list;
}

flatgrad_results::flatgrad_results(flatgrad::Arrays results)
    : arrays(Writable(std::move(results))) {
  tensors.reserve(arrays.size());
  list.reserve(arrays.size() + 1);
  for (const auto& [name, array] : arrays) {
    list.push_back({name.c_str(), &tensors.emplace_back(ToDLPack(array)), array.bytes()});
  }
  list.push_back({});
}

const char* flatgrad_version() { return FLATGRAD_VERSION; }

int flatgrad_error_code(const flatgrad_error* error) {
  return error == nullptr ? 0 : static_cast<int>(error->code);
}

const char* flatgrad_error_message(const flatgrad_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

const flatgrad_model* flatgrad_error_unfinished(const flatgrad_error* error) {
  return error == nullptr ? nullptr : error->unfinished.get();
}

void flatgrad_error_free(flatgrad_error* error) {
  if (error != &kOutOfMemory) delete error;
}

const flatgrad_array* flatgrad_results_list(const flatgrad_results* results) {
  return results == nullptr ? nullptr : results->list.data();
}

const DLTensor* flatgrad_results_find(const flatgrad_results* results, const char* name) {
  if (results == nullptr || name == nullptr) return nullptr;
  // The list ends with a null tensor.
  return results->list[std::distance(results->arrays.begin(), results->arrays.find(name))].tensor;
}

flatgrad_error* flatgrad_results_export(const flatgrad_results* results, const char* name,
                                        DLManagedTensor** tensor) {
  return Attempt([&] {
    *NonNull(tensor, "the place for the tensor") = nullptr;
    const flatgrad::Arrays& arrays = NonNull(results, "the results' handle")->arrays;
    const auto found = arrays.find(NonNull(name, "the name"));
    flatgrad::Require(found != arrays.end(), "no result is named ", flatgrad::Quoted(name), ".");
    auto* shared = new Export{found->second};
    shared->managed.manager_ctx = shared;
    shared->managed.deleter = [](DLManagedTensor* self) {
      delete static_cast<Export*>(self->manager_ctx);
    };
    shared->managed.dl_tensor.strides = shared->strides.data();
    *tensor = &shared->managed;
  });
}

void flatgrad_results_free(flatgrad_results* results) { delete results; }

const char* const* flatgrad_warnings_list(const flatgrad_warnings* warnings) {
  return warnings == nullptr ? nullptr : warnings->list.data();
}

void flatgrad_warnings_free(flatgrad_warnings* warnings) { delete warnings; }

flatgrad_error* flatgrad_load_arrays(const char* path, flatgrad_results** results) {
  return Produce(results, [&] { return flatgrad::LoadArrays(NonNull(path, "the path")); });
}

flatgrad_error* flatgrad_save_arrays(const flatgrad_array* arrays, const char* path) {
  return Attempt([&] { OrRefuse(flatgrad::SaveArrays(FromC(arrays), NonNull(path, "the path"))); });
}

flatgrad_error* flatgrad_cancellation_new(flatgrad_cancellation** cancellation) {
  return Give(cancellation, [] { return new flatgrad_cancellation; });
}

void flatgrad_cancel(const flatgrad_cancellation* cancellation) {
  if (cancellation != nullptr) cancellation->Cancel();
}

void flatgrad_cancellation_free(flatgrad_cancellation* cancellation) { delete cancellation; }
