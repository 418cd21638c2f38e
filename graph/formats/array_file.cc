#include "flatgrad/graph/formats/array_file.h"

#include "absl/strings/match.h"
#include "flatgrad/graph/formats/arrays/idx.h"
#include "flatgrad/graph/formats/arrays/numpy.h"
#include "flatgrad/graph/formats/arrays/safetensors.h"
#include "flatgrad/graph/formats/fg.h"
#include "flatgrad/graph/formats/gzip.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/zip.h"

namespace flatgrad {
namespace {

struct ArrayFormat {
  absl::string_view name;
  bool (*recognises)(absl::string_view bytes);
  NamedTensors (*read)(const SharedBytes& bytes, NameFilter wanted);
};

template <Tensor (*Read)(const SharedBytes&)>
NamedTensors Nameless(const SharedBytes& bytes, NameFilter /*wanted*/) {
  return {{"", Read(bytes)}};
}

// Tried in order, so formats with a firm signature come first.
constexpr ArrayFormat kArrayFormats[] = {
    {".npy", LooksLikeNpy, Nameless<ReadNpy>},
    {".npz", LooksLikeZip, ReadNpz},
    {".safetensors", LooksLikeSafetensors, ReadSafetensors},
    {"IDX", LooksLikeIdx, Nameless<ReadIdx>},
};

const ArrayFormat* Recognise(absl::string_view bytes) {
  for (const ArrayFormat& format : kArrayFormats) {
    if (format.recognises(bytes)) return &format;
  }
  return nullptr;
}

NamedTensors ReadAnyFormat(SharedBytes bytes, NameFilter wanted) {
  if (Recognise(bytes.view) == nullptr && LooksLikeGzip(bytes.view)) bytes = Gunzip(bytes.view);
  RefuseStandIns(bytes.view);
  Require(!LooksLikeFg(bytes.view), "it is a model, not a file of arrays");
  const ArrayFormat* format = Recognise(bytes.view);
  Require(format != nullptr,
          "it is not a file of arrays that flatgrad reads: .npz, .npy, .safetensors or IDX.");
  return format->read(bytes, wanted);
}

void WriteByExtension(const NamedTensors& arrays, absl::string_view path, ByteSink sink) {
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return WriteSafetensors(arrays, sink);
  if (!absl::EndsWithIgnoreCase(path, ".npy")) return WriteNpz(arrays, sink);
  Require(arrays.size() == 1, "a .npy file holds one array, but there are ", arrays.size(),
          ". Save them as .npz.");
  WriteNpy(arrays.begin()->second, sink);
}

}  // namespace

absl::StatusOr<NamedTensors> LoadArrayFile(const std::string& path, NameFilter wanted) {
  absl::StatusOr<NamedTensors> arrays =
      Guarded([&] { return ReadAnyFormat(MapFile(path), wanted); });
  if (!arrays.ok()) return Within(path, arrays.status());
  return arrays;
}

absl::StatusOr<NamedTensors> LoadArrayFile(const std::string& path) {
  return LoadArrayFile(path, [](absl::string_view) { return true; });
}

absl::StatusOr<NamedTensors> ReadArrays(const SharedBytes& bytes, NameFilter wanted) {
  return Guarded([&] { return ReadAnyFormat(bytes, wanted); });
}

absl::Status SaveArrayFile(const NamedTensors& arrays, const std::string& path,
                           const WriteOptions& options) {
  const auto produce = [&](ByteSink sink) { WriteByExtension(arrays, path, sink); };
  return Within(path, Guarded([&] { WriteFile(path, options, produce); }));
}

absl::string_view ArrayFormatOf(absl::string_view bytes) {
  const ArrayFormat* format = Recognise(bytes);
  return format == nullptr ? "" : format->name;
}

}  // namespace flatgrad
