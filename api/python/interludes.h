// Python's turns during a long call that runs without the GIL: its callbacks, and looks for Ctrl-C.
#pragma once

#include <chrono>
#include <exception>

#include "absl/functional/function_ref.h"
#include "api/python/gil.h"

namespace flatgrad::python {

// An exception from a turn waits here, so that the call can end in order.
class Interludes {
 public:
  bool have_failed() const { return failure_ != nullptr; }

  // Whether it is time for a turn that nothing else asks for. Each one waits for the GIL.
  bool IsDue() {
    constexpr std::chrono::milliseconds kBetweenLooks{100};
    const auto now = std::chrono::steady_clock::now();
    if (now - last_look_ < kBetweenLooks) return false;
    last_look_ = now;
    return true;
  }

  // Does nothing after a failure.
  void Take(absl::FunctionRef<void()> work) {
    if (failure_) return;
    WithGil([&] {
      try {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        work();
      } catch (const nb::python_error&) {
        failure_ = std::current_exception();
      }
    });
  }

  void RaiseAnyFailure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::chrono::steady_clock::time_point last_look_;
  std::exception_ptr failure_;
};

}  // namespace flatgrad::python
