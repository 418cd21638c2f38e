#include "backends/cuda/code/piece.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/driver/image_cache.h"
#include "graph/tensor.h"

namespace flatgrad::cuda {
namespace {

std::string Read(absl::string_view type, int word) {
  return absl::StrCat("Word<", type, ">(w + ", word, ")");
}

}  // namespace

int PieceWriter::Add(uint64_t bits, int bytes) {
  std::vector<uint32_t>& words = piece_.words;
  if (bytes == 8 && words.size() % 2 != 0) words.push_back(0);
  const int word = static_cast<int>(words.size());
  words.push_back(static_cast<uint32_t>(bits));
  if (bytes == 8) words.push_back(bits >> 32);
  return word;
}

std::string PieceWriter::Pointer(std::optional<Place> place, DType dtype, bool reads, bool writes) {
  const std::string type = absl::StrCat(writes ? "" : "const ", TypeName(dtype), "*");
  if (!place) return absl::StrCat("static_cast<", type, ">(nullptr)");
  piece_.touches.push_back({*place, reads, writes, Add(0, 8)});
  return Read(type, piece_.touches.back().word);
}

std::string PieceWriter::Reads(std::optional<Place> place, DType dtype) {
  return Pointer(place, dtype, /*reads=*/true, /*writes=*/false);
}
std::string PieceWriter::Writes(std::optional<Place> place, DType dtype) {
  return Pointer(place, dtype, /*reads=*/false, /*writes=*/true);
}
std::string PieceWriter::Updates(std::optional<Place> place, DType dtype) {
  return Pointer(place, dtype, /*reads=*/true, /*writes=*/true);
}

std::string PieceWriter::Size(int64_t value) { return Read("Index", Add(value, wide_ ? 8 : 4)); }

std::string PieceWriter::By(int64_t value) {
  const int word = Add(value, wide_ ? 8 : 4);
  const int shift = wide_ ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
  Add(wide_ ? 0 : (((uint64_t{1} << shift) - value) << 32) / value + 1, 4);
  Add(shift, 4);
  return Read("Divisor", word);
}

std::string PieceWriter::Bits(uint64_t bits, DType dtype) {
  return Read(TypeName(dtype), Add(bits, SizeOf(dtype)));
}

std::string PieceWriter::Number(double value, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, Tensor::Scalar(dtype, value).data(), SizeOf(dtype));
  return Bits(bits, dtype);
}

Piece PieceWriter::Finish(absl::string_view body, int64_t blocks) && {
  for (int file = 0; files_ >> file != 0; ++file) {
    if ((files_ >> file & 1) != 0) piece_.needs.push_back(TextOf(static_cast<KernelFile>(file)));
  }
  const std::string fingerprint = Fingerprint(body);
  piece_.needs.push_back(std::make_shared<const Definition>(Definition{
      fingerprint, absl::Substitute("DEVICE void f$0(const unsigned* w, Index block) {\n$1}\n",
                                    fingerprint, body)}));
  if (piece_.words.size() % 2 != 0) piece_.words.push_back(0);
  piece_.blocks = blocks;
  return std::move(piece_);
}

const char* TypeName(DType dtype) {
  constexpr const char* kNames[kDTypeCount] = {
      "bool",     "signed char", "short", "int",    "Int64", "unsigned char", "unsigned short",
      "unsigned", "UInt64",      "Half",  "BFloat", "float", "double"};
  return kNames[static_cast<int>(dtype)];
}

std::string Coordinates(PieceWriter& writer, absl::string_view flat, IntSpan sizes, IntSpan axes) {
  if (axes.empty()) return "";
  std::string text = absl::Substitute("Index i$0 = $1;\n", axes[0], flat);
  for (size_t index = axes.size(); index-- > 1;) {
    absl::SubstituteAndAppend(&text, "const Index i$0 = $1.Peel(i$2);\n", axes[index],
                              writer.By(sizes[axes[index]]), axes[0]);
  }
  return text;
}

std::string Offset(PieceWriter& writer, IntSpan strides) {
  std::string text;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == 0) continue;
    absl::StrAppend(&text, text.empty() ? "i" : " + i", axis);
    if (strides[axis] != 1) absl::StrAppend(&text, " * ", writer.Size(strides[axis]));
  }
  return text.empty() ? "0" : text;
}

int PowerOfTwoFor(int64_t count, int least, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, least, most))));
}

}  // namespace flatgrad::cuda
