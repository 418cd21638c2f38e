// Custom ops that are Python functions. The engine calls and drops them on any of its threads.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "api/cpp/boundary.h"
#include "api/python/convert.h"

namespace flatgrad::python {
namespace {

using Function = std::shared_ptr<PyObject>;

Function Hold(nb::handle function) {
  return {function.inc_ref().ptr(), [](PyObject* held) { WithGil([&] { Py_DECREF(held); }); }};
}

// The function gets copies, since it may keep them for longer than the engine's buffers last.
void RunKernel(nb::handle function, const OpCall& call) {
  nb::list inputs;
  nb::list outputs;
  const auto copy = [](const Array& array) {
    return api::WritableArray(api::Borrowed(array, "operand", "").Clone());
  };
  std::vector<Array> results;
  for (const Array& input : call.inputs) inputs.append(FromArray(copy(input)));
  for (const Array& output : call.outputs) {
    outputs.append(FromArray(results.emplace_back(copy(output))));
  }
  Call(function, inputs, outputs, FromAttributes(call.attributes));
  for (size_t index = 0; index < results.size(); ++index) {
    if (results[index].bytes() == 0) continue;
    std::memcpy(call.outputs[index].mutable_data(), results[index].data(), results[index].bytes());
  }
}

void RunInfer(nb::handle function, absl::Span<const ArrayType> inputs, const Options& attributes,
              absl::Span<ArrayType> outputs) {
  nb::list types;
  for (const ArrayType& input : inputs) {
    types.append(nb::make_tuple(FromElementType(input.dtype),
                                std::vector(input.shape.begin(), input.shape.end())));
  }
  const nb::object results = Call(function, types, FromAttributes(attributes));
  for (size_t index = 0; index < outputs.size(); ++index) {
    const nb::object result = results[index];
    const auto shape = nb::cast<std::vector<int64_t>>(result[1]);
    outputs[index] = {ToElementType(nb::cast<std::string>(result[0])),
                      {shape.begin(), shape.end()}};
  }
}

CustomOp::Kernel ToKernel(nb::handle function) {
  if (function.is_none()) return nullptr;
  return [held = Hold(function)](const OpCall& call) {
    return InPython([&] { RunKernel(held.get(), call); });
  };
}

}  // namespace

absl::Status InPython(absl::FunctionRef<void()> work) {
  absl::Status status;
  const bool ran = WithGil([&] {
    try {
      work();
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      status = absl::UnknownError(error.what());
    }
  });
  return ran ? status : absl::CancelledError("Python is shutting down");
}

CustomOp ToCustomOp(nb::handle infer, nb::handle forward, nb::handle backward) {
  CustomOp op{.forward = ToKernel(forward), .backward = ToKernel(backward)};
  if (infer.is_none()) return op;
  op.infer = [held = Hold(infer)](absl::Span<const ArrayType> inputs, const Options& attributes,
                                  absl::Span<ArrayType> outputs) {
    return InPython([&] { RunInfer(held.get(), inputs, attributes, outputs); });
  };
  return op;
}

}  // namespace flatgrad::python
