#include "io/files/output_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kUsualMode = 0666;  // Less the umask.
constexpr mode_t kPrivateMode = 0600;
constexpr int kMostLinks = 40;  // As in the kernel.
constexpr char kOwnDescriptors[] = "/proc/self/fd";

mode_t ModeOf(Privacy privacy) { return privacy == Privacy::kUsual ? kUsualMode : kPrivateMode; }

// Where a path leads.
struct Target {
  fs::path path;                   // Absolute, and not a link.
  int descriptor = -1;             // If it names one of this process's.
  std::optional<struct stat> old;  // If it exists.

  bool is_stream() const {
    return descriptor >= 0 || (old && !S_ISREG(old->st_mode) && !S_ISDIR(old->st_mode));
  }
};

Target Resolve(const std::string& path) {
  RequireFileName(path);
  std::error_code error;
  Target target{fs::absolute(path, error)};
  if (struct stat facts{}; stat(path.c_str(), &facts) == 0) target.old = facts;
  for (int links = 0; links < kMostLinks; ++links) {
    if (fs::equivalent(target.path.parent_path(), kOwnDescriptors, error) &&
        absl::SimpleAtoi(target.path.filename().native(), &target.descriptor)) {
      break;
    }
    const fs::path link = fs::read_symlink(target.path, error);
    // Another process's pipe is a link to no path.
    if (error || (target.old && !fs::exists(target.path.parent_path() / link, error))) break;
    target.path = target.path.parent_path() / link;
  }
  return target;
}

Target ResolveWritable(const std::string& path) {
  Target target = Resolve(path);
  if (target.descriptor >= 0) {
    const int flags = fcntl(target.descriptor, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) == O_RDONLY) RefuseErrno("write it", EBADF);
    return target;
  }
  if (target.old && S_ISDIR(target.old->st_mode)) RefuseErrno("write it", EISDIR);
  if (target.old && (target.old->st_mode & 0222) == 0) {
    RefuseWith(absl::StatusCode::kPermissionDenied,
               "cannot write it: it is read-only. Name another file, or make it writable.");
  }
  if (faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0 && errno != ENOENT) {
    RefuseErrno("write it");
  }
  return target;
}

Descriptor Open(const Target& target, int flags = 0, mode_t mode = kUsualMode) {
  // Opening /dev/stdout anew would give it an offset of its own.
  Descriptor file(target.descriptor >= 0
                      ? fcntl(target.descriptor, F_DUPFD_CLOEXEC, 0)
                      : open(target.path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY | flags, mode));
  if (!file) RefuseErrno("write it");
  return file;
}

// Holds back the signals by which a failed write ends the process, so that it just fails.
class WriteSignalsHeld {
 public:
  WriteSignalsHeld() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGPIPE);
    sigaddset(&signals_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals_, &before_);
  }
  WriteSignalsHeld(const WriteSignalsHeld&) = delete;
  WriteSignalsHeld& operator=(const WriteSignalsHeld&) = delete;
  ~WriteSignalsHeld() {
    const timespec no_wait{};
    while (sigtimedwait(&signals_, nullptr, &no_wait) > 0) {
    }
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t signals_{};
  sigset_t before_{};
};

void WriteAll(const Descriptor& file, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {  // An inherited stream may be one that does not block.
      pollfd ready{file.get(), POLLOUT};
      poll(&ready, 1, -1);
    } else if (errno != EINTR) {
      RefuseErrno("write it");
    }
  }
}

// A network file system reports a full disk as late as this.
void Close(Descriptor file) {
  if (close(file.Release()) != 0) RefuseErrno("write it");
}

