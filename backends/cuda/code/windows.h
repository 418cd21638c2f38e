// The arguments of kernels/windows.cu, and the two layouts of images.
#pragma once

#include "backends/cuda/code/piece.h"
#include "ops/primitives/program.h"
#include "ops/primitives/window.h"

namespace flatgrad::cuda {

// Of an array [batch, axes..., channels]: the order in memory that puts its channels first, and
// whether it is dense in that order and not in its own.
Ints ChannelsFirst(size_t rank);
bool LiesChannelsFirst(const ops::Layout& images);

// "<rank, channels first>", and the initialisers of a Window and of Images.
std::string WindowParameters(size_t rank, bool channels_first);
std::string WindowText(PieceWriter& writer, const primitives::Window& window, size_t rank);
std::string ImagesText(PieceWriter& writer, int64_t channels, int64_t pixels);

// Whether all of a window's arithmetic fits in 32 bits.
bool IsNarrow(const primitives::Window& window);

}  // namespace flatgrad::cuda
