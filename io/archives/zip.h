// Zip archives, which are read through libzip. All functions refuse (see refusal.h) bad input.
// Internal.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "io/files/input_file.h"

struct zip;

namespace flatgrad {

bool LooksLikeZip(absl::string_view bytes);

// For one thread at a time.
class ZipReader {
 public:
  explicit ZipReader(const InputFile& file);
  // They must outlive the reader.
  explicit ZipReader(absl::string_view bytes) : ZipReader(SharedBytes{bytes}) {}

  const std::vector<std::string>& names() const { return names_; }
  size_t unpacked_bytes() const { return unpacked_bytes_; }  // Of all entries.
  // Unpacks the entry of names()[index] to 64-byte aligned memory, and checks its CRC.
  SharedBytes Read(size_t index) const;

 private:
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  std::vector<std::string> names_;
  size_t unpacked_bytes_ = 0;
};

struct ZipEntry {
  std::string name;                 // UTF-8.
  std::vector<SharedBytes> pieces;  // The content is these, joined.
};

// Stores the entries uncompressed and undated, so that equal entries give equal bytes. Their pieces
// go to the sink as they are, with no copy. `offset` is where the archive starts in its file.
void WriteZip(const std::vector<ZipEntry>& entries, ByteSink sink, uint64_t offset = 0);

}  // namespace flatgrad
