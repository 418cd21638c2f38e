#include "tests/fuzz/changes.h"

#include <cmath>

#include "io/archives/zip.h"
#include "io/files/raw_tensor.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace flatgrad::testing {

size_t Changes::Apply(uint8_t* data, size_t size, size_t max_size, unsigned seed, Change change) {
  Changes changes(seed);
  if (changes.OneIn(8)) return LLVMFuzzerMutate(data, size, max_size);
  const std::string old(data, data + size);
  const absl::StatusOr<std::string> fresh = Guarded(
      [&] { return LooksLikeZip(old) ? changes.InArchive(old, change) : change(changes, old); });
  if (!fresh.ok() || fresh->empty() || fresh->size() > max_size) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  return fresh->copy(reinterpret_cast<char*>(data), max_size);
}

std::string Changes::InArchive(const std::string& bytes, Change change) {
  const ZipReader archive(bytes);
  std::vector<ZipEntry> entries;
  for (const std::string& name : archive.names()) {
    entries.push_back({name, {archive.Read(entries.size())}});
  }
  Require(!entries.empty(), "the archive is empty");
  ZipEntry& entry = OneOf(entries);
  if (OneIn(16)) {
    entries.push_back({Bytes(entry.name), entry.pieces});
  } else if (OneIn(16)) {
    entries.erase(entries.begin() + (&entry - entries.data()));
  } else {
    entry.pieces = {SharedBytes::Own(change(*this, std::string(entry.pieces[0].view)))};
  }
  std::string packed;
  WriteZip(entries, [&](absl::string_view piece) { absl::StrAppend(&packed, piece); });
  return packed;
}

int64_t Changes::Integer(int64_t old) {
  constexpr int kEdgeBits[] = {5, 8, 16, 24, 31, 31, 32, 48, 62, 63, 63};
  const uint64_t step = Below(3) - 1;  // Unsigned, so that all of this wraps.
  switch (Below(5)) {
    case 0:
      return static_cast<int64_t>(old + step);
    case 1:
      return static_cast<int64_t>(old ^ uint64_t{1} << Below(64));
    case 2:
      return static_cast<int64_t>(((OneIn(3) ? ~uint64_t{0} : 1) << OneOf(kEdgeBits)) + step);
    default:
      return static_cast<int64_t>(Below(14)) - 4;
  }
}

double Changes::Real(double old) {
  const double choices[] = {-old, 2 * old, 0.5, 1e-30, 1e30, -1e30, INFINITY, -INFINITY, NAN};
  return OneIn(2) ? OneOf(choices) : static_cast<double>(Integer(0));
}

std::string Changes::Bytes(std::string old) {
  const size_t size = old.size();
  old.resize(size + 1 + Below(32));
  old.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(old.data()), size, old.size()));
  return old;
}

std::string Changes::Elements(std::string old, const TensorType& type) {
  constexpr int64_t kMaxBytes = 8192;
  CheckShape(type.shape);
  Require(type.bytes() <= kMaxBytes, "the tensor is large");
  if (old.empty()) old.push_back('\0');
  while (std::ssize(old) < type.bytes()) old += old;
  old.resize(type.bytes());
  if (old.empty()) return old;
  const int width = SizeOf(type.dtype);
  const size_t at = Below(type.size()) * width;
  const TensorType scalar = {type.dtype, {}};
  const Tensor was = TensorFromBytes(scalar, {absl::string_view(old).substr(at, width)});
  const Tensor element = IsFloat(type.dtype) ? Tensor::Scalar(type.dtype, Real(was.DoubleAt(0)))
                                             : Tensor::FromInts(scalar, {Integer(was.IntAt(0))});
  return old.replace(at, width, element.data<char>(), width);
}

}  // namespace flatgrad::testing
