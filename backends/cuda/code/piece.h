// A piece is one step's own code and its arguments, for some blocks of 256 threads. A launch runs
// one piece or several (launch_code.h). Sizes, strides and numbers are arguments, so pieces that
// differ only in those share their code, and a new shape seldom needs the compiler.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/kernels/texts.h"
#include "graph/shape.h"

namespace flatgrad::cuda {

inline constexpr int kThreads = 256;
// That is about as many as a large GPU starts at once. A piece with fewer leaves some of it idle.
inline constexpr int64_t kBlocksThatFill = 264;

struct Place {
  int buffer;
  int64_t offset_bytes = 0;

  Place After(int64_t elements, DType dtype) const {
    return {buffer, offset_bytes + elements * SizeOf(dtype)};
  }
  // Whether a Pack of `width` elements may start here. Buffers start at a multiple of 16 bytes.
  bool Aligns(int width, DType dtype) const {
    return offset_bytes % std::min(width * SizeOf(dtype), 16) == 0;
  }
  bool operator==(const Place&) const = default;
};

// A place that a step touches.
struct Touch {
  Place place;
  bool reads;
  bool writes;
  int word = -1;  // Where its address goes among a piece's arguments.
};

struct Piece {
  std::string function() const { return "f" + needs.back()->fingerprint; }

  Definitions needs;  // The last defines void function(const unsigned* w, Index block).
  std::vector<uint32_t> words;
  std::vector<Touch> touches;
  int64_t blocks = 0;
  int shared_bytes = 0;
};

// Each method adds an argument, and returns the expression that reads it.
class PieceWriter {
 public:
  explicit PieceWriter(bool wide) : wide_(wide) {}

  // Pointers. No place gives a null one.
  std::string Reads(std::optional<Place> place, DType dtype);
  std::string Writes(std::optional<Place> place, DType dtype);
  std::string Updates(std::optional<Place> place, DType dtype);

  std::string Size(int64_t value);  // An Index.
  std::string By(int64_t value);    // A Divisor.
  std::string Bits(uint64_t bits, DType dtype);
  std::string Number(double value, DType dtype);

  void Needs(KernelFile file) { files_ |= 1 << static_cast<int>(file); }
  void Shares(int bytes) { piece_.shared_bytes = std::max(piece_.shared_bytes, bytes); }

  // `body` may use `block`.
  Piece Finish(absl::string_view body, int64_t blocks) &&;

 private:
  int Add(uint64_t bits, int bytes);
  std::string Pointer(std::optional<Place> place, DType dtype, bool reads, bool writes);

  bool wide_;
  int files_ = 0;
  Piece piece_;
};

const char* TypeName(DType dtype);  // In CUDA C.

// Statements that split `flat` into the coordinates i0, i1, ... of the given `axes` of `sizes`.
std::string Coordinates(PieceWriter& writer, absl::string_view flat, IntSpan sizes, IntSpan axes);
// The sum of those coordinates times their strides.
std::string Offset(PieceWriter& writer, IntSpan strides);

// The least power of two that is no smaller than `count`, within the bounds.
int PowerOfTwoFor(int64_t count, int least, int most);

}  // namespace flatgrad::cuda
