// Options by name: how every call takes its settings, and how a node holds its attributes. The
// names are those of the command's flags, with "_" for "-"; docs/options.md lists them. A name that
// the call does not know is an error.
//
//   model.Grad(inputs, {{"loss", "energy"}, {"wrt", {"x", "dense*"}}, {"memory_limit", 1 << 20}})
#pragma once

#include <atomic>
#include <concepts>
#include <functional>
#include <initializer_list>
#include <variant>

#include "absl/status/statusor.h"
#include "flatgrad/data_frame.h"

namespace flatgrad {
namespace api {
class OptionReader;
}

// Stops the calls that get it as their option "cancel". Copies share one flag.
class Cancellation {
 public:
  // Safe from any thread, and from a signal handler.
  void Cancel() const { flag_->store(true); }

 private:
  friend class api::OptionReader;

  std::shared_ptr<std::atomic<bool>> flag_ = std::make_shared<std::atomic<bool>>(false);
};

// Data that comes as whole batches, of any shapes, for training's options "data" and "validate".
struct Batches {
  // Gives batch `index`, from 0, of `epoch`, from 1, or no arrays if the epoch has no more. It runs
  // on the thread that trains, and its arrays are read until its next call. Batches are asked for
  // in order, but a run that resumes goes from the very first straight to its checkpoint's place.
  // An error of the kind CANCELLED stops the run as a callback does.
  std::function<absl::StatusOr<Arrays>(int64_t epoch, int64_t index)> at;
  int64_t count = 0;  // In an epoch, or 0 if that is unknown. Only schedules and Progress need it.
};

// One option's value. An integer serves as a number, and one item as a list of one.
class Option {
 public:
  // Later releases may append alternatives.
  using Value =
      std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                   std::vector<std::string>, Arrays, Cancellation, DataFrame, Batches>;

  template <typename T>
  requires std::is_constructible_v<Value, T> &&(!std::is_pointer_v<T>)Option(T value)
      : value_(std::move(value)) {}
  Option(uint64_t value) : value_(static_cast<int64_t>(value)) {}
  Option(const char* text) : value_(std::string(text == nullptr ? "" : text)) {}
  template <std::integral T>
  Option(std::initializer_list<T> list) : value_(std::vector<int64_t>(list.begin(), list.end())) {}
  template <std::floating_point T>
  Option(std::initializer_list<T> list) : value_(std::vector<double>(list.begin(), list.end())) {}
  template <std::convertible_to<std::string> T>
  Option(std::initializer_list<T> list)
      : value_(std::vector<std::string>(list.begin(), list.end())) {}

  const Value& value() const { return value_; }
  // Null if it holds another of Value's types.
  template <typename T>
  const T* get() const {
    return std::get_if<T>(&value_);
  }

 private:
  Value value_;
};

using Options = std::map<std::string, Option, std::less<>>;

}  // namespace flatgrad
