// How the module's functions call the C++ API: with converted arguments, without the GIL, and on
// the threads that flatgrad.set_threads allows.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/cpp/boundary.h"
#include "api/python/convert.h"

namespace flatgrad::python {

using Strings = std::vector<std::string>;

inline std::atomic<int> usual_threads = 0;  // 0 for one for each core.

template <typename Work>
auto Working(const Work& work) {
  return WithoutGil([&] { return api::OnThreads(usual_threads, work); });
}

// How one Python argument reaches C++.
template <typename T>
struct Argument {
  using Type = const T&;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the argument outlives the call.
  static const T& Convert(const T& value) { return value; }
};
template <>
struct Argument<Arrays> {
  using Type = nb::handle;
  static Arrays Convert(nb::handle mapping) { return ToArrays(mapping); }
};
template <>
struct Argument<Options> {
  using Type = const nb::dict&;
  static Options Convert(const nb::dict& options) { return ToOptions(options); }
};
template <>
struct Argument<std::string> {
  using Type = nb::handle;
  static std::string Convert(nb::handle text) { return ToText(text); }
};
template <>
struct Argument<absl::Span<const std::string>> {
  using Type = const nb::list&;
  static Strings Convert(const nb::list& texts) { return ToTexts(texts); }
};

// Adds the warnings that wait in a call's argument or result.
template <typename T>
void TakeWarnings(const T& value, Strings& warnings) {
  if constexpr (std::is_same_v<T, Model> || std::is_same_v<T, Trainer>) {
    std::ranges::move(T(value).TakeWarnings(), std::back_inserter(warnings));
  } else if constexpr (std::is_same_v<T, absl::StatusOr<Model>>) {
    if (value.ok()) TakeWarnings(*value, warnings);
  }
}

inline void ToPython(const absl::Status& status) { RaiseIfError(status); }
inline nb::bytes ToPython(absl::StatusOr<std::string> result) {
  const std::string bytes = ValueOrRaise(std::move(result));
  return nb::bytes(bytes.data(), bytes.size());
}
inline nb::dict ToPython(absl::StatusOr<Arrays> arrays) {
  return FromArrays(ValueOrRaise(std::move(arrays)));
}
template <typename T>
T ToPython(absl::StatusOr<T> result) {
  return ValueOrRaise(std::move(result));
}

// Converts the arguments, calls without the GIL, passes on any warnings, and raises an error.
template <typename... Parameters, typename Function>
auto Releasing(Function function) {
  return [function](typename Argument<std::remove_cvref_t<Parameters>>::Type... arguments) {
    Strings warnings;
    const auto call = [&](const auto&... converted) {
      return Working([&] {
        auto outcome = std::invoke(function, converted...);
        (TakeWarnings(converted, warnings), ..., TakeWarnings(outcome, warnings));
        return outcome;
      });
    };
    auto result = call(Argument<std::remove_cvref_t<Parameters>>::Convert(arguments)...);
    Warn(warnings);
    return ToPython(std::move(result));
  };
}
template <typename Result, typename... Parameters>
auto Bind(Result (*function)(Parameters...)) {
  return Releasing<Parameters...>(function);
}
template <typename Result, typename Class, typename... Parameters>
auto Bind(Result (Class::*method)(Parameters...) const) {
  return Releasing<Class, Parameters...>(method);
}

void DefineLayer(nb::module_& module);       // layer.cc
void DefineRecorded(nb::module_& module);    // recorded.cc
void DefineTraining(nb::module_& module);    // training.cc
void DefineGenerating(nb::module_& module);  // generate.cc

}  // namespace flatgrad::python
