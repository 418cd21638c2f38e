// Python's objects as the C++ API's, and back. Each function needs the GIL, and raises by throwing.
#pragma once

#include <nanobind/nanobind.h>

#include "absl/functional/function_ref.h"
#include "api/python/gil.h"
#include "flatgrad/flatgrad.h"

namespace flatgrad::python {

// Shares a NumPy, DLPack or buffer array. One that is not dense is copied, unless it is to be
// written.
Array ToArray(nb::handle object, const std::string& name, bool writable = false);
Array FromCapsule(
    nb::handle capsule);  // The same, quickly, for DLPack's of a dense array on the host.
Arrays ToArrays(nb::handle mapping, bool writable = false);
// An option that is None is left out.
Options ToOptions(const nb::dict& options);
// A str as UTF-8, or bytes as they are, which is how paths come.
std::string ToText(nb::handle text);
std::vector<std::string> ToTexts(const nb::list& texts);
ElementType ToElementType(const std::string& name);

// Shares the elements as a NumPy array, or for bfloat16 and on a GPU as a DLPack one.
nb::object Exported(Array array);
nb::object FromArray(Array array);  // The same, but on a GPU as a GpuArray.
nb::dict FromArrays(Arrays arrays);
nb::dict FromAttributes(const Options& attributes);
nb::str FromText(absl::string_view text);  // Bytes that are not UTF-8 are replaced.
nb::str FromPath(absl::string_view path);  // As os.fsdecode gives it.
nb::str FromElementType(ElementType type);

// As UserWarnings, at the line that called the package.
void Warn(absl::Span<const std::string> warnings);

// As one of Python's own exceptions, or as flatgrad.CancelledError.
void RaiseIfError(const absl::Status& status);

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  RaiseIfError(result.status());
  return *std::move(result);
}

// Takes the GIL, on any thread. An exception becomes an error with its traceback.
absl::Status InPython(absl::FunctionRef<void()> work);

// An op whose functions are those of flatgrad/_custom_op.py, or None.
CustomOp ToCustomOp(nb::handle infer, nb::handle forward, nb::handle backward);

}  // namespace flatgrad::python
