#include "io/archives/zip.h"

#include <zip.h>

#include <cerrno>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "base/memory.h"
#include "io/archives/gzip.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;
using Source = std::unique_ptr<zip_source_t, void (*)(zip_source_t*)>;

Source Owned(zip_source_t* source) {
  if (source == nullptr) throw std::bad_alloc();
  return {source, zip_source_free};
}

// A file as libzip reads it, by the protocol of zip_source_function(3).
class FileSource {
 public:
  static Source Of(const InputFile& file) {
    std::unique_ptr<FileSource> state(new FileSource(file));
    Source source = Owned(zip_source_function_create(Serve, state.get(), nullptr));
    std::ignore = state.release();  // To ZIP_SOURCE_FREE.
    return source;
  }

 private:
  explicit FileSource(InputFile file) : file_(std::move(file)) { zip_error_init(&error_); }

  static zip_int64_t Serve(void* state, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    FileSource& self = *static_cast<FileSource*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_OPEN:
        return self.place_ = 0;
      case ZIP_SOURCE_TELL:
        return self.place_;
      case ZIP_SOURCE_SEEK:
        return self.Seek(data, size);
      case ZIP_SOURCE_READ:
        return self.Read(data, size);
      case ZIP_SOURCE_STAT:
        *static_cast<zip_stat_t*>(data) = {.valid = ZIP_STAT_SIZE, .size = self.file_.size()};
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&self.error_, data, size);
      case ZIP_SOURCE_FREE:
        delete &self;
        return 0;
      default:
        return 0;
    }
  }

  zip_int64_t Seek(void* data, zip_uint64_t size) {
    const zip_int64_t place =
        zip_source_seek_compute_offset(place_, file_.size(), data, size, &error_);
    if (place < 0) return -1;
    place_ = place;
    return 0;
  }

  // A refusal must not unwind through libzip.
  zip_int64_t Read(void* data, zip_uint64_t size) {
    const InputFile piece = file_.Part(place_, size);
    const absl::Status status = Guarded([&] { piece.ReadInto(data); });
    if (!status.ok()) {
      zip_error_set(&error_, absl::IsDataLoss(status) ? ZIP_ER_CHANGED : ZIP_ER_READ, EIO);
      return -1;
    }
    place_ += std::ssize(piece);
    return std::ssize(piece);
  }

  InputFile file_;
  zip_int64_t place_ = 0;
  zip_error_t error_{};
};

Archive Open(const Source& source) {
  zip_error_t error;
  zip_error_init(&error);
  const absl::Cleanup finish = [&] { zip_error_fini(&error); };
  zip_t* archive = zip_open_from_source(source.get(), ZIP_RDONLY, &error);
  if (archive == nullptr) {
    RefuseDamaged("the archive is cut short or damaged (", zip_error_strerror(&error),
                  "). Copy or save it again.");
  }
  zip_source_keep(source.get());  // The archive has taken one reference.
  return {archive, zip_discard};
}

}  // namespace

bool LooksLikeZip(absl::string_view bytes) {
  return absl::StartsWith(bytes, "PK\x03\x04") || absl::StartsWith(bytes, "PK\x05\x06");
}

ZipReader::ZipReader(const InputFile& file) : archive_(Open(FileSource::Of(file))) {
  // Entries that share their packed bytes would unfold a small archive without any bound.
  size_t unclaimed_bytes = file.size();
  const zip_int64_t count = zip_get_num_entries(archive_.get(), 0);
  for (zip_int64_t index = 0; index < count; ++index) {
    zip_stat_t facts;
    if (zip_stat_index(archive_.get(), index, ZIP_FL_ENC_GUESS, &facts) != 0 || !facts.name) {
      RefuseDamaged("the archive is damaged: ", zip_strerror(archive_.get()));
    }
    if (facts.comp_size > unclaimed_bytes) {
      RefuseDamaged("the archive is damaged: its entries claim more than its ", file.size(),
                    " bytes");
    }
    unclaimed_bytes -= facts.comp_size;
    unpacked_bytes_ += std::min(facts.size, kMaxDeflateRatio * facts.comp_size);  // See Read.
    if (unpacked_bytes_ > MaxUnpackedBytes(file.size())) RefuseUnpacking(file.size());
    names_.emplace_back(facts.name);
  }
}

SharedBytes ZipReader::Read(size_t index) const {
  zip_stat_t facts;
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen_index(archive_.get(), index, 0), zip_fclose);
  if (file == nullptr || zip_stat_index(archive_.get(), index, 0, &facts) != 0) {
    Refuse("cannot unpack it: ", zip_strerror(archive_.get()));
  }
  if (facts.size > kMaxDeflateRatio * facts.comp_size) {
    RefuseDamaged("it is damaged: it claims to hold ", facts.size, " bytes in ", facts.comp_size);
  }
  // Asking for a byte too many reaches the entry's end, where libzip checks the CRC.
  const size_t room = facts.size + 1;
  const std::shared_ptr<std::byte> buffer = AllocateAligned(static_cast<int64_t>(room));
  size_t size = 0;
  while (size < room) {
    constexpr size_t kPieceBytes = 1 << 18;  // Still in cache when the CRC reads it.
    const zip_int64_t count =
        zip_fread(file.get(), buffer.get() + size, std::min(room - size, kPieceBytes));
    if (count < 0) RefuseDamaged("it is damaged: ", zip_file_strerror(file.get()));
    if (count == 0) break;
    size += count;
  }
  if (size != facts.size) RefuseDamaged("it is damaged: it does not hold ", facts.size, " bytes");
  return {{reinterpret_cast<const char*>(buffer.get()), size}, buffer};
}

}  // namespace flatgrad
