// Convolution and its two gradients for float and double, on dense channels-last images.
//
// A Conv is made once for a shape and may then run on many threads at once. Its method depends on
// the shape and the instruction set alone. A run allocates nothing, and gives the same bits for any
// number of workers, with packed weights or plain ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/window.h"

namespace flatgrad::kernels {

using primitives::ConvPass;
using primitives::ConvShape;
using primitives::StepsInside;
using primitives::Window;
using primitives::WindowAxis;

enum class ConvMethod : uint8_t {
  kDirect,     // A matrix product that reads the images through tables of offsets. For any shape.
  kWinograd,   // 3x3 windows with steps of 1, in a quarter of the multiplications.
  kDepthwise,  // One channel in each group.
  kScatter,    // Input gradients with few channels.
  kPlanar,     // The other two passes with few filters, and strides of 1.
};

// Whether a method can do this pass at all, and the one that does it fastest.
bool MethodFits(ConvMethod method, const ConvShape& shape, ConvPass pass);
ConvMethod ChooseMethod(const ConvShape& shape, ConvPass pass, int element_bytes);

template <typename T>
struct ConvCall {
  const T* first;
  const T* second;
  T* result;
  bool packed;  // `second` came from Pack.
  std::byte* scratch;
  const Workers& workers;
  const Epilogue* epilogue;  // Sees the result as [pixels, channels]. May be null.
};

template <typename T>
class Conv {
 public:
  virtual ~Conv() = default;

  const Needs& needs() const { return needs_; }
  virtual void Run(const ConvCall<T>& call) const = 0;

  // Lays the weights out for this pass and method. The layout holds for any batch and image size,
  // on this instruction set. A kernel that takes only plain weights has no packed elements.
  virtual int64_t packed_elements() const { return 0; }
  virtual void Pack(const T* /*weights*/, T* /*packed*/, const Workers& /*workers*/) const {}
  // Whether Pack and a packed run beat a plain run, even for weights that are used once.
  virtual bool prefers_packed() const { return false; }

 protected:
  Needs needs_;
};

template <typename T>
std::unique_ptr<Conv<T>> MakeConv(const ConvShape& shape, ConvPass pass, ConvMethod method);
template <typename T>
std::unique_ptr<Conv<T>> MakeConv(const ConvShape& shape, ConvPass pass) {
  return MakeConv<T>(shape, pass, ChooseMethod(shape, pass, sizeof(T)));
}

}  // namespace flatgrad::kernels
