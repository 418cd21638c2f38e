#include "io/arrays/array_file.h"

#include "absl/strings/match.h"
#include "io/archives/gzip.h"
#include "io/archives/zip.h"
#include "io/arrays/array_formats.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

struct ArrayFormat {
  absl::string_view name;
  bool (*recognises)(absl::string_view bytes);
  StoredArrays (*open)(const InputFile& file, NameFilter wanted);
};

template <StoredArray (*Open)(const InputFile&)>
StoredArrays Nameless(const InputFile& file, NameFilter /*wanted*/) {
  return {{"", Open(file)}};
}

// Tried in order, so formats with a firm signature come first.
constexpr ArrayFormat kArrayFormats[] = {
    {".npy", LooksLikeNpy, Nameless<OpenNpy>},
    {".npz", LooksLikeZip, OpenNpz},
    {".safetensors", LooksLikeSafetensors, OpenSafetensors},
    {"IDX", LooksLikeIdx, Nameless<OpenIdx>},
};

const ArrayFormat* Recognise(absl::string_view bytes) {
  for (const ArrayFormat& format : kArrayFormats) {
    if (format.recognises(bytes)) return &format;
  }
  return nullptr;
}

void WriteByExtension(const NamedTensors& arrays, absl::string_view path, ByteSink sink) {
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return WriteSafetensors(arrays, sink);
  if (!absl::EndsWithIgnoreCase(path, ".npy")) return WriteNpz(arrays, sink);
  Require(arrays.size() == 1, "a .npy file holds one array, but there are ", arrays.size(),
          ". Save them as .npz.");
  WriteNpy(arrays.begin()->second, sink);
}

}  // namespace

InputFile Unpacked(InputFile file) {
  const SharedBytes head = file.Head();
  if (Recognise(head.view) == nullptr && LooksLikeGzip(head.view)) return Gunzip(file.Read().view);
  return file;
}

StoredArrays OpenArrays(InputFile file, NameFilter wanted) {
  file = Unpacked(std::move(file));
  const SharedBytes head = file.Head();
  RefuseStandIns(head.view);
  Require(!LooksLikeFg(head.view), "it is a model, not a file of arrays");
  const ArrayFormat* format = Recognise(head.view);
  Require(format != nullptr,
          "it is not a file of arrays that flatgrad reads: .npz, .npy, .safetensors or IDX.");
  return format->open(file, wanted);
}

absl::StatusOr<NamedTensors> LoadArrayFile(const std::string& path, NameFilter wanted) {
  absl::StatusOr<NamedTensors> arrays =
      Guarded([&] { return OrRefuse(ReadArrays(InputFile::Open(path), wanted)); });
  if (!arrays.ok()) return Within(path, arrays.status());
  return arrays;
}

absl::StatusOr<NamedTensors> ReadArrays(const InputFile& file, NameFilter wanted) {
  return Guarded([&] {
    NamedTensors arrays;
    for (const auto& [name, array] : OpenArrays(file, wanted)) arrays[name] = array.Load();
    return arrays;
  });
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
