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
#include "flatgrad/graph/descriptor.h"
#include "flatgrad/graph/job_files.h"
#include "flatgrad/graph/shared_library.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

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

}  // namespace

SharedBytes SharedBytes::Own(std::string bytes) {
  const auto owned = std::make_shared<const std::string>(std::move(bytes));
  return {*owned, owned};
}

SharedBytes MapFile(const std::string& path) {
  JobFiles::NoteOpened(path);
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

std::shared_ptr<void> OpenSharedLibrary(const std::string& path) {
  JobFiles::NoteOpened(path);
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
