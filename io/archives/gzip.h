// gzip, through libdeflate. Internal.
#pragma once

#include "base/os.h"

namespace flatgrad {

// Deflate spends at least 2 bits on a run of 258 bytes.
inline constexpr size_t kMaxDeflateRatio = 1032;

// The most that an archive or gzip file of this size may unpack to, and the refusal of more.
size_t MaxUnpackedBytes(size_t packed_bytes);
[[noreturn]] void RefuseUnpacking(size_t packed_bytes);

bool LooksLikeGzip(absl::string_view bytes);

// The contents of all members, joined and 64-byte aligned. Refuses a cut or damaged file.
SharedBytes Gunzip(absl::string_view packed);

}  // namespace flatgrad
