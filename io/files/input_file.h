// Reading users' files. Internal.
//
// Files are read and not mapped: another program may overwrite one at any time, and a mapping would
// then change under its reader, or kill it with SIGBUS. Failures are refusals (see refusal.h) that
// give the cause; the caller adds the path.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "base/os.h"

namespace flatgrad {

// A stretch of a file, or of memory, that is read piece by piece. Copies are cheap, and any number
// of threads may read. Every piece is of the file as it was when it was opened: once that has been
// changed, reading refuses with DATA_LOSS.
class InputFile {
 public:
  InputFile() = default;
  InputFile(SharedBytes bytes) : bytes_(std::move(bytes)), size_(bytes_.view.size()) {}
  // A pipe is read to its end at once. Refuses a folder or a device. There is no limit on how many
  // are open, since only some keep a descriptor.
  static InputFile Open(const std::string& path);

  size_t size() const { return size_; }
  bool in_memory() const { return disk_ == nullptr; }
  // As much of that as there is.
  InputFile Part(size_t offset, size_t size = absl::string_view::npos) const;

  // Shares what is in memory already. Otherwise the bytes are new, and 64-byte aligned.
  SharedBytes Read() const;
  // The same for a tensor's elements, which a job may never look at; see MapElements.
  SharedBytes ReadElements() const;
  // From now on ReadElements maps what is large. It is for a process that only describes a model,
  // and that handles SIGBUS.
  static void MapElements();
  // ReadElements of each, on several threads if that is allowed.
  static std::vector<SharedBytes> ReadElements(absl::Span<const InputFile> parts);
  // It is for a process that will not fork. Once a parent has used threads its children have none,
  // and servers often load a model and then fork.
  static void AllowThreads();
  void ReadInto(void* destination) const;
  // Enough of the start to recognise any format by.
  SharedBytes Head() const { return Part(0, 4096).Read(); }
  // A hint that these bytes are about to be read, and not those around them.
  void Prefetch() const;

 private:
  class Disk;

  std::shared_ptr<const Disk> disk_;
  SharedBytes bytes_;  // Without a disk.
  size_t offset_ = 0;
  size_t size_ = 0;
};

// Refuses unless there are `size` bytes at `offset`; `what` names them.
InputFile RequirePart(const InputFile& file, uint64_t offset, uint64_t size,
                      absl::string_view what);

inline SharedBytes ReadFile(const std::string& path) { return InputFile::Open(path).Read(); }

}  // namespace flatgrad
