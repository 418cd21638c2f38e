#include "io/files/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "base/free_memory.h"
#include "base/memory.h"
#include "base/threads.h"
#include "io/files/descriptor.h"
#include "io/files/job_files.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

std::string ReadToEnd(const Descriptor& file) {
  std::string bytes;
  char piece[1 << 16];
  while (const ssize_t count = read(file.get(), piece, sizeof piece)) {
    if (count < 0 && errno != EINTR) RefuseErrno("read it");
    if (count > 0) bytes.append(piece, count);
  }
  return bytes;
}

struct stat FactsOf(const Descriptor& file) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) RefuseErrno("read it");
  return facts;
}

[[noreturn]] void RefuseChanged() {
  RefuseWith(absl::StatusCode::kDataLoss, "it was changed while it was in use.");
}

// A file that keeps its descriptor survives being renamed or removed. But most of the process's
// descriptors are the host's, and there may be a million shards.
std::atomic<rlim_t> descriptors_kept = 0;

rlim_t MostDescriptorsKept() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur, 1024) / 4;
}

bool maps_elements = false;
bool allows_threads = false;

}  // namespace

class InputFile::Disk {
 public:
  Disk(const std::string& path, Descriptor file, const struct stat& facts) : facts_(facts) {
    if (descriptors_kept < MostDescriptorsKept()) {
      ++descriptors_kept;
      kept_ = std::move(file);
    } else {
      path_ = std::filesystem::absolute(path);
    }
  }
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk() {
    if (kept_) --descriptors_kept;
  }

  void Use(absl::FunctionRef<void(const Descriptor&)> work) const {
    if (kept_) return work(kept_);
    const Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file) RefuseErrno("open it again");
    work(file);
  }

  // A write sets the time before it changes any byte, so this is asked after reading.
  bool IsUnchanged(const Descriptor& file) const {
    const struct stat now = FactsOf(file);
    return now.st_ino == facts_.st_ino && now.st_size == facts_.st_size &&
           now.st_mtim.tv_sec == facts_.st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == facts_.st_mtim.tv_nsec;
  }

 private:
  Descriptor kept_;
  std::string path_;  // If none is kept.
  struct stat facts_;
};

InputFile InputFile::Open(const std::string& path) {
  RequireFileName(path);
  JobFiles::NoteOpened(path);
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) RefuseErrno("open it");
  const struct stat facts = FactsOf(file);
  if (S_ISFIFO(facts.st_mode)) return SharedBytes::Own(ReadToEnd(file));
  Require(!S_ISDIR(facts.st_mode), "it is a folder. Name a file inside it.");
  Require(S_ISREG(facts.st_mode), "it is a device, not a file");
  InputFile opened;
  opened.disk_ = std::make_shared<const Disk>(path, std::move(file), facts);
  opened.size_ = facts.st_size;
  return opened;
}

InputFile InputFile::Part(size_t offset, size_t size) const {
  offset = std::min(offset, size_);
  InputFile part = *this;
  part.offset_ += offset;
  part.size_ = std::min(size, size_ - offset);
  return part;
}

InputFile RequirePart(const InputFile& file, uint64_t offset, uint64_t size,
                      absl::string_view what) {
  RequireBytes(file.size(), offset, size, what);
  return file.Part(offset, size);
}

SharedBytes InputFile::Read() const {
  if (in_memory()) return bytes_.Part(offset_, size_);
  const std::shared_ptr<std::byte> buffer = AllocateAligned(static_cast<int64_t>(size_));
  PopulatePages(buffer.get(), size_);
  ReadInto(buffer.get());
  return {{reinterpret_cast<const char*>(buffer.get()), size_}, buffer};
}

SharedBytes InputFile::ReadElements() const {
  constexpr size_t kLeastMapped = size_t{1} << 20;  // A process may have only 65,530 mappings.
  const bool is_aligned = offset_ % alignof(float) == 0;  // Otherwise a tensor would copy them.
  if (!maps_elements || in_memory() || size_ < kLeastMapped || !is_aligned) return Read();
  const size_t lead = offset_ % getpagesize();
  const size_t size = lead + size_;
  void* start = MAP_FAILED;
  disk_->Use([&](const Descriptor& file) {
    start =
        mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), static_cast<off_t>(offset_ - lead));
  });
  if (start == MAP_FAILED) return Read();
  return {{static_cast<const char*>(start) + lead, size_},
          std::shared_ptr<void>(start, [size](void* mapped) { munmap(mapped, size); })};
}

std::vector<SharedBytes> InputFile::ReadElements(absl::Span<const InputFile> parts) {
  constexpr int64_t kLeastShared = int64_t{1} << 24;  // A few milliseconds.
  int64_t bytes = 0;
  for (const InputFile& part : parts) bytes += static_cast<int64_t>(part.size());
  std::vector<SharedBytes> read;
  // Nothing is touched until all is allocated, so the system would grant each part alone.
  if (!allows_threads || parts.empty() || parts[0].in_memory() || maps_elements ||
      bytes < kLeastShared || !HasRoomFor(bytes)) {
    for (const InputFile& part : parts) read.push_back(part.ReadElements());
    return read;
  }
  // Threads that touched one huge page at once would each clear it, so pieces are far larger.
  constexpr size_t kPieceBytes = 4 * kHugePageBytes;
  std::vector<std::vector<std::pair<InputFile, std::byte*>>> pieces;
  size_t room = 0;
  for (const InputFile& part : parts) {
    const std::shared_ptr<std::byte> buffer = AllocateAligned(static_cast<int64_t>(part.size()));
    read.push_back({{reinterpret_cast<const char*>(buffer.get()), part.size()}, buffer});
    for (size_t done = 0; done < part.size();) {
      if (room == 0) {
        pieces.emplace_back();
        room = kPieceBytes;
      }
      const InputFile next = part.Part(done, room);
      pieces.back().emplace_back(next, buffer.get() + done);
      done += next.size();
      room -= next.size();
    }
  }
  runtime::ForEachInParallel(pieces.size(), [&](size_t piece) {
    for (const auto& [part, start] : pieces[piece]) {
      PopulatePages(start, part.size());
      part.ReadInto(start);
    }
  });
  return read;
}

void InputFile::AllowThreads() { allows_threads = true; }

void InputFile::MapElements() { maps_elements = true; }

void InputFile::ReadInto(void* destination) const {
  char* const start = static_cast<char*>(destination);
  if (in_memory()) {
    std::copy_n(bytes_.view.data() + offset_, size_, start);
    return;
  }
  disk_->Use([&](const Descriptor& file) {
    for (size_t done = 0; done < size_;) {
      const ssize_t count =
          pread(file.get(), start + done, size_ - done, static_cast<off_t>(offset_ + done));
      if (count == 0) RefuseChanged();
      if (count < 0 && errno != EINTR) RefuseErrno("read it");
      if (count > 0) done += count;
    }
    if (!disk_->IsUnchanged(file)) RefuseChanged();
  });
}

void InputFile::Prefetch() const {
  if (in_memory() || size_ == 0) return;
  disk_->Use([&](const Descriptor& file) {
    posix_fadvise(file.get(), static_cast<off_t>(offset_), static_cast<off_t>(size_),
                  POSIX_FADV_WILLNEED);
  });
}

}  // namespace flatgrad
