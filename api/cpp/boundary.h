// What crosses between the public API and the engine: errors, arrays and attributes. Internal; a
// misfit is refused (refusal.h).
#pragma once

#include "base/refusal.h"
#include "base/threads.h"
#include "flatgrad/options.h"
#include "graph/attrs.h"
#include "graph/tensor.h"

namespace flatgrad::api {

// Runs `work`, and turns whatever else it throws into a refusal. Callers' code may throw anything.
void RefusingExceptions(absl::FunctionRef<void()> work);

// Guarded, for an entry point: nothing at all gets out but a Status, whose message names options.
// The work keeps to the CPU quota, and to IEEE arithmetic whatever mode the caller has set.
absl::Status EntryStatus(absl::FunctionRef<void()> work);

// The same, as a Status for work that returns nothing and a StatusOr otherwise.
template <typename Work, typename Result = std::invoke_result_t<Work>>
auto Entry(Work&& work) {
  if constexpr (std::is_void_v<Result>) {
    return EntryStatus(work);
  } else {
    absl::StatusOr<Result> result;
    const absl::Status status = Entry([&] { result = work(); });
    if (!status.ok()) result = status;
    return result;
  }
}

// Applies the option "threads" to `work`.
template <typename Work>
auto OnThreads(int64_t threads, const Work& work) {
  if (threads == 0) return work();
  std::optional<std::invoke_result_t<Work>> result;
  runtime::WithThreads(static_cast<int>(threads), [&] { result.emplace(work()); });
  return *std::move(result);
}

DType ToDType(ElementType type);
constexpr ElementType ToElementType(DType dtype) { return static_cast<ElementType>(dtype); }

const Device& GpuNumber(int index);

// Checks the array and shares its elements, but does not keep them alive. A message starts with
// `noun` and `name`.
Tensor BorrowedBuffer(const Array& array, absl::string_view noun, absl::string_view name);
// The same for elements that are read. Bools other than 0 and 1 are true, and get a copy.
Tensor Borrowed(const Array& array, absl::string_view noun, absl::string_view name);
NamedTensors Borrowed(const Arrays& arrays, absl::string_view noun);

// These keep the elements alive.
Array WritableArray(Tensor tensor);  // Of a tensor that nobody else holds, where that lies.
Arrays ReadOnlyArrays(const NamedTensors& tensors);  // On the host.

Attrs ToAttrs(const Options& attributes);
Option ToOption(const Attr& attr, AttrType type);

}  // namespace flatgrad::api
