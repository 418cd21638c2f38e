// Transcendental functions through libm: all of float64's, and the rarer ones of float32.
#include <cmath>
#include <numbers>

#include "backends/cpu/kernels/element_tables.h"

namespace flatgrad::kernels {
namespace {

double Sigmoid(double x) {
  const double e = std::exp(-std::fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

double ChainSigmoid(double upstream, double x) {
  const double e = std::exp(-std::fabs(x));
  return upstream == 0 ? 0 : upstream * (e / ((1 + e) * (1 + e)));
}

double ChainTanh(double upstream, double x) { return 4 * ChainSigmoid(upstream, 2 * x); }

double NormalCdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double Gelu(double x) { return std::isinf(x) && x < 0 ? -0.0 : x * NormalCdf(x); }

double GeluSlope(double x) {
  if (std::isinf(x)) return NormalCdf(x);
  return NormalCdf(x) + x * std::exp(-x * x / 2) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

template <typename T, double (*kFunction)(double)>
void Unary(const Tile& out, const Tile& a, const Tile&, const Tile&, int64_t rows,
           int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* to = RowOf<T>(out, row);
    const T* from = RowOf<const T>(a, row);
    for (int64_t i = 0; i < columns; ++i) to[i] = static_cast<T>(kFunction(from[i]));
  }
}

template <typename T, double (*kFunction)(double, double)>
void Binary(const Tile& out, const Tile& a, const Tile& b, const Tile&, int64_t rows,
            int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* to = RowOf<T>(out, row);
    const T* left = RowOf<const T>(a, row);
    const T* right = RowOf<const T>(b, row);
    for (int64_t i = 0; i < columns; ++i) to[i] = static_cast<T>(kFunction(left[i], right[i]));
  }
}

using enum ElementOp;

// clang-format off
template <typename T>
ElementLoop RareLoop(ElementOp op) {
  switch (op) {
    case kTan: return Unary<T, std::tan>;
    case kAsin: return Unary<T, std::asin>;
    case kAcos: return Unary<T, std::acos>;
    case kAtan: return Unary<T, std::atan>;
    case kSinh: return Unary<T, std::sinh>;
    case kCosh: return Unary<T, std::cosh>;
    case kAsinh: return Unary<T, std::asinh>;
    case kAcosh: return Unary<T, std::acosh>;
    case kAtanh: return Unary<T, std::atanh>;
    case kPow: return Binary<T, std::pow>;
    case kAtan2: return Binary<T, std::atan2>;
    default: return nullptr;
  }
}

ElementLoop Float64Loop(ElementOp op) {
  switch (op) {
    case kExp: return Unary<double, std::exp>;
    case kExpm1: return Unary<double, std::expm1>;
    case kLog: return Unary<double, std::log>;
    case kLog1p: return Unary<double, std::log1p>;
    case kTanh: return Unary<double, std::tanh>;
    case kSigmoid: return Unary<double, Sigmoid>;
    case kChainTanh: return Binary<double, ChainTanh>;
    case kChainSigmoid: return Binary<double, ChainSigmoid>;
    case kErf: return Unary<double, std::erf>;
    case kErfc: return Unary<double, std::erfc>;
    case kGelu: return Unary<double, Gelu>;
    case kGeluSlope: return Unary<double, GeluSlope>;
    case kSin: return Unary<double, std::sin>;
    case kCos: return Unary<double, std::cos>;
    default: return RareLoop<double>(op);
  }
}
// clang-format on

}  // namespace

ElementLoop FindLibmLoop(ElementOp op, DType dtype) {
  if (dtype == kFloat32) return RareLoop<float>(op);
  return dtype == kFloat64 ? Float64Loop(op) : nullptr;
}

}  // namespace flatgrad::kernels
