#include "api/python/gpu_array.h"

#include <dlpack/dlpack.h>
#include <nanobind/stl/string.h>

#include "api/cpp/boundary.h"
#include "api/python/convert.h"
#include "graph/device.h"
#include "graph/trimming.h"
#include "runtime/compile/backend.h"

namespace flatgrad::python {
namespace {

nb::object Copied(const Array& array, const std::string& device) {
  return FromArray(ValueOrRaise(WithoutGil([&] { return CopyArray(array, device); })));
}

std::string DeviceOf(const GpuArray& held) {
  return absl::StrCat("cuda:", held.array.location().gpu);
}

}  // namespace

void* StreamOfGpu(int index) {
  return ValueOrRaise(api::Entry([&] { return api::GpuNumber(index).queue(); }));
}

void DefineGpuArray(nb::module_& module) {
  nb::class_<GpuArray>(module, "GpuArray",
                       "An array on a GPU. from_dlpack shares it with PyTorch, JAX or CuPy, and "
                       "numpy.asarray copies it to the host.")
      .def_prop_ro("shape",
                   [](const GpuArray& held) {
                     nb::list sizes;
                     for (const int64_t size : held.array.shape()) sizes.append(size);
                     return nb::tuple(sizes);
                   })
      .def_prop_ro("dtype",
                   [](const GpuArray& held) { return FromElementType(held.array.dtype()); })
      .def_prop_ro("device", DeviceOf)
      .def("__repr__",
           [](const GpuArray& held) {
             const TensorType type = {api::ToDType(held.array.dtype()), held.array.shape()};
             return absl::StrCat("<GpuArray ", ToString(type), " on ", DeviceOf(held), ">");
           })
      // A call returns once its results are complete, so no consumer's stream has to wait.
      .def("__dlpack__",
           [](const GpuArray& held, const nb::kwargs& options) {
             return Exported(held.array).attr("__dlpack__")(**options);
           })
      .def("__dlpack_device__",
           [](const GpuArray& held) {
             return nb::make_tuple(static_cast<int>(kDLCUDA), held.array.location().gpu);
           })
      .def(
          "__array__",
          [](const GpuArray& held, nb::handle dtype, nb::handle copy) {
            if (copy.is(nb::bool_(false)))
              throw nb::value_error("an array on a GPU reaches NumPy only as a copy.");
            if (held.array.dtype() == ElementType::kBFloat16)
              throw nb::type_error("NumPy has no bfloat16. Use from_dlpack.");
            return Call(nb::module_::import_("numpy").attr("asarray"), Copied(held.array, "cpu"),
                        dtype);
          },
          nb::arg("dtype") = nb::none(), nb::arg("copy") = nb::none());
  module.def("copy_array", [](nb::handle array, const std::string& device) {
    return Copied(ToArray(array, "array"), device);
  });
  module.def("stream_of_gpu",
             [](int index) { return reinterpret_cast<uintptr_t>(StreamOfGpu(index)); });
  module.def("add_cuda_folder", [](nb::handle path) {
    if constexpr (Keeps("cuda")) runtime::AddCudaFolder(ToText(path));
  });
}

}  // namespace flatgrad::python
