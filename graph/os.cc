#include "flatgrad/graph/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/graph/shared_library.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // Less the umask.

[[noreturn]] void RefuseErrno(absl::string_view action) {
  const int error = errno;
  RefuseWith(absl::ErrnoToStatusCode(error),
             absl::StrCat("cannot ", action, ": ", std::generic_category().message(error)));
}

struct Unmap {
  size_t size;
  void operator()(void* mapping) const { munmap(mapping, size); }
};

void AdviseMapped(const SharedBytes& bytes, int advice) {
  // Only a mapped file's pages come back when they are read again.
  if (std::get_deleter<Unmap>(bytes.owner) == nullptr) return;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.view.data()) % page;
  madvise(const_cast<char*>(bytes.view.data()) - lead, lead + bytes.view.size(), advice);
}

std::string ReadToEnd(int file) {
  std::string bytes;
  char piece[1 << 16];
  while (const ssize_t count = read(file, piece, sizeof piece)) {
    if (count < 0 && errno != EINTR) RefuseErrno("read it");
    if (count > 0) bytes.append(piece, count);
  }
  return bytes;
}

void WriteAll(int file, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) RefuseErrno("write it");
    if (count > 0) bytes.remove_prefix(count);
  }
}

void WriteInPlace(const std::string& path, absl::FunctionRef<void(ByteSink)> produce) {
  const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (file < 0) RefuseErrno("write it");
  const absl::Cleanup closer = [file] { close(file); };
  produce([file](absl::string_view bytes) { WriteAll(file, bytes); });
}

// A file beside its target that vanishes unless it is published. Where the system allows, it has no
// name while it is written, so that even a killed process leaves nothing behind.
class Draft {
 public:
  explicit Draft(fs::path target) : target_(std::move(target)) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0) {
      file_ = open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
    }
#endif
    if (file_ >= 0) return;
    TakeFreeName([this](const char* name) {
      return file_ = open(name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
    });
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (file_ >= 0) close(file_);
    if (!name_.empty()) unlink(name_.c_str());
  }

  int file() const { return file_; }

  void Publish() {
    if (name_.empty()) {
      const std::string self = absl::StrCat("/proc/self/fd/", file_);
      TakeFreeName([&](const char* name) {
        return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
      });
    }
    // A network file system reports a full disk as late as this.
    if (close(std::exchange(file_, -1)) != 0) RefuseErrno("write it");
    if (std::rename(name_.c_str(), target_.c_str()) != 0) RefuseErrno("write it");
    name_.clear();
  }

 private:
  void TakeFreeName(absl::FunctionRef<int(const char*)> create) {
    for (int attempt = 0;; ++attempt) {
      const fs::path name =
          target_.parent_path() / absl::StrCat(".flatgrad-", getpid(), "-", attempt, ".tmp");
      if (create(name.c_str()) >= 0) {
        name_ = name;
        return;
      }
      if (errno != EEXIST) RefuseErrno("write it");
    }
  }

  fs::path target_;
  fs::path name_;
  int file_ = -1;
};

}  // namespace

SharedBytes SharedBytes::Own(std::string bytes) {
  const auto owned = std::make_shared<const std::string>(std::move(bytes));
  return {*owned, owned};
}

SharedBytes MapFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) RefuseErrno("open it");
  const absl::Cleanup closer = [file] { close(file); };
  struct stat facts {};
  if (fstat(file, &facts) != 0) RefuseErrno("read it");
  if (S_ISFIFO(facts.st_mode)) return SharedBytes::Own(ReadToEnd(file));
  Require(!S_ISDIR(facts.st_mode), "it is a folder. Name a file inside it.");
  Require(S_ISREG(facts.st_mode), "it is a device, not a file");
  const size_t size = facts.st_size;
  if (size == 0) return {};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (start == MAP_FAILED) RefuseErrno(absl::StrCat("map its ", size, " bytes"));
  return {{static_cast<const char*>(start), size}, std::shared_ptr<void>(start, Unmap{size})};
}

void ReleasePages(const SharedBytes& bytes) { AdviseMapped(bytes, MADV_DONTNEED); }

void FetchPages(const SharedBytes& bytes) { AdviseMapped(bytes, MADV_WILLNEED); }

const void* LoadSymbol(const char* module, const char* symbol) {
  void* library = dlopen(module, RTLD_NOW | RTLD_GLOBAL);
  const void* address = library == nullptr ? nullptr : dlsym(library, symbol);
  if (address == nullptr) Refuse(dlerror());
  return address;
}

void WriteFileAtomically(const std::string& path, absl::FunctionRef<void(ByteSink)> produce) {
  struct stat old {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) return WriteInPlace(path, produce);

  std::error_code error;
  fs::path target = fs::absolute(path, error);
  if (!error) target = fs::weakly_canonical(target, error);
  Require(!error, "cannot write it: ", error.message());
  Draft draft(std::move(target));
  produce([&](absl::string_view bytes) { WriteAll(draft.file(), bytes); });
  if (replaces) {
    fchmod(draft.file(), old.st_mode & 0777);  // Some file systems have no modes.
    // Without this, a power cut after the rename could cost both the old file and the new.
    if (fsync(draft.file()) != 0) RefuseErrno("write it");
  }
  draft.Publish();
}

std::shared_ptr<void> OpenSharedLibrary(const std::string& path) {
  const std::string located = fs::path(".") / path;
  void* library = dlopen(located.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Refuse("cannot load it: ", dlerror());
  return {library, dlclose};
}

void* FindSymbol(const std::shared_ptr<void>& library, const char* name) {
  return dlsym(library.get(), name);
}

void AdviseHugePages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace flatgrad
