// NumPy's .npy (versions 1 to 3), and .npz, which is a zip archive of them.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/memory.h"
#include "graph/elements.h"
#include "io/archives/zip.h"
#include "io/arrays/array_formats.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kMagic = "\x93NUMPY";
// By DType. NumPy has no bfloat16.
constexpr absl::string_view kCodes[kDTypeCount] = {"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                                   "u4", "u8", "f2", "",   "f4", "f8"};

[[noreturn]] void RefuseHeader(absl::string_view key) {
  RefuseDamaged("its .npy header is damaged: it has no valid '", key, "'");
}

// The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
// Returns all that follows `key` and its colon.
absl::string_view After(absl::string_view header, absl::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == absl::string_view::npos) RefuseHeader(key);
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

absl::string_view WhatDescrHolds(absl::string_view code) {
  if (absl::StartsWith(code, "O")) return "pickled Python objects";
  if (absl::StartsWith(code, "U") || absl::StartsWith(code, "S")) return "strings";
  if (absl::StartsWith(code, "c")) return "complex numbers";
  if (absl::StartsWith(code, "V")) return "raw bytes, which is how NumPy saves bfloat16";
  return "a type that flatgrad lacks";
}

std::pair<DType, std::endian> ParseDescr(absl::string_view header) {
  absl::string_view text = After(header, "descr");
  Require(!absl::StartsWith(text, "["), "it holds records. Save each field as its own array.");
  if (!absl::StartsWith(text, "'") && !absl::StartsWith(text, "\"")) RefuseHeader("descr");
  text = text.substr(1, std::min<size_t>(text.find(text[0], 1) - 1, 16));
  const absl::string_view code = text.substr(std::min(text.find_first_not_of("<>|="), text.size()));
  const auto* found = std::ranges::find(kCodes, code);
  if (code.empty() || found == std::end(kCodes)) {
    Refuse("it holds ", WhatDescrHolds(code), " (dtype ", Quoted(text),
           "). Save it as plain numbers, for example with astype(\"float32\").");
  }
  return {static_cast<DType>(found - std::begin(kCodes)),
          text[0] == '>' ? std::endian::big : std::endian::little};
}

Shape ParseShape(absl::string_view header) {
  absl::string_view text = After(header, "shape");
  if (!absl::ConsumePrefix(&text, "(") || !absl::StrContains(text, ')')) RefuseHeader("shape");
  Shape shape;
  for (const auto item :
       absl::StrSplit(text.substr(0, text.find(')')), ',', absl::SkipWhitespace())) {
    // Python 2 wrote 3L.
    if (!absl::SimpleAtoi(absl::StripSuffix(item, "L"), &shape.emplace_back()))
      RefuseHeader("shape");
  }
  CheckShape(shape);
  return shape;
}

bool ParseFortranOrder(absl::string_view header) {
  const absl::string_view text = After(header, "fortran_order");
  if (absl::StartsWith(text, "True")) return true;
  if (!absl::StartsWith(text, "False")) RefuseHeader("fortran_order");
  return false;
}

// Version 1 always suffices: its header may take 65535 bytes, and a shape has at most 32 sizes.
std::string Preamble(const TensorType& type) {
  constexpr int64_t kFixedBytes = 10;  // The magic, the version and the header's length.
  std::string header =
      absl::StrCat("{'descr': '", SizeOf(type.dtype) == 1 ? "|" : "<",
                   kCodes[static_cast<int>(type.dtype)], "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(type.shape, ", "), type.shape.size() == 1 ? "," : "", "), }");
  const auto length = static_cast<uint16_t>(
      RoundUp(kFixedBytes + std::ssize(header) + 1, kAlignmentBytes) - kFixedBytes);
  header.resize(length - 1, ' ');
  return absl::StrCat(kMagic, absl::string_view("\1\0", 2), BytesOfScalar(length), header, "\n");
}

std::vector<SharedBytes> NpyPieces(const Tensor& tensor) {
  const auto plain =
      std::make_shared<const Tensor>(tensor.dtype() == kBFloat16 ? tensor.Cast(kFloat32) : tensor);
  return {SharedBytes::Own(Preamble(plain->type())), {BytesOf(*plain), plain}};
}

// `stored` has the right shape, but its first axis is the one that varies fastest.
Tensor FromColumnMajor(const Tensor& stored) {
  const Shape& shape = stored.shape();
  const Ints axes = Iota(stored.rank());
  return Permuted(stored.Reshaped({shape.rbegin(), shape.rend()}),
                  Ints(axes.rbegin(), axes.rend()));
}

}  // namespace

bool LooksLikeNpy(absl::string_view bytes) { return absl::StartsWith(bytes, kMagic); }

StoredArray OpenNpy(const InputFile& file) {
  const SharedBytes head = file.Head();
  Require(LooksLikeNpy(head.view), "it is not a .npy file");
  const int version = ScalarAt<uint8_t>(head.view, 6);
  Require(version >= 1 && version <= 3, "it has .npy version ", version, "; flatgrad reads 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  const size_t length =
      version == 1 ? ScalarAt<uint16_t>(head.view, 8) : ScalarAt<uint32_t>(head.view, 8);
  const SharedBytes header = RequirePart(file, start, length, "the header").Read();

  const auto [dtype, order] = ParseDescr(header.view);
  const TensorType type{dtype, ParseShape(header.view)};
  StoredArray stored(type, RequirePart(file, start + length, type.bytes(), ToString(type)), order);
  if (ParseFortranOrder(header.view)) return FromColumnMajor(stored.Load());
  return stored;
}

void WriteNpy(const Tensor& tensor, ByteSink sink) {
  for (const SharedBytes& piece : NpyPieces(tensor)) sink(piece.view);
}

StoredArrays OpenNpz(const InputFile& file, NameFilter wanted) {
  const ZipReader archive(file);
  StoredArrays arrays;
  bool holds_arrays = archive.names().empty();
  for (size_t index = 0; index < archive.names().size(); ++index) {
    absl::string_view name = archive.names()[index];
    // The Finder adds a file of attributes under __MACOSX/ for each one that it zips.
    if (!absl::ConsumeSuffix(&name, ".npy") || absl::StartsWith(name, "__MACOSX/")) continue;
    holds_arrays = true;
    if (!wanted(name)) continue;
    arrays.insert_or_assign(std::string(name),
                            Locating([&] { return "array " + Quoted(name); },
                                     [&] { return OpenNpy(archive.Read(index)); }));
  }
  Require(holds_arrays, "it is a zip archive with no .npy file in it. If torch.save wrote it, ",
          "save the tensors with numpy.savez or safetensors.");
  return arrays;
}

void WriteNpz(const NamedTensors& arrays, ByteSink sink) {
  std::vector<ZipEntry> entries;
  for (const auto& [name, tensor] : arrays) entries.push_back({name + ".npy", NpyPieces(tensor)});
  WriteZip(entries, sink);
}

}  // namespace flatgrad
