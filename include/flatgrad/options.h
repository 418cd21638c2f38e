// Options by name: how every call takes its settings, and how a node holds its attributes. The
// names are those of the command's flags, with "_" for "-"; docs/options.md lists them. A name that
// the call does not know is an error.
//
//   model.Grad(inputs, {{"loss", "energy"}, {"wrt", {"x", "dense*"}}, {"memory_limit", 1 << 20}})
#pragma once

#include <atomic>
#include <concepts>
#include <initializer_list>
#include <variant>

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

// One option's value. An integer serves as a number, and one item as a list of one.
class Option {
 public:
  // Later releases may append alternatives.
  using Value =
      std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                   std::vector<std::string>, Arrays, Cancellation, DataFrame>;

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
