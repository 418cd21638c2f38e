// What the families that gather, scatter, scan and sort share.
#pragma once

#include "ops/language/op.h"
#include "ops/primitives/indexed.h"

namespace flatgrad::ops {

using primitives::WithSize;

// A list that the op needs, as operand `index` or as the attribute `name`.
Ints RequiredInts(const Call& call, size_t index, absl::string_view name);

// x with no axes; refuses all but one element, calling it `name`.
Expr AsScalar(Expr x, const char* name);

// The product of the sizes of axes `first` up to `end`.
int64_t SizeOfAxes(Expr x, int first, int end);
// x as [1, outer, size, inner] around `axis`: the form that Take, Put and the primitives on lines
// use.
Expr AroundAxis(Expr x, int axis);
// x as [outer, 1, size, inner], where every line has indices of its own.
Expr LineByLine(Expr x, int axis);
// The permutation that puts the axes of x in the order in which they lie in memory. A primitive
// reads that view with no copy.
Ints MemoryOrderOf(Expr x);
// Any integers as int64. Those too large saturate, and so stay out of range.
Expr AsIndices(Expr indices);

// A table is [batch, outer, size, inner], and indices are int64[batch, 1, count, inner or 1]. They
// may count from the end, and one out of range is refused. Take gives, and Put reads as updates,
// [batch, outer, count, inner].
Expr Take(Expr table, Expr indices);
Expr Put(Expr table, Expr indices, Expr updates, primitives::Combine combine);
Expr PutOnZeros(int64_t size, Expr indices, Expr updates);    // Adds the updates up.
Expr PlaceOnZeros(int64_t size, Expr indices, Expr updates);  // The last update stays.

// Refuses indices that are not within x on every axis but one, for the ops on single elements.
void RequireCorner(Expr indices, Expr x, int axis);

Expr Gather(Expr x, Expr indices, int64_t axis);
// Row-major positions in `shape` of the coordinates along the last axis, which goes away.
Expr FlattenIndices(Expr coordinates, IntSpan shape);
// `values` as int64, after refusing any that is not from 0 to `most`. `noun` names one of them, and
// `advice` ends the message.
Expr CheckedUpTo(Expr values, int64_t most, const char* noun, const char* advice = "");
// For x in the form of AroundAxis, the positions of each line's `count` extremes, in order.
Expr RankLines(Expr x, int64_t count, bool largest);

}  // namespace flatgrad::ops