// The new contents of a file, which vanish unless they are published. Where the system allows, they
// have no name while they are written, so that even a killed process leaves nothing behind.
class Draft {
 public:
  Draft(Target target, Privacy privacy)
      : target_(std::move(target)), privacy_(privacy), folder_(target_.path.parent_path()) {
    // A file may be writable in a folder that is not.
    if (target_.old && faccessat(AT_FDCWD, folder_.c_str(), W_OK, AT_EACCESS) != 0) {
      std::error_code error;
      folder_ = fs::temp_directory_path(error);
    }
    const mode_t mode = target_.old ? kPrivateMode : ModeOf(privacy);
    if (access(kOwnDescriptors, X_OK) == 0) {
      file_ = Descriptor(open(folder_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    }
    if (file_) return;
    TakeFreeName([&](const char* name) {
      file_ = Descriptor(open(name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
      return file_.get();
    });
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!name_.empty()) unlink(name_.c_str());
  }

  void Write(absl::string_view bytes) {
    WriteAll(file_, bytes);
    size_ += std::ssize(bytes);
  }

  void Publish() {
    if (!target_.old) {
      if (!Rename()) RefuseErrno("write it");
      return;
    }
    // Without this, a power cut after the rename could cost both the old file and the new.
    if (fsync(file_.get()) != 0) RefuseErrno("write it");
    if (folder_ != target_.path.parent_path() || !InheritAccess() || !Rename()) CopyOver();
  }

 private:
  void TakeFreeName(absl::FunctionRef<int(const char*)> create) {
    for (int attempt = 0;; ++attempt) {
      const fs::path name = folder_ / absl::StrCat(".flatgrad-", getpid(), "-", attempt, ".tmp");
      if (create(name.c_str()) >= 0) {
        name_ = name;
        return;
      }
      if (errno != EEXIST) RefuseErrno("write it");
    }
  }

  mode_t KeptMode() const {
    return target_.old->st_mode & (privacy_ == Privacy::kUsual ? 0777 : 0700);
  }

  // False if the draft cannot have the old file's owner and group.
  bool InheritAccess() const {
    constexpr char kAccessList[] = "system.posix_acl_access";
    std::string list(XATTR_SIZE_MAX, '\0');
    const ssize_t size = getxattr(target_.path.c_str(), kAccessList, list.data(), list.size());
    if (size > 0) {
      fsetxattr(file_.get(), kAccessList, list.data(), size, 0);
    } else {
      fremovexattr(file_.get(), kAccessList);  // The folder may have handed one down.
    }
    if (fchown(file_.get(), target_.old->st_uid, target_.old->st_gid) != 0) return false;
    fchmod(file_.get(), KeptMode());  // Some file systems have no modes.
    return true;
  }

  bool Rename() {
    if (name_.empty()) {
      const std::string self = absl::StrCat(kOwnDescriptors, "/", file_.get());
      TakeFreeName([&](const char* name) {
        return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
      });
    }
    Close(Descriptor(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0)));
    if (std::rename(name_.c_str(), target_.path.c_str()) != 0) return false;
    name_.clear();
    return true;
  }

  void CopyOver() const {
    Descriptor old = Open(target_);
    // The room is taken first, so that a full disk leaves the old contents.
    if (fallocate(old.get(), FALLOC_FL_KEEP_SIZE, 0, size_) != 0 &&
        (errno == ENOSPC || errno == EDQUOT)) {
      RefuseErrno("write it");
    }
    fchmod(old.get(), KeptMode());
    std::string piece(size_t{1} << 20, '\0');
    for (off_t at = 0; at < size_;) {
      const ssize_t count = pread(file_.get(), piece.data(), piece.size(), at);
      if (count <= 0) RefuseErrno("write it");
      WriteAll(old, {piece.data(), static_cast<size_t>(count)});
      at += count;
    }
    if (ftruncate(old.get(), size_) != 0) RefuseErrno("write it");
    Close(std::move(old));
  }

  Target target_;
  Privacy privacy_;
  fs::path folder_;
  fs::path name_;
  Descriptor file_;
  off_t size_ = 0;
};

// What has vanished may have been private.
bool OthersMay(const fs::path& path, fs::perms permission) {
  std::error_code error;
  const fs::perms given = fs::status(path, error).permissions();
  return !error && (given & permission) != fs::perms::none;
}

fs::path Canonical(const std::string& path) {
  std::error_code error;
  return fs::weakly_canonical(Resolve(path).path, error);
}

}  // namespace

Privacy PrivacyOfCopy(absl::Span<const std::string> originals, const std::string& output) {
  const fs::path copy = Canonical(output);
  for (const std::string& original : originals) {
    const fs::path path = Canonical(original);
    if (!OthersMay(path, fs::perms::others_read)) return Privacy::kOwnerOnly;
    for (fs::path folder = path.parent_path();
         std::ranges::mismatch(folder, copy).in1 != folder.end() && folder.has_relative_path();
         folder = folder.parent_path()) {
      if (!OthersMay(folder, fs::perms::others_exec)) return Privacy::kOwnerOnly;
    }
  }
  return Privacy::kUsual;
}

void WriteFile(const std::string& path, const WriteOptions& options,
               absl::FunctionRef<void(ByteSink)> produce) {
  const WriteSignalsHeld held;
  if (options.only_if_free) {
    Descriptor file = Open({path}, O_CREAT | O_EXCL, ModeOf(options.privacy));
    absl::Cleanup remover = [&] { unlink(path.c_str()); };
    produce([&](absl::string_view bytes) { WriteAll(file, bytes); });
    Close(std::move(file));
    return std::move(remover).Cancel();
  }
  Target target = ResolveWritable(path);
  if (target.is_stream()) {
    const Descriptor file = Open(target);
    return produce([&](absl::string_view bytes) { WriteAll(file, bytes); });
  }
  Draft draft(std::move(target), options.privacy);
  produce([&](absl::string_view bytes) { draft.Write(bytes); });
  draft.Publish();
}

void RequireWritable(const std::string& path) {
  Target target = ResolveWritable(path);
  // Opening a pipe would end its reader's wait.
  if (!target.is_stream()) const Draft trial(std::move(target), Privacy::kOwnerOnly);
}

bool IsStream(const std::string& path) { return Resolve(path).is_stream(); }

bool IsSameFile(const std::string& path, const std::string& other) {
  const Target one = Resolve(path);
  const Target two = Resolve(other);
  if (!one.old || !two.old) return !one.old && !two.old && Canonical(path) == Canonical(other);
  return one.old->st_dev == two.old->st_dev && one.old->st_ino == two.old->st_ino;
}

LogFile::LogFile(const std::string& path, bool append)
    : file_(Open(ResolveWritable(path), O_CREAT | O_APPEND | (append ? 0 : O_TRUNC))) {}

void LogFile::Write(absl::string_view text) {
  const WriteSignalsHeld held;
  WriteAll(file_, text);
}

PathLock::PathLock(const std::string& path) {
  const Target target = Resolve(path);
  if (target.is_stream()) return;
  name_ = target.path.parent_path() / absl::StrCat(".", target.path.filename().native(), ".lock");
  for (;;) {
    Descriptor file(open(name_.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, kUsualMode));
    // Another user's can only be read, which is enough for a lock on a local disk.
    if (!file) file = Descriptor(open(name_.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
    if (!file) return;
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) {
        RefuseWith(absl::StatusCode::kUnavailable, "another run is using it.");
      }
      unlink(name_.c_str());
      return;
    }
    // The last holder may have removed this file since it was opened.
    if (struct stat facts{}; fstat(file.get(), &facts) != 0 || facts.st_nlink > 0) {
      file_ = std::move(file);
      return;
    }
  }
}

PathLock::~PathLock() {
  if (file_) unlink(name_.c_str());
}

}  // namespace flatgrad
