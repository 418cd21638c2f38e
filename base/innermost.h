// Hands an object to the functions that a library calls back, where that library has no argument
// for it. Each thread has its own.
#pragma once

#include <utility>

namespace flatgrad {

// A base of T. While one lives, and none that its thread has made since, Get gives it.
template <typename T>
class Innermost {
 public:
  static const T& Get() { return static_cast<const T&>(*latest); }

  Innermost(const Innermost&) = delete;
  Innermost& operator=(const Innermost&) = delete;

 private:
  friend T;
  Innermost() : outer_(std::exchange(latest, this)) {}
  ~Innermost() { latest = outer_; }

  static inline thread_local const Innermost* latest = nullptr;
  const Innermost* outer_;
};

}  // namespace flatgrad
