// Python's handle of an array that lies on a GPU.
#pragma once

#include "api/python/gil.h"
#include "flatgrad/array.h"

namespace flatgrad::python {

struct GpuArray {
  Array array;
};

// The CUDA stream of this thread's calls. It raises if there is no such GPU.
void* StreamOfGpu(int index);

void DefineGpuArray(nb::module_& module);

}  // namespace flatgrad::python
