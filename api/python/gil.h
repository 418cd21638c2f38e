// Giving up Python's lock and taking it, in threads that may outlive the interpreter.
//
// Once it is exiting, Python before 3.14 ends any other thread that wants the lock by unwinding its
// stack. That would run destructors without the lock, and abort at the first that is noexcept. So
// such a thread sleeps here until the process ends, as it does in later versions.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"

namespace flatgrad::python {

namespace nb = nanobind;

// `call` is one call of Python's C API, which throws nothing of its own.
template <typename Call>
auto SleepIfEnded(const Call& call) noexcept {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

template <typename Work>
auto WithoutGil(Work&& work) {
  const absl::Cleanup retake = [state = PyEval_SaveThread()] {
    SleepIfEnded([state] { PyEval_RestoreThread(state); });
  };
  return work();
}

// On any thread. Gives false, and does nothing, if the interpreter has ended.
template <typename Work>
bool WithGil(Work&& work) {
  if (Py_IsInitialized() == 0) return false;
  const absl::Cleanup release = [state = SleepIfEnded(PyGILState_Ensure)] {
    PyGILState_Release(state);
  };
  work();
  return true;
}

// Python code lets go of the lock now and then, so all calls of it come through here.
inline nb::object CallWith(nb::handle function, const nb::tuple& arguments) {
  PyObject* result =
      SleepIfEnded([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

template <typename... Arguments>
nb::object Call(nb::handle function, Arguments&&... arguments) {
  return CallWith(function, nb::make_tuple(std::forward<Arguments>(arguments)...));
}

}  // namespace flatgrad::python
