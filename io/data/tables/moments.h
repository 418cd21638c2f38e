// The mean and variance of a column's numbers, gathered in one pass. Internal.
#pragma once

#include <algorithm>

namespace flatgrad {

// Sums are taken about the first number, so that a large offset costs no digits.
class Moments {
 public:
  void Add(double number) {
    if (count_ == 0) origin_ = number;
    const double gap = number - origin_;
    count_ += 1;
    sum_ += gap;
    squares_ += gap * gap;
  }

  void Add(const Moments& more) {
    if (more.count_ == 0) return;
    if (count_ == 0) origin_ = more.origin_;
    const double gap = more.origin_ - origin_;
    count_ += more.count_;
    sum_ += more.sum_ + gap * more.count_;
    squares_ += more.squares_ + gap * (2 * more.sum_ + gap * more.count_);
  }

  double count() const { return count_; }
  double sum() const { return origin_ * count_ + sum_; }
  // Both are 0 while there is no number.
  double mean() const { return origin_ + Average(sum_); }
  double variance() const {
    return std::max(Average(squares_) - Average(sum_) * Average(sum_), 0.0);
  }

 private:
  double Average(double total) const { return total / std::max(count_, 1.0); }

  double origin_ = 0;
  double count_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

}  // namespace flatgrad
