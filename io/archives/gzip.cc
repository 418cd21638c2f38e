#include "io/archives/gzip.h"

#include <libdeflate.h>

#include <algorithm>
#include <new>

#include "absl/strings/match.h"
#include "base/memory.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {

size_t MaxUnpackedBytes(size_t packed_bytes) {
  // Only arrays of nearly all zeros pack better than this.
  constexpr size_t kMaxRatio = 100;
  constexpr size_t kAlwaysAllowedBytes = size_t{4} << 30;
  return std::max(kAlwaysAllowedBytes, kMaxRatio * packed_bytes);
}

void RefuseUnpacking(size_t packed_bytes) {
  Refuse("it unpacks to more than the limit of ", MaxUnpackedBytes(packed_bytes) >> 20,
         " MiB for a file of its size. If you trust it, unpack it first.");
}

bool LooksLikeGzip(absl::string_view bytes) { return absl::StartsWith(bytes, "\x1F\x8B\x08"); }

SharedBytes Gunzip(absl::string_view packed) {
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (inflater == nullptr) throw std::bad_alloc();

  // The last four bytes give the size, but only the last member's, modulo 2^32, and noise if the
  // file is cut. So they are a first guess, believed up to a usual ratio.
  constexpr size_t kUsualRatio = 32;
  const auto stated = ScalarAt<uint32_t>(packed, std::max<size_t>(packed.size(), 4) - 4);
  size_t capacity = std::min<size_t>(stated, kUsualRatio * packed.size());
  std::shared_ptr<std::byte> buffer = AllocateAligned(static_cast<int64_t>(capacity));
  const size_t packed_bytes = packed.size();
  size_t size = 0;
  while (LooksLikeGzip(packed)) {
    size_t taken = 0;
    size_t given = 0;
    const libdeflate_result result =
        libdeflate_gzip_decompress_ex(inflater.get(), packed.data(), packed.size(),
                                      buffer.get() + size, capacity - size, &taken, &given);
    if (result == LIBDEFLATE_SUCCESS) {
      packed.remove_prefix(taken);
      size += given;
    } else if (result == LIBDEFLATE_INSUFFICIENT_SPACE &&
               capacity - size <= kMaxDeflateRatio * packed.size()) {
      if (capacity >= MaxUnpackedBytes(packed_bytes)) RefuseUnpacking(packed_bytes);
      // Once the stream has proved to be unusually dense, the stated size is the best guess.
      capacity = std::min(MaxUnpackedBytes(packed_bytes),
                          std::max({2 * capacity, 2 * packed.size(),
                                    std::min<size_t>(stated, kMaxDeflateRatio * packed_bytes)}));
      std::shared_ptr<std::byte> larger = AllocateAligned(static_cast<int64_t>(capacity));
      std::copy_n(buffer.get(), size, larger.get());
      buffer = std::move(larger);
    } else {
      RefuseDamaged("its gzip stream is cut short or damaged. Copy or download it again.");
    }
  }
  return {{reinterpret_cast<const char*>(buffer.get()), size}, buffer};
}

}  // namespace flatgrad
