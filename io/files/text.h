// Text files: their bytes as UTF-8, through iconv, and saving them. Internal.
#pragma once

#include <string>

#include "io/files/input_file.h"
#include "io/files/output_file.h"

namespace flatgrad {

// Whether `bytes` start with UTF-16's byte-order mark.
bool IsUtf16(absl::string_view bytes);

// Whether they are sound UTF-8.
bool IsUtf8(absl::string_view bytes);

// Whether they start as an object or a comment does, or are UTF-16, which may hide either.
bool LooksLikeJson(absl::string_view bytes);

// Gives the text to `take` piece by piece, without a byte-order mark, for as long as that returns
// true. `encoding` is one of iconv's names, or empty for UTF-8 or marked UTF-16. Bytes of another
// encoding are refused (refusal.h) with their line and `advice`.
void DecodeText(const InputFile& file, std::string encoding, absl::string_view advice,
                absl::FunctionRef<bool(absl::string_view)> take);

// The same as one string. It stops reading soon after `enough_bytes`.
std::string ReadText(const InputFile& file, std::string encoding, absl::string_view advice,
                     size_t enough_bytes = SIZE_MAX);

// Atomically. A refusal starts with the path.
void SaveText(absl::string_view text, const std::string& path, Privacy privacy = Privacy::kUsual);

}  // namespace flatgrad
