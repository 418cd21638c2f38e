// .npy and .npz files, and the other ways into ReadArrays: IDX and gzip.
#include <libdeflate.h>

#include "base/refusal.h"
#include "io/archives/gzip.h"
#include "io/arrays/array_file.h"
#include "tests/fuzz/changes.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

std::string Gzipped(const std::string& bytes) {
  static libdeflate_compressor* const kPacker = libdeflate_alloc_compressor(/*level=*/1);
  std::string packed(libdeflate_gzip_compress_bound(kPacker, bytes.size()), '\0');
  packed.resize(
      libdeflate_gzip_compress(kPacker, bytes.data(), bytes.size(), packed.data(), packed.size()));
  return packed;
}

// A gzip stream stays one, of one or two members, or else gives way to its content.
std::string Changed(Changes& changes, const std::string& file) {
  if (!LooksLikeGzip(file)) return changes.OneIn(64) ? Gzipped(file) : changes.Bytes(file);
  std::string content = changes.Bytes(std::string(Gunzip(file).view));
  if (changes.OneIn(4)) return content;
  if (changes.OneIn(2)) return Gzipped(content);
  const size_t cut = changes.Below(content.size() + 1);
  return Gzipped(content.substr(0, cut)) + Gzipped(content.substr(cut));
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return Changes::Apply(data, size, most, seed, Changed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto all = [](absl::string_view) { return true; };
  Attempt([&] { Exercise(OrRefuse(ReadArrays(FileOf(data, size), all))); });
  return 0;
}

}  // namespace flatgrad::testing
