// What the code for files shares: an open descriptor, and errno as a refusal. Internal.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/refusal.h"

namespace flatgrad {

// "cannot ACTION: CAUSE".
[[noreturn]] inline void RefuseErrno(absl::string_view action, int error = errno) {
  RefuseWith(absl::ErrnoToStatusCode(error),
             absl::StrCat("cannot ", action, ": ", std::generic_category().message(error)));
}

// The system would take a zero byte for the end of the name.
inline void RequireFileName(absl::string_view path) {
  Require(path.find('\0') == absl::string_view::npos, "a file's name cannot hold a zero byte");
}

// Owns a file descriptor, or none if it is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.Release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace flatgrad
