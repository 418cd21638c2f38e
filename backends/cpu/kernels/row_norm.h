// Layer and RMS normalisation of dense float32 rows, and their gradients. Each reads its operands
// from memory once, and gives the same bits for any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/workers.h"

namespace flatgrad::kernels {

// A row normalises to ((x - mean) - mean_rest) * inverse_deviation. The second part of the mean
// keeps that accurate when the mean is far larger than the deviation.
struct RowMoments {
  float mean;
  float mean_rest;
  float inverse_deviation;
};

struct RowNorm {
  int64_t rows;
  int64_t columns;  // At least 1.
  bool centred;     // False for RMS normalisation, which takes the mean as 0.
  float epsilon;
};

struct RowNormOperands {
  const float* x;
  const float* scale;  // One for each column. This and `bias` are both given or both null.
  const float* bias;
  float* y;  // Either output may be null.
  RowMoments* moments;
  const Epilogue* epilogue;  // For y, or null.
};

struct RowNormBpOperands {
  const float* x;
  const float* scale;  // May be null, and then `dscale` and `dbias` are too.
  const RowMoments* moments;
  const float* upstream;
  float* dx;  // Any output may be null.
  float* dscale;
  float* dbias;
};

void NormalizeRows(const RowNorm& norm, const RowNormOperands& operands, const Workers& workers);
int64_t RowNormEpilogueParts(const RowNorm& norm);

// A row whose upstream is all zero adds nothing to any gradient, even if it is not finite. The
// gradients of the scale and bias need `scratch`, and scratch for each thread, of the sizes below.
void NormalizeRowsBp(const RowNorm& norm, const RowNormBpOperands& operands, std::byte* scratch,
                     const Workers& workers);
int64_t RowNormBpScratchBytes(const RowNorm& norm);
int64_t RowNormBpThreadScratchBytes(const RowNorm& norm);

}  // namespace flatgrad::kernels
