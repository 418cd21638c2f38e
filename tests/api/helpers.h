// For the tests of the public API, which see nothing else of the library.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "flatgrad/flatgrad.h"

namespace flatgrad {

using Floats = std::vector<float>;

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline Array Vector(Floats values) {
  const int64_t size = std::ssize(values);
  return {std::move(values), {size}};
}

inline Floats FloatsOf(const Array& array) {
  return {array.values<float>().begin(), array.values<float>().end()};
}

// y = x w with w = [0.5, -1], and the loss is the mean of (y - target)^2.
inline Model Line() { return Must(Model::Load("samples/line.json")); }
inline Arrays LineInputs() {
  return {{"x", {Floats{1, 2, 3, 4}, {2, 2}}}, {"target", Vector({0, 0})}};
}

inline std::string ErrorOf(const absl::Status& status) { return status.ToString(); }
template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

#define EXPECT_ERROR(result, words) EXPECT_THAT(ErrorOf(result), testing::HasSubstr(words))

}  // namespace flatgrad
