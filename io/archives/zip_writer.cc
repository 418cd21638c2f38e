// The records are those of PKWARE's APPNOTE.TXT, section 4.3. libzip writes only where it can seek,
// so for a sink it would build the whole archive in memory.
#include <libdeflate.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "io/archives/zip.h"
#include "io/files/raw_tensor.h"
#include "io/files/text.h"

namespace flatgrad {
namespace {

// A field that is full stands for one of 8 bytes, in an extra field or a record of ZIP64.
constexpr uint64_t kFull16 = 0xFFFF;
constexpr uint64_t kFull32 = 0xFFFF'FFFF;
constexpr uint64_t kZip64Version = 45;
constexpr uint64_t kMadeOnUnix = 3 << 8 | kZip64Version;

// Little-endian numbers, of 2, 4 or 8 bytes each. One that does not fit fills its field.
template <typename T>
std::string Fields(std::initializer_list<uint64_t> numbers) {
  std::string bytes;
  for (const uint64_t number : numbers) {
    absl::StrAppend(
        &bytes,
        BytesOfScalar(static_cast<T>(std::min<uint64_t>(number, std::numeric_limits<T>::max()))));
  }
  return bytes;
}
constexpr auto kShorts = Fields<uint16_t>;
constexpr auto kLongs = Fields<uint32_t>;
constexpr auto kWides = Fields<uint64_t>;

std::string Zip64Extra(const std::string& wides) {
  return wides.empty() ? "" : kShorts({1, wides.size()}) + wides;
}

// Returns its record for the directory.
std::string WriteEntry(const ZipEntry& entry, uint64_t offset, ByteSink sink) {
  constexpr uint64_t kNameIsUtf8 = 1 << 11;
  constexpr uint64_t kFirstDosDate = 1 << 5 | 1;  // 1 January 1980.
  constexpr uint64_t kPlainFile = uint64_t{0100644} << 16;
  uint64_t size = 0;
  uint32_t crc = 0;
  for (const SharedBytes& piece : entry.pieces) {
    size += piece.view.size();
    if (!piece.view.empty()) crc = libdeflate_crc32(crc, piece.view.data(), piece.view.size());
  }
  const std::string sizes = size >= kFull32 ? kWides({size, size}) : "";
  const std::string own_extra = Zip64Extra(sizes);
  const std::string listed_extra = Zip64Extra(sizes + (offset >= kFull32 ? kWides({offset}) : ""));
  const std::string shared = kShorts({listed_extra.empty() ? 10 : kZip64Version, kNameIsUtf8,
                                      /*method*/ 0, /*time*/ 0, kFirstDosDate}) +
                             kLongs({crc, size, size}) + kShorts({entry.name.size()});
  sink(absl::StrCat("PK\x03\x04", shared, kShorts({own_extra.size()}), entry.name, own_extra));
  for (const SharedBytes& piece : entry.pieces) sink(piece.view);
  return absl::StrCat("PK\x01\x02", kShorts({kMadeOnUnix}), shared,
                      kShorts({listed_extra.size(), /*comment*/ 0, /*disk*/ 0, /*is text*/ 0}),
                      kLongs({kPlainFile, offset}), entry.name, listed_extra);
}

}  // namespace

void WriteZip(const std::vector<ZipEntry>& entries, ByteSink sink, uint64_t offset) {
  for (const ZipEntry& entry : entries) {
    Locating([&] { return Quoted(entry.name); },
             [&] {
               Require(entry.name.size() <= kFull16 && !absl::StrContains(entry.name, '\0'),
                       "a name in a zip archive takes at most ", kFull16,
                       " bytes, none of them zero");
               Require(IsUtf8(entry.name), "cannot store it, since its name is not UTF-8");
             });
  }
  uint64_t written = offset;
  const auto counting = [&](absl::string_view bytes) {
    written += bytes.size();
    sink(bytes);
  };
  std::string directory;
  for (const ZipEntry& entry : entries) directory += WriteEntry(entry, written, counting);
  const uint64_t start = written;
  const uint64_t count = entries.size();
  counting(directory);
  if (count >= kFull16 || written >= kFull32) {
    constexpr uint64_t kRestOfRecord = 44;  // Bytes.
    sink(absl::StrCat("PK\x06\x06", kWides({kRestOfRecord}), kShorts({kMadeOnUnix, kZip64Version}),
                      kLongs({/*disks*/ 0, 0}), kWides({count, count, directory.size(), start})));
    sink(
        absl::StrCat("PK\x06\x07", kLongs({/*disk*/ 0}), kWides({written}), kLongs({/*disks*/ 1})));
  }
  sink(absl::StrCat("PK\x05\x06", kShorts({/*disks*/ 0, 0, count, count}),
                    kLongs({directory.size(), start}), kShorts({/*comment*/ 0})));
}

}  // namespace flatgrad
