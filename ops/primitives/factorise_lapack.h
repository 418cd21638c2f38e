// LAPACK's routines, by the names that cmake/lapack.cmake gives them. Each flag's length comes
// last.
#pragma once

#include <cstddef>

namespace flatgrad::primitives::lapack {

using Size = const int*;
using Flag = const char*;

template <typename T>
struct Routines;

// NOLINTBEGIN(readability-identifier-naming,bugprone-macro-parentheses)
#define FLATGRAD_LAPACK(p, T)                                                                     \
  extern "C" {                                                                                    \
  void fg_##p##potrf2_(Flag part, Size n, T* a, Size a_step, int* info, size_t);                  \
  void fg_##p##getrf2_(Size m, Size n, T* a, Size a_step, int* swaps, int* info);                 \
  decltype(fg_##p##potrf2_) fg_##p##potf2_;                                                       \
  void fg_##p##geqr2_(Size m, Size n, T* a, Size a_step, T* scales, T* work, int* info);          \
  void fg_##p##orgqr_(Size m, Size n, Size k, T* a, Size a_step, T* scales, T* work, Size room,   \
                      int* info);                                                                 \
  void fg_##p##gesdd_(Flag job, Size m, Size n, T* a, Size a_step, T* s, T* u, Size u_step, T* v, \
                      Size v_step, T* work, Size room, int* integers, int* info, size_t);         \
  void fg_##p##geev_(Flag left_job, Flag right_job, Size n, T* a, Size a_step, T* real,           \
                     T* imaginary, T* left, Size left_step, T* right, Size right_step, T* work,   \
                     Size room, int* info, size_t, size_t);                                       \
  }                                                                                               \
  template <>                                                                                     \
  struct Routines<T> {                                                                            \
    static constexpr auto kPotrf2 = fg_##p##potrf2_;                                              \
    static constexpr auto kGetrf2 = fg_##p##getrf2_;                                              \
    static constexpr auto kPotf2 = fg_##p##potf2_;                                                \
    static constexpr auto kGeqr2 = fg_##p##geqr2_;                                                \
    static constexpr auto kOrgqr = fg_##p##orgqr_;                                                \
    static constexpr auto kGesdd = fg_##p##gesdd_;                                                \
    static constexpr auto kGeev = fg_##p##geev_;                                                  \
  };

FLATGRAD_LAPACK(s, float)
FLATGRAD_LAPACK(d, double)
#undef FLATGRAD_LAPACK

extern "C" {
void fg_dgees_(Flag job, Flag sort, void* select, Size n, double* a, Size a_step, int* selected,
               double* real, double* imaginary, double* z, Size z_step, double* work, Size room,
               int* flags, int* info, size_t, size_t);
void fg_dtrsyl_(Flag transpose_a, Flag transpose_b, Size sign, Size m, Size n, double* a,
                Size a_step, double* b, Size b_step, double* c, Size c_step, double* scale,
                int* info, size_t, size_t);
}
// NOLINTEND(readability-identifier-naming,bugprone-macro-parentheses)

}  // namespace flatgrad::primitives::lapack
