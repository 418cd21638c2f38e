// Convolution and its two gradients for float and double, on dense channels-last images.
//
// A Conv is made once for a shape and may then run on many threads at once. Its method depends on
// what a plan knows and on the instruction set alone. A run allocates nothing, and gives the same
// bits for any number of workers, with packed weights or plain ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/elementwise.h"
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
  kChunked,    // Many channels in float32. It skips zeros and padding.
  kRounded,    // The same, with operands that are rounded to bfloat16.
};

// What is known of the operands beside their shapes.
struct ConvOperands {
  int element_bytes = 4;
  bool rectified = false;        // The first is likely to be half zeros, as after a ReLU.
  bool constant_weights = true;  // So packing them costs a run nothing.
  bool may_round = false;        // To bfloat16.
};

// Whether a method can do this pass at all, and the one that does it fastest.
bool MethodFits(ConvMethod method, const ConvShape& shape, ConvPass pass, int element_bytes);
ConvMethod ChooseMethod(const ConvShape& shape, ConvPass pass, const ConvOperands& operands);

// Those of x and y together.
inline int64_t ImageElements(const ConvShape& shape) {
  return shape.batch * shape.groups *
         (shape.window.inputs() * shape.in_channels + shape.window.outputs() * shape.out_channels);
}

// Whether the images are likely to come from main memory. For smaller ones, fetching ahead cost a
// depthwise layer a fifth, where for these it saved a third.
inline bool Streams(const ConvShape& shape, int element_bytes) {
  constexpr int64_t kStreamingBytes = 5 << 20;
  return ImageElements(shape) >= kStreamingBytes / element_bytes;
}

// How a kernel wants its weights.
struct Packing {
  int64_t elements = 0;              // 0 if it takes only plain ones.
  int64_t thread_scratch_bytes = 0;  // For Pack.
  bool always = false;  // They must be packed, even for one use. Otherwise constants gain by it.
  bool may_narrow = false;  // They are whole vectors, and ConvCall::widen is heeded.
};

template <typename T>
struct ConvCall {
  const T* first;
  const T* second;
  T* result;
  bool packed;  // `second` came from Pack.
  std::byte* scratch;
  const Workers& workers;
  const Epilogue* epilogue;     // Sees the result as [pixels, channels]. May be null.
  ElementLoop widen = nullptr;  // If the packed weights were cast to 16 bits, the cast back.
};

// Casts `count` adjacent elements, which are whole vectors.
inline void CastRun(ElementLoop cast, const void* from, void* to, int64_t count) {
  const Tile source = {static_cast<std::byte*>(const_cast<void*>(from)), 0};
  cast({static_cast<std::byte*>(to), 0}, source, source, source, 1, count);
}

template <typename T>
class Conv {
 public:
  virtual ~Conv() = default;

  const Needs& needs() const { return needs_; }
  virtual void Run(const ConvCall<T>& call) const = 0;

  // Lays the weights out for this pass and method. The layout holds for any batch and image size,
  // on this instruction set. Its padding is zeros or repeats.
  virtual Packing packing() const { return {}; }
  virtual void Pack(const T* /*weights*/, T* /*packed*/, const Workers& /*workers*/) const {}

 protected:
  Needs needs_;
};

template <typename T>
std::unique_ptr<Conv<T>> MakeConv(const ConvShape& shape, ConvPass pass, ConvMethod method);

}  // namespace flatgrad::kernels
