// What the ops on matrices share. Matrices are the last two axes, and those before are a batch.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::ops {

// Refuses x, calling it `name`, if it has too few axes, or for the second if they differ.
void RequireMatrices(Expr x, const char* name);
void RequireSquare(Expr x, const char* name);

Shape BatchOf(Expr x);
// For one of x's matrices, whether each element is on the diagonals from `lowest` to `highest`,
// which count upward from the main one.
Expr Band(Expr x, int64_t lowest, int64_t highest);
Expr Diagonal(Expr x);
// x as a table for Take and Put (indexing.h), and the places of its diagonals in that.
Expr AsFlatTable(Expr x);
Expr DiagonalPlaces(Expr x);
Expr Flipped(Expr x);                                  // Each matrix transposed.
Expr Identity(Expr like, int64_t size);                // One matrix, in like's dtype.
Expr OnBand(Expr x, int64_t lowest, int64_t highest);  // x on those diagonals, and else 0.
inline Expr Lower(Expr x, int64_t highest = 0) { return OnBand(x, -kMaxElements, highest); }
inline Expr Upper(Expr x, int64_t lowest = 0) { return OnBand(x, lowest, kMaxElements); }

}  // namespace flatgrad::ops
