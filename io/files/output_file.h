// Writing users' files. Internal.
//
// A path means what it means to open(2): a link is followed, even to a file that is yet to be made,
// and a pipe or device is written as it stands. /dev/stdout and /dev/fd/N go on where that stream
// is. A read-only file is refused, whoever asks. Failures are refusals (see refusal.h) that give
// the cause; the caller adds the path.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "base/os.h"
#include "io/files/descriptor.h"

namespace flatgrad {

enum class Privacy {
  kUsual,      // A new file follows the umask, and a replaced one keeps its permissions.
  kOwnerOnly,  // The same, with nothing left for the group and others.
};

// What `output` needs if it holds a copy of anything in these files or folders: kOwnerOnly if their
// permissions, or those of a folder around them but not around `output`, keep some users out.
Privacy PrivacyOfCopy(absl::Span<const std::string> originals, const std::string& output);

struct WriteOptions {
  Privacy privacy = Privacy::kUsual;
  bool only_if_free = false;  // If the name is taken, even by a link, refuses with ALREADY_EXISTS.
};

// Writes what `produce` gives to its sink, all at once or not at all: after a refusal or a full
// disk the folder is as it was. A file that can be written but not replaced, such as one that is
// mounted alone, is overwritten once all of its new contents are at hand.
void WriteFile(const std::string& path, const WriteOptions& options,
               absl::FunctionRef<void(ByteSink)> produce);

// Refuses now what WriteFile would refuse later, a full disk aside. It changes nothing.
void RequireWritable(const std::string& path);

// Whether `path` is a pipe, a device or a stream such as /dev/stdout, which writing only adds to.
bool IsStream(const std::string& path);

// Whether writing one path would write the other. Neither need exist.
bool IsSameFile(const std::string& path, const std::string& other);

// A file that is opened once and grows as a job goes on. A stream is never emptied. A reader that
// has left and a limit on file size are refusals, not signals.
class LogFile {
 public:
  // Opening a named pipe waits for its reader.
  explicit LogFile(const std::string& path, bool append = false);
  void Write(absl::string_view text);

 private:
  Descriptor file_;
};

// While it lives, no other lock on the same file can be had, in any process and under any name. The
// file need not exist and may be replaced, since the lock is on a hidden one beside it. If the lock
// is taken, refuses with UNAVAILABLE. A stream, or a file system without locks, locks nothing.
class PathLock {
 public:
  explicit PathLock(const std::string& path);
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;
  ~PathLock();

 private:
  std::string name_;
  Descriptor file_;
};

}  // namespace flatgrad
